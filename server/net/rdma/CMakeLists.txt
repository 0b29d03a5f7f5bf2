# The server's RDMA listener.
add_library(rkv_rdma_server OBJECT device.c endpoint.c lane.c listener.c)
target_link_libraries(rkv_rdma_server PUBLIC rkv_common rkv_loop rkv_report)
