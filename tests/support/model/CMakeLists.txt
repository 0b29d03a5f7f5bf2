# Its objects come before libibverbs and librdmacm, and so take their place.
add_library(rkv_model OBJECT clock.c cm.c host.c objects.c wire.c)
target_link_libraries(rkv_model PUBLIC rkv_server m)
target_link_libraries(rkv_model INTERFACE
    $<TARGET_OBJECTS:rkv_client> $<TARGET_OBJECTS:rkv_reader> $<TARGET_OBJECTS:rkv_common>)
