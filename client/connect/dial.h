/* One attempt to reach a server, without waiting: each of its addresses in turn, and for rkv://
 * each transport. */
#ifndef RKV_CLIENT_DIAL_H
#define RKV_CLIENT_DIAL_H

#include "client/connect/session.h"

struct rkv_dial {
    const struct rkv_url *url; /* NULL when not dialling */
    enum rkv_scheme way;       /* being tried */
    size_t address;
    struct rkv_url *by_name; /* `url`, if the dial is to keep its addresses up to date */
    /* It outlasts a dial, so that the next one has a slow resolver's answer. */
    struct rkv_name_query *query;
    uint64_t began_ns;
    unsigned renamings;          /* tries that were greeted and then closed, in a namespace */
    const char *secret_file;     /* the owner's to set; NULL or empty for none */
    struct rkv_devices *devices; /* likewise; NULL to share no RDMA device */
    struct rkv_tls_files tls;    /* likewise, for tls:// */
    const struct rkv_namespace_name *namespace_name; /* likewise; NULL for the default one */
    struct rkv_secret secret;
    bool has_secret; /* it has been read for this dial */
    struct rkv_session trying;
    struct rkv_session fallback; /* rkv://'s greeted TCP, while better ways are tried */
    uint64_t deadline_ns;
    uint64_t try_deadline_ns;
    struct rkv_error not_local;
    struct rkv_error reason; /* for the transport that was chosen */
};

/* `given` unless that is NULL, or else $RDMAKV_SECRET_FILE, or else empty. */
const char *rkv_dial_secret_file(const char *given);

/* At the addresses that `url` has been resolved to. */
void rkv_dial_start(struct rkv_dial *dial, const struct rkv_url *url, uint64_t deadline_ns);

/* At the addresses that its host has now, which go into `url`. While the resolver is slow or fails,
 * those that it had serve. The owner must call rkv_dial_close() in the end. */
void rkv_dial_start_by_name(struct rkv_dial *dial, struct rkv_url *url, uint64_t deadline_ns);

/* On RKV_OK, either *session is greeted and the dial is over, or call again at rkv_dial_wake_ns(),
 * or once `trying` is readable. That has no transport during a lookup. A failure ends the dial. */
enum rkv_status rkv_dial_step(struct rkv_dial *dial, uint64_t now_ns, struct rkv_session *session,
                              struct rkv_error *error);

uint64_t rkv_dial_wake_ns(const struct rkv_dial *dial);

/* Between dials, again and again while a connection is in doubt; it never waits. True once the name
 * stands for none of the addresses in `url`, which then has the new ones. */
bool rkv_dial_name_has_moved(struct rkv_dial *dial, struct rkv_url *url, uint64_t now_ns);

/* Both are harmless when not dialling. The second also gives up a lookup. */
void rkv_dial_stop(struct rkv_dial *dial, bool inherited);
void rkv_dial_close(struct rkv_dial *dial, bool inherited);

#endif
