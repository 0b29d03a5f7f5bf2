# What cmocka tests share. Linking it makes kvserver a dependency of the test.
add_library(rkv_test_support STATIC server.c)
target_link_libraries(rkv_test_support PUBLIC PkgConfig::cmocka)
target_compile_definitions(rkv_test_support PRIVATE
    RKV_SERVER_PROGRAM="${PROJECT_BINARY_DIR}/bin/kvserver")
add_dependencies(rkv_test_support kvserver)

add_library(rkv_test_scratch STATIC scratch.c)
target_link_libraries(rkv_test_scratch PUBLIC PkgConfig::cmocka)

add_library(rkv_qemu_user OBJECT qemu_user.c)
target_link_options(rkv_qemu_user INTERFACE LINKER:--wrap=mmap,--wrap=madvise)
