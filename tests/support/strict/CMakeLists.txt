# The strict layer over verbs, for LD_PRELOAD. Shells and Python load it too, so it is built with no
# sanitizer, and it does not link libibverbs.
add_library(rkv_strict MODULE
    device.c layer.c post.c profile.c queues.c read_depth.c region.c table.c work.c)
target_compile_options(rkv_strict PRIVATE -fno-sanitize=all)
target_link_options(rkv_strict PRIVATE -fno-sanitize=all LINKER:--no-undefined)
target_link_libraries(rkv_strict PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
