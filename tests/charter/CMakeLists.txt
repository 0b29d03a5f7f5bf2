rkv_test(charter_test LABEL native SOURCES charter_test.c scene.c LIBRARIES rkv_charter rkv_common)
rkv_test(plan_test LABEL native SOURCES plan_test.c scene.c LIBRARIES rkv_charter rkv_common)

add_executable(registry_puppet registry_puppet.c)
target_link_libraries(registry_puppet PRIVATE rkv_charter rkv_common)
