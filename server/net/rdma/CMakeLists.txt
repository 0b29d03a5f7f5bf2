# The server's RDMA listener. It calls back into the workers and connections of rkv_server.
add_library(rkv_rdma_server OBJECT device.c endpoint.c lane.c listener.c)
target_link_libraries(rkv_rdma_server PUBLIC rkv_common rkv_loop rkv_report)
