/* One transport from its opening to its closing, and what the server said in its greeting. */
#ifndef RKV_CLIENT_SESSION_H
#define RKV_CLIENT_SESSION_H

#include <stdatomic.h>

#include "client/connect/url.h"
#include "client/reader/expiry.h"
#include "common/transport/handshake.h"

/* All zeros is no session. Set `transport` to begin one. It may be moved. */
struct rkv_session {
    struct rkv_transport *transport;
    uint32_t life;                       /* the life word at attach, where the arena is mapped */
    const _Atomic uint32_t *naming_word; /* there too: its namespace's */
    struct rkv_clock_bound clock;
    struct rkv_welcome welcome;
    struct rkv_membership *cluster; /* the map that it gave, if any, until that is used */
    char socket_path[RKV_SOCKET_PATH_BYTES];
    struct rkv_handshake handshake;
    struct rkv_secret secret; /* over RDMA, for its rails */
    bool has_secret;
    bool watched;
    int watcher;
};

/* Moves the greeting on, and sets *greeted once the transport is attached. */
enum rkv_status rkv_session_greet(struct rkv_session *session, uint64_t now_ns, bool *greeted,
                                  struct rkv_error *error);

/* Sets `cluster` from a greeting or a MAP's reply. An empty text is no map. */
enum rkv_status rkv_session_read_map(struct rkv_session *session, struct rkv_bytes text,
                                     uint32_t epoch, unsigned shard, struct rkv_error *error);

/* Keeps the transport's descriptor in this epoll set, until unwatched or closed. */
enum rkv_status rkv_session_watch(struct rkv_session *session, int watcher,
                                  struct rkv_error *error);
void rkv_session_unwatch(struct rkv_session *session);

/* Accepts no session, and leaves none. */
void rkv_session_close(struct rkv_session *session, bool inherited);

/* For a mapped arena, after a read: whether its server still lived, and its namespace still had
 * its name. */
static inline bool rkv_session_alive(const struct rkv_session *session)
{
    return atomic_load_explicit(session->transport->life_word, memory_order_acquire) ==
               session->life &&
           atomic_load_explicit(session->naming_word, memory_order_acquire) ==
               session->welcome.naming_word;
}

#endif
