# Redis's file format, for kvctl and the server. The client library does not link it.
pkg_check_modules(rdb_codecs REQUIRED IMPORTED_TARGET liblzf libisal)

add_library(rkv_rdb STATIC compact.c input.c payload.c reader.c skip.c value.c)
target_link_libraries(rkv_rdb PRIVATE PkgConfig::rdb_codecs)
