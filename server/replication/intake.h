/* Puts a source's batches in this server's log, and acknowledges them once they are committed. */
#ifndef RKV_SERVER_CLUSTER_INTAKE_H
#define RKV_SERVER_CLUSTER_INTAKE_H

#include "server/replication/uplink.h"

#define RKV_UNACKED_MAX 64

/* It starts as zeros, but for the uplink's labour. It serves one connection. */
struct rkv_intake {
    struct rkv_uplink uplink;
    bool started, whole;
    uint64_t end; /* in this log, of the last change that came */
    struct rkv_change *changes;
    size_t count, capacity, bytes;
    unsigned unacked_count;
    struct {
        uint64_t end, position;
    } unacked[RKV_UNACKED_MAX];
};

/* Connects, and asks to follow. */
enum rkv_status rkv_intake_open(struct rkv_intake *intake, struct rkv_error *error);

/* Takes batches until something fails, or the chore is cancelled. */
enum rkv_status rkv_intake_run(struct rkv_intake *intake, struct rkv_error *error);

void rkv_intake_close(struct rkv_intake *intake);

#endif
