/* Changes of keys, queued for those who watch them; docs/reference/watch.md says which are
 * reported.
 *
 * A subscription has a queue in each partition, under that partition's lock. So a writer takes no
 * further lock, and each key's events are in order. A writer never waits for a reader: when the
 * queues are full, the subscription has overflowed, and gets nothing more. */
#ifndef RKV_SERVER_EVENTS_H
#define RKV_SERVER_EVENTS_H

#include "server/engine/parts.h"

/* Of one subscription's queues together. */
#define RKV_SUBSCRIPTION_BYTES_MAX (16 * RKV_MIB)

struct rkv_subscription;

struct rkv_key_event {
    enum rkv_event_kind kind;
    struct rkv_bytes key;
    uint64_t version, value_bytes, expiry_ms; /* of a key that was stored */
    uint64_t position;                        /* it is held until the log is synced to here */
};

struct rkv_subscriber {
    /* Once for each rkv_subscription_arm(). From any thread, under a partition's lock. */
    void (*notify)(struct rkv_subscriber *subscriber);
    /* Copies an event, under a partition's lock. False leaves it queued, for want of room. */
    bool (*add)(struct rkv_subscriber *subscriber, const struct rkv_key_event *event);
};

enum rkv_events_left {
    RKV_EVENTS_NONE,
    RKV_EVENTS_READY,    /* add() had no room for the next */
    RKV_EVENTS_UNSYNCED, /* no notify() will say when these are ready */
};

/* ---- For the subscriber, from one thread at a time and with no lock held */

/* NULL if there is no memory. */
struct rkv_subscription *rkv_subscription_open(struct rkv_engine *engine, struct rkv_bytes prefix,
                                               struct rkv_subscriber *subscriber);

/* Accepts NULL. On return, no notify() is running or will run. */
void rkv_subscription_close(struct rkv_subscription *subscription);

bool rkv_subscription_has_overflowed(const struct rkv_subscription *subscription);

/* Gives add() the events that are ready. */
enum rkv_events_left rkv_subscription_take(struct rkv_subscription *subscription);

/* Asks for a notify() at the next event or overflow. False, and none comes, if there is one now. */
bool rkv_subscription_arm(struct rkv_subscription *subscription);

/* False if it is too late, and the notify() has come or is on its way. */
bool rkv_subscription_disarm(struct rkv_subscription *subscription);

/* ---- For writers */

/* The partition is locked, and has event queues. */
void rkv_events_report(struct rkv_partition *partition, const struct rkv_key_event *event);

/* Every partition is locked. */
void rkv_events_report_flush(struct rkv_engine *engine, uint64_t position);

/* The cache's evicted(), for a server with no disk. */
void rkv_events_report_eviction(const struct rkv_cursor *cursor);

#endif
