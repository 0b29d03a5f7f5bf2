# The server's RDMA listener.
add_library(rkv_rdma_server OBJECT
    admit.c changes.c device.c end.c endpoint.c lane.c listener.c rail.c survey.c)
target_link_libraries(rkv_rdma_server PUBLIC rkv_common rkv_loop rkv_report)
