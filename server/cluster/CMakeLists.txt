pkg_check_modules(curl REQUIRED IMPORTED_TARGET GLOBAL libcurl)
pkg_check_modules(cluster_json REQUIRED IMPORTED_TARGET GLOBAL jansson)

# What etcd holds, how it is reached, and the commands that edit it.
add_library(rkv_cluster_config STATIC
    config.c config_json.c json.c spares.c
    etcd/client.c etcd/endpoint.c etcd/gateway.c etcd/registry.c
    admin/admin.c admin/command.c admin/plan.c admin/shares.c admin/status.c
)
target_link_libraries(rkv_cluster_config PUBLIC rkv_common PkgConfig::cluster_json
                      PRIVATE rkv_report PkgConfig::curl)

# A server's part in a cluster.
add_library(rkv_member STATIC
    decider.c identity.c member.c
    member/assignment.c member/failover.c member/health.c member/moves.c
    member/ownership.c member/presence.c member/primary.c member/replacement.c member/turn.c
)
target_link_libraries(rkv_member PUBLIC rkv_cluster_config rkv_replication rkv_common)
