# kvserver, and its parts as libraries that tests can link.
add_library(rkv_report STATIC report.c)
target_link_libraries(rkv_report PUBLIC rkv_common)
add_subdirectory(cluster)
add_subdirectory(disk)
add_subdirectory(net/rdma)
add_subdirectory(resp)
add_subdirectory(shards)
add_subdirectory(cache)
add_subdirectory(engine)

pkg_check_modules(inih REQUIRED IMPORTED_TARGET inih)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd)
add_library(rkv_server STATIC
    notify.c server.c
    auth/challenges.c auth/gate.c command/admission.c
    metrics/exposition.c metrics/http.c metrics/monitor.c
    command/admin.c command/call.c command/connection.c command/dispatch.c command/scan.c
    command/cluster.c command/followers.c command/owner.c command/service.c command/upload.c
    config/config.c config/cpus.c config/file.c config/resolve.c config/settings.c config/shards.c
    config/values.c
    net/socket_peer.c net/sockets.c net/worker.c
)
target_link_libraries(rkv_server PUBLIC rkv_member rkv_shards rkv_engine rkv_rdma_server rkv_resp
                                        rkv_loop rkv_common
                      PRIVATE PkgConfig::inih PkgConfig::microhttpd)

add_executable(kvserver main.c)
target_link_libraries(kvserver PRIVATE rkv_server rkv_common)
