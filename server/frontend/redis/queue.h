/* Commands that run as one transaction: those queued after MULTI, or one by itself. */
#ifndef RKV_SERVER_RESP_QUEUE_H
#define RKV_SERVER_RESP_QUEUE_H

#include "server/frontend/redis/command.h"

struct rkv_queued {
    struct rkv_queued *next;
    const struct rkv_command_spec *spec;
    size_t count;
    unsigned database;
    struct rkv_bytes words[]; /* and then their bytes */
};

/* Only EVAL and its like say how many keys they have. */
static inline bool rkv_spec_runs_script(const struct rkv_command_spec *spec)
{
    return spec->flags & RKV_COMMAND_COUNTS_KEYS;
}

static inline bool rkv_spec_may_write(const struct rkv_command_spec *spec)
{
    return (spec->flags & RKV_COMMAND_WRITES) ||
           (rkv_spec_runs_script(spec) && !(spec->flags & RKV_COMMAND_READS));
}

/* Zeroed, it is empty. */
struct rkv_command_queue {
    struct rkv_queued *first, *last;
    size_t count, keys;
    uint64_t bytes;
    bool writes, has_scripts;
    bool copies_values; /* so that a short request may take much heap */
    struct rkv_watched_keys watched;
    uint32_t watched_epoch; /* of the map, when the first key was watched */
};

static inline uint64_t rkv_queue_heap_bytes(const struct rkv_command_queue *queue)
{
    return queue->bytes + queue->watched.bytes;
}

/* Adds a copy of the command. False if there is no memory for it. */
bool rkv_queue_add(struct rkv_command_queue *queue, const struct rkv_command *command);
void rkv_queue_clear(struct rkv_command_queue *queue, struct rkv_engine *engine);

/* The same in memory of the caller's, of the size that the first gives. Do not clear that queue. */
size_t rkv_queued_bytes(const struct rkv_command *command);
void rkv_queue_put(struct rkv_command_queue *queue, const struct rkv_command *command,
                   struct rkv_queued *queued);

#endif
