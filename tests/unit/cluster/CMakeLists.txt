rkv_test(cluster_config_test LABEL native SOURCES config_test.c scene.c LIBRARIES rkv_cluster_config rkv_common)
rkv_test(plan_test LABEL native SOURCES plan_test.c scene.c LIBRARIES rkv_cluster_config rkv_common)
rkv_test(cluster_map_test LABEL native SOURCES map_test.c LIBRARIES rkv_common)
