/* The one way that data changes. rkv_commit() takes a commit through four steps:
 *
 *   reserve  memory for its records, so that nothing can fail once it is logged
 *   order    gives it versions, which with a disk means appending it to the log
 *   fill     writes its records, to which nothing points yet
 *   publish  puts them in the index, where readers find them
 *
 * With `sync` it is pending between the last two, until the log is durable. The worker that made it
 * then publishes it, after any earlier commit that it depends on. */
#ifndef RKV_SERVER_COMMIT_H
#define RKV_SERVER_COMMIT_H

#include "server/engine/bins.h"
#include "server/engine/sweep.h"

enum rkv_origin {
    RKV_ORIGIN_REQUEST, /* a client's write or transaction, or an eviction from the disk */
    /* A replica's applying, or a move of slots. It has changes and no writes, and its maker holds
     * no lock. It is published as soon as it is logged, key by key; a value that finds no room
     * stays on disk alone. Its maker watches the log's positions for the outcome. */
    RKV_ORIGIN_COPY,
    /* An expiry. Every copy of the key has the same one, so it takes no place in the log. */
    RKV_ORIGIN_CLOCK,
};

struct rkv_commit {
    /* Set by its maker, after rkv_commit_begin(). */
    const struct rkv_change *changes; /* for the log; a flush comes first */
    size_t change_count;
    struct rkv_write *writes; /* for the cache: one for each change of a key */
    size_t write_count;
    const struct rkv_partition_set *partitions; /* of a transaction's keys */
    struct rkv_cursor *cursor;                  /* at a lone write's key, which spares a search */
    bool evicts;                                /* its deletes are for the disk budget */
    unsigned flushed_databases;                 /* as for rkv_namespaces_allow_flush() */
    /* For one that is pending. From any thread, with no lock held. */
    void (*done)(struct rkv_commit *commit, enum rkv_status status, const char *cause);

    uint32_t lacking_bytes; /* after RKV_BUSY: if not 0, reclaim this and try again at once */

    /* This file's own. */
    struct rkv_engine *engine;
    enum rkv_origin origin;
    bool flushes;
    struct rkv_waiter *_Atomic waiters;
    /* These lanes must be published up to that position first. */
    unsigned after_lane, after_lane_end;
    uint64_t after_position;
    uint64_t fence; /* every lane must be, up to here */
    struct rkv_ticket ticket;
};

/* What the log needs of a write. With `only_ttl` the key keeps its value; a `blob` holds a long
 * one. */
static inline struct rkv_change rkv_change_of(const struct rkv_write *write, bool only_ttl,
                                              uint64_t old_expiry_ms, struct rkv_blob *blob)
{
    enum rkv_change_kind kind = !write->state.exists ? RKV_CHANGE_DELETE
                                : only_ttl           ? RKV_CHANGE_EXPIRY
                                                     : RKV_CHANGE_PUT;
    return (struct rkv_change){.kind = kind,
                               .type = write->state.type,
                               .key = write->key,
                               .value = kind == RKV_CHANGE_PUT && !blob ? write->state.body
                                                                        : (struct rkv_bytes){0},
                               .blob = blob,
                               .expiry_ms = write->state.expiry_ms,
                               .old_expiry_ms = old_expiry_ms};
}

void rkv_commit_begin(struct rkv_commit *commit, struct rkv_engine *engine, enum rkv_origin origin,
                      unsigned lane);

/* ---- The partitions of its keys are locked for these; all of them, if it flushes */

/* The newest pending write of a key, or NULL. */
static inline struct rkv_write *rkv_pending_write(const struct rkv_engine *engine, uint64_t hash,
                                                  struct rkv_bytes key)
{
    return engine->options.sync ? rkv_pending_find(engine->bins, hash, key) : NULL;
}

/* Whether a load of the key must wait, since the disk may not yet show its latest change. */
bool rkv_load_must_wait(const struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key);

/* Says that it has read or will overwrite a pending write, and so must not be seen before that. */
void rkv_commit_depend_on(struct rkv_commit *commit, const struct rkv_write *pending);

/* After RKV_OK it has been published, or with `sync` is pending. A failure changes nothing, but
 * records stay reserved until rkv_commit_cancel(). RKV_NOT_FOUND if a change of TTL or an append
 * came too late. */
enum rkv_status rkv_commit(struct rkv_commit *commit, struct rkv_error *error);

/* Wakes the waiter when a pending write has been published, or has failed. */
void rkv_commit_await(const struct rkv_write *pending, struct rkv_waiter *waiter);

/* The cache's drop_if_dead(), whose context is the engine. */
bool rkv_commit_drop_if_dead(void *context, struct rkv_cursor *cursor);

/* ---- No lock is needed for these */

/* Reserves the records ahead, making room as it goes, so that the locks are held for less. */
enum rkv_status rkv_commit_allocate(struct rkv_commit *commit, struct rkv_error *error);

void rkv_commit_cancel(struct rkv_commit *commit);

#endif
