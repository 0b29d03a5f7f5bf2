# kvserver, and its parts as libraries that tests can link.
add_library(rkv_report STATIC report.c)
target_link_libraries(rkv_report PUBLIC rkv_common)
add_subdirectory(disk)
add_subdirectory(net/rdma)
