# What both sides need. An object library, so that librdmakv.a is complete in itself.
add_library(rkv_common OBJECT
    auth/secret.c
    auth/secret_file.c
    auth/tls_files.c
    base/error.c
    base/status.c
    base/text.c
    cluster/map.c
    cluster/slot.c
    format/catalog.c
    format/checksum.c
    format/hash.c
    format/hash_pack.c
    format/namespace.c
    format/wire.c
    link/protocols.c
    link/rdma_buffers.c
    link/rdma_link.c
    link/rdma_receives.c
    link/rdma_terms.c
    link/ring_link.c
    link/socket_link.c
    link/tls_stream.c
    transport/handshake.c
    transport/name_query.c
    transport/peer_user.c
    transport/rdma.c
    transport/rdma_connection.c
    transport/rdma_devices.c
    transport/socket.c
    transport/tcp.c
    transport/trust.c
    verbs/cm.c
    verbs/completion.c
    verbs/discovery.c
    verbs/domain.c
    verbs/memlock.c
    verbs/queue_pair.c
    verbs/region.c
)
target_link_libraries(rkv_common PUBLIC PkgConfig::verbs PkgConfig::sodium PkgConfig::openssl
                                        Threads::Threads)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    target_sources(rkv_common PRIVATE format/checksum_avx2.c)
    set_source_files_properties(format/checksum_avx2.c PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

# Apart from the rest, so that the client library does not need liburing.
if(NOT RKV_CLIENT_ONLY)
    add_library(rkv_loop STATIC loop/epoll.c loop/loop.c loop/uring.c)
    target_link_libraries(rkv_loop PUBLIC rkv_common PRIVATE PkgConfig::uring)
    add_subdirectory(rdb)
endif()
