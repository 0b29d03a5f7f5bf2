rkv_test(challenges_test LABEL native SOURCES challenges_test.c LIBRARIES rkv_server rkv_common)
