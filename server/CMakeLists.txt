# kvserver, and its parts as libraries that tests can link.

# A request passes through many small functions in different files. The objects also hold ordinary
# code, so that tests link as quickly as without.
if(RKV_LTO AND CMAKE_C_COMPILER_ID STREQUAL "GNU" AND NOT RKV_SANITIZE)
    add_compile_options(-flto -ffat-lto-objects)
    add_link_options(-flto=auto)
endif()

add_library(rkv_report STATIC
    runtime/clock.c runtime/image.c runtime/report.c runtime/sysfs.c runtime/thread.c
)
target_link_libraries(rkv_report PUBLIC rkv_common)
add_subdirectory(cluster)
add_subdirectory(replication)
add_subdirectory(storage)
add_subdirectory(net/rdma)
add_subdirectory(frontend/redis)
add_subdirectory(shards)
add_subdirectory(cache)
add_subdirectory(engine)
add_subdirectory(takeover)

pkg_check_modules(inih REQUIRED IMPORTED_TARGET inih)
# Upstream's inih fixes its options when it is compiled, and would cut long lines and quoted values.
include(CheckCSourceCompiles)
include(CMakePushCheckState)
cmake_push_check_state(RESET)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::inih)
check_c_source_compiles([[
#include <ini.h>
int main(void)
{
    return ini_allow_multiline + ini_stop_on_first_error + ini_allow_inline_comments + ini_max_line;
}
]] RKV_INIH_TAKES_OPTIONS)
cmake_pop_check_state()
if(NOT RKV_INIH_TAKES_OPTIONS)
    unset(RKV_INIH_TAKES_OPTIONS CACHE) # so that the next run looks again
    message(FATAL_ERROR
        "inih ${inih_VERSION} in ${inih_PREFIX} does not take its options at run time, which "
        "kvserver needs: it has no ini_max_line. Use Debian's or Ubuntu's libinih-dev, or build "
        "only the client library, with -DRKV_CLIENT_ONLY=ON.")
endif()
pkg_check_modules(numa REQUIRED IMPORTED_TARGET numa)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd)
add_library(rkv_server STATIC
    process.c server.c runtime/notify.c runtime/worker.c
    auth/challenges.c auth/authenticator.c auth/certificate.c auth/local_users.c
    frontend/context.c frontend/deletions.c frontend/hits.c frontend/route.c frontend/service.c
    frontend/renamer.c frontend/slowlog.c frontend/stats.c frontend/tuning.c
    frontend/native/control.c
    frontend/native/admin.c frontend/native/admission.c frontend/native/call.c
    frontend/native/dispatch.c frontend/native/followers.c frontend/native/port.c
    frontend/native/order.c frontend/native/scan.c frontend/native/stages.c frontend/native/upload.c
    frontend/native/namespaces.c frontend/native/prefix.c frontend/native/repairs.c
    frontend/native/watch.c
    metrics/exposition.c metrics/http.c metrics/monitor.c
    config/cgroup.c config/check.c config/cpus.c config/directories.c
    config/environment.c config/file.c config/literal.c config/load.c config/memory.c config/names.c
    config/namespaces.c config/placement.c config/resolve.c config/settings.c config/shards.c
    config/values.c
    net/descriptors.c net/peer.c net/socket_peer.c net/sockets.c
)
target_link_libraries(rkv_server PUBLIC rkv_member rkv_shards rkv_engine rkv_rdma_server rkv_resp
                                        rkv_takeover rkv_loop rkv_common
                      PRIVATE PkgConfig::inih PkgConfig::microhttpd PkgConfig::numa)

add_executable(kvserver main.c)
target_link_libraries(kvserver PRIVATE rkv_server rkv_common)
