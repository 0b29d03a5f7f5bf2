rkv_test(cluster_config_test LABEL native SOURCES config_test.c scene.c LIBRARIES rkv_cluster_config rkv_common)
rkv_test(plan_test LABEL native SOURCES plan_test.c scene.c LIBRARIES rkv_cluster_config rkv_common)
rkv_test(cluster_map_test LABEL native SOURCES map_test.c LIBRARIES rkv_common)
rkv_test(cluster_primary_test LABEL native SOURCES primary_test.c
         LIBRARIES rkv_member rkv_engine_rig rkv_test_scratch rkv_common)
