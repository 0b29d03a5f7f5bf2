# Apart, since it needs no engine, and so can be fuzzed.
add_library(rkv_resp_syntax STATIC protocol/glob.c protocol/numbers.c protocol/parser.c)
target_link_libraries(rkv_resp_syntax PUBLIC rkv_common)

file(GLOB commands CONFIGURE_DEPENDS *.c commands/*.c)
add_library(rkv_resp OBJECT ${commands} protocol/output.c)
target_link_libraries(rkv_resp PUBLIC rkv_resp_syntax rkv_rdb rkv_shards rkv_engine rkv_common)
add_subdirectory(script)
