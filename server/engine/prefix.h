/* Deleting the keys that begin with a prefix, in rounds. A round lists a few hundred keys, and
 * deletes each as a client's request would, so the log and the replicas see ordinary deletes. Like
 * a request, a round never waits. */
#ifndef RKV_SERVER_ENGINE_PREFIX_H
#define RKV_SERVER_ENGINE_PREFIX_H

#include "server/engine/request.h"

/* How far the rounds for one prefix have come. All zeros is the start. */
struct rkv_prefix_cursor {
    size_t bytes;
    uint8_t data[RKV_KEY_BYTES_MAX];
};

struct rkv_prefix_terms {
    struct rkv_engine *engine;
    unsigned lane;
    void *context;
    void (*notify)(void *context); /* from any thread, perhaps under a partition's lock */
    /* For a key that the engine refuses as another shard's: whether the cluster's map agrees. If it
     * does not, the round fails, since the key would otherwise remain. */
    bool (*is_foreign)(void *context, struct rkv_bytes key);
};

struct rkv_prefix_round;

/* Memory for one round after another. NULL if there is none. */
struct rkv_prefix_round *rkv_prefix_round_open(const struct rkv_prefix_terms *terms);

/* Accepts NULL. Finish its round first. */
void rkv_prefix_round_close(struct rkv_prefix_round *round);

/* The prefix has up to RKV_KEY_BYTES_MAX bytes, and unless it is a namespace's, stands for keys of
 * the default one. It and the cursor last until the round is finished. */
void rkv_prefix_round_begin(struct rkv_prefix_round *round, struct rkv_bytes prefix,
                            struct rkv_prefix_cursor *cursor);

/* As for a request, but never RKV_STEP_ORDERED, and some keys may have gone before RKV_STEP_BUSY.
 */
enum rkv_step rkv_prefix_round_step(struct rkv_prefix_round *round);

struct rkv_prefix_outcome {
    enum rkv_status status; /* RKV_CANCELLED if it was not stepped to its end */
    struct rkv_error error;
    uint64_t deleted; /* after a failure too */
    bool was_last;    /* no key remains that existed from the first round on */
};

/* At any time but while it awaits notify(). Only a success moves the cursor. */
void rkv_prefix_round_finish(struct rkv_prefix_round *round, struct rkv_prefix_outcome *outcome);

#endif
