/* One attempt to reach a server, without waiting: each of its addresses in turn, and for rkv://
 * each transport. */
#ifndef RKV_CLIENT_DIAL_H
#define RKV_CLIENT_DIAL_H

#include "client/connect/session.h"

struct rkv_dial {
    const struct rkv_url *url; /* NULL when not dialling */
    enum rkv_scheme way;       /* being tried */
    size_t address;
    const char *secret_file; /* the owner's to set; NULL or empty for none */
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

void rkv_dial_start(struct rkv_dial *dial, const struct rkv_url *url, uint64_t deadline_ns);

/* On RKV_OK, either *session is greeted and the dial is over, or call again once `trying` is
 * readable or try_deadline_ns has come. A failure ends the dial too. */
enum rkv_status rkv_dial_step(struct rkv_dial *dial, uint64_t now_ns, struct rkv_session *session,
                              struct rkv_error *error);

/* Harmless when not dialling. */
void rkv_dial_stop(struct rkv_dial *dial, bool inherited);

#endif
