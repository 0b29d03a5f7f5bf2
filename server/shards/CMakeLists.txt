add_library(rkv_shards STATIC check.c probe.c)
target_link_libraries(rkv_shards PUBLIC rkv_common PRIVATE rkv_report)
