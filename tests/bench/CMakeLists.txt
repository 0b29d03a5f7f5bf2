# The baselines of ./dev bench.
pkg_check_modules(hiredis IMPORTED_TARGET hiredis)

add_library(rkv_baseline STATIC baselines/baseline.c)
target_link_libraries(rkv_baseline PUBLIC rkv_load)

function(rkv_baseline name)
    add_executable(${name} baselines/${name}.c)
    target_link_libraries(${name} PRIVATE rkv_baseline ${ARGN})
endfunction()

rkv_baseline(bare_copy)
rkv_baseline(bare_sync)
rkv_baseline(bare_verbs PkgConfig::verbs)
if(hiredis_FOUND)
    rkv_baseline(redis_load PkgConfig::hiredis)
endif()
