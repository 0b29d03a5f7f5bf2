pkg_check_modules(curl REQUIRED IMPORTED_TARGET GLOBAL libcurl)
pkg_check_modules(charter_json REQUIRED IMPORTED_TARGET GLOBAL jansson)

# What etcd holds, how it is reached, and the commands that edit it.
add_library(rkv_charter STATIC
    charter.c charter_json.c fields.c
    endpoint.c etcd.c gateway.c registry.c
    admin.c admin/plan.c admin/shares.c admin/status.c admin/words.c
)
target_link_libraries(rkv_charter PUBLIC rkv_common PkgConfig::charter_json
                      PRIVATE rkv_disk PkgConfig::curl)

# A server's part in a cluster, and the copying between servers.
add_library(rkv_member STATIC
    papers.c
    member/health.c member/member.c member/moves.c member/presence.c member/reign.c
    member/seat.c member/succession.c member/turn.c
    ../replication/duty.c ../replication/feed.c ../replication/follow.c ../replication/intake.c
    ../replication/purge.c ../replication/roster.c ../replication/uplink.c
)
target_link_libraries(rkv_member PUBLIC rkv_charter rkv_engine rkv_disk rkv_common)
