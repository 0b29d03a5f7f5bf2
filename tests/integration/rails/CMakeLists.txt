rkv_test(rails_test LABEL native SOURCES rails_test.c LIBRARIES rkv_model)
