rkv_test(cluster_map_test LABEL native SOURCES map_test.c LIBRARIES rkv_common)

add_executable(cluster_client client_test.c)
target_link_libraries(cluster_client PRIVATE rkv_client_fixture)
foreach(transport local tcp rdma)
    add_test(NAME cluster_client_${transport} COMMAND cluster_client ${transport})
endforeach()
set_tests_properties(cluster_client_local cluster_client_tcp PROPERTIES LABELS native TIMEOUT 300)
set_tests_properties(cluster_client_rdma PROPERTIES LABELS rdma TIMEOUT 600)
