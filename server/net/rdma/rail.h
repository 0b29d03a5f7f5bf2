/* A connection's rails: further queue pairs, on any of the server's devices. Through them its
 * client READs long values, and sends them into receives that are posted on the arena. */
#ifndef RKV_SERVER_RDMA_RAIL_H
#define RKV_SERVER_RDMA_RAIL_H

#include "server/net/rdma/device.h"
#include "server/net/rdma/end.h"

struct rkv_rail_set {
    struct rkv_list node; /* in its worker's list */
    uint32_t number;      /* of the connection */
    enum rkv_access access;
    struct rkv_list rails;
    /* The front end sets this before it posts a receive. It is told of each, whether the bytes came
     * whole or never will, and must not call back here. */
    void (*received)(void *value, uint32_t chunk, bool whole);
};

/* On the listener's thread: admits a rail of the connection whose number is in request->answer. */
enum rkv_status rkv_rail_begin(const struct rkv_end_request *request, enum rkv_access access,
                               const struct rkv_device *device, struct rkv_error *error);

/* ---- On the connection's worker */

void rkv_rail_set_open(struct rkv_rail_set *set, struct rkv_rdma_worker *worker, uint32_t number,
                       enum rkv_access access);

/* On return from either, the adapter fills no more receives, and received() is told nothing more.
 * The second spares the rails that have none posted. */
void rkv_rail_set_close(struct rkv_rail_set *set);
void rkv_rail_set_cancel(struct rkv_rail_set *set);

/* How many more receives the rail takes now; -1 if there is no such rail. */
int rkv_rail_room(const struct rkv_rail_set *set, uint32_t rail);

/* For a rail that has room. `into` lies in one slice of the arena. */
void rkv_rail_receive(struct rkv_rail_set *set, uint32_t rail, struct rkv_buffer into, void *value,
                      uint32_t chunk);

#endif
