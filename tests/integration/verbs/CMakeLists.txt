add_library(rkv_verbs_rig STATIC rig.c)
target_link_libraries(rkv_verbs_rig PUBLIC PkgConfig::verbs PkgConfig::cmocka)

rkv_test(verbs_failure_test LABEL native SOURCES failure_test.c LIBRARIES rkv_common)
rkv_test(verbs_test LABEL rdma SOURCES verbs_test.c LIBRARIES rkv_verbs_rig rkv_common)
# It breaks the strict layer's rules on purpose, to see what the device does.
set_tests_properties(verbs_test PROPERTIES ENVIRONMENT LD_PRELOAD=)
rkv_test(rdma_link_test LABEL rdma SOURCES rdma_link_test.c LIBRARIES rkv_verbs_rig rkv_common)
rkv_test(rdma_server_test LABEL rdma SOURCES server_test.c
         LIBRARIES rkv_verbs_rig rkv_test_support rdmakv_static)
rkv_test(rdma_transport_test LABEL rdma SOURCES transport_test.c
         LIBRARIES rkv_verbs_rig rkv_test_support rdmakv_static)

rkv_test(strict_test LABEL rdma SOURCES strict_test.c loopback.c
         LIBRARIES PkgConfig::verbs Threads::Threads)
target_compile_definitions(strict_test PRIVATE RKV_STRICT_LIBRARY="$<TARGET_FILE:rkv_strict>")
add_dependencies(strict_test rkv_strict)
