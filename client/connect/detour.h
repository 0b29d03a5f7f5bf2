/* A dial in the background, for an RDMA connection to a server that is already known. It brings a
 * client that fell back to TCP back to RDMA. And where a cable has been cut, it reaches the server
 * at another of its addresses. It moves on only when it is stepped, and nothing sleeps on it. */
#ifndef RKV_CLIENT_DETOUR_H
#define RKV_CLIENT_DETOUR_H

#include "client/connect/dial.h"

struct rkv_detour {
    struct rkv_url url;
    struct rkv_dial dial;
    uint64_t boot_id; /* of the server: no other will do */
    bool from_tcp;    /* or else from a cut cable */
    uint64_t dialled_ns, retry_ns, backoff_ns;
    struct rkv_session session; /* once it is greeted, for the owner to take */
    uint64_t greeted_ns;
};

/* It takes its secret and its devices from `like`. NULL without memory. */
struct rkv_detour *rkv_detour_open(const struct rkv_dial *like, const struct rkv_url *url,
                                   const struct sockaddr *address, uint64_t boot_id, bool from_tcp);

/* Accepts NULL. */
void rkv_detour_close(struct rkv_detour *detour, bool inherited);

/* Returns whether it has a session. */
bool rkv_detour_step(struct rkv_detour *detour, uint64_t now_ns);

/* Closes the session, if any, and tries again later. */
void rkv_detour_put_off(struct rkv_detour *detour, uint64_t now_ns);

uint64_t rkv_detour_wake_ns(const struct rkv_detour *detour);

#endif
