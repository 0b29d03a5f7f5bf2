# The baselines of ./dev bench.
pkg_check_modules(hiredis IMPORTED_TARGET hiredis)

add_library(rkv_baseline STATIC baselines/bare_link.c baselines/baseline.c baselines/work.c)
target_link_libraries(rkv_baseline PUBLIC rkv_load PkgConfig::verbs)

function(rkv_baseline name)
    add_executable(${name} baselines/${name}.c)
    target_link_libraries(${name} PRIVATE rkv_baseline ${ARGN})
endfunction()

rkv_baseline(bare_copy)
rkv_baseline(bare_server)
rkv_baseline(bare_sync)
rkv_baseline(beside_verbs)
rkv_baseline(count_work)
target_link_options(count_work PRIVATE LINKER:--wrap=ibv_alloc_pd)
if(hiredis_FOUND)
    rkv_baseline(hash_load PkgConfig::hiredis)
    rkv_baseline(redis_load PkgConfig::hiredis)
endif()

add_library(lock_sampler MODULE baselines/lock_sampler.c)
set_target_properties(lock_sampler PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)

add_executable(line_rate baselines/line_rate.c)
target_link_libraries(line_rate PRIVATE rkv_model)
