rkv_test(format_layout_test LABEL native SOURCES layout_test.c LIBRARIES rkv_reader rkv_common)
rkv_test(format_wire_test LABEL native SOURCES wire_test.c LIBRARIES rkv_common)
rkv_test(format_hash_test LABEL native SOURCES hash_test.c LIBRARIES rkv_common)
