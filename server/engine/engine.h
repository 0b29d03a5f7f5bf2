/* The keys: a cache that clients read, in front of the disk if there is one. Every rule about data
 * is in this folder. Any thread may run any request, and none ever waits for the disk.
 *
 * This header is all that a front end needs. */
#ifndef RKV_SERVER_ENGINE_H
#define RKV_SERVER_ENGINE_H

#include "server/engine/edit.h"
#include "server/engine/namespaces.h"
#include "server/engine/read.h"
#include "server/engine/transact.h"
#include "server/engine/upload.h"
#include "server/engine/watched.h"
#include "server/runtime/clock.h"

/* The same thread opens and closes an engine; see rkv_arena_open(). */
enum rkv_status rkv_engine_open(const struct rkv_engine_options *options,
                                struct rkv_engine **engine, struct rkv_error *error);

/* Replaces those three options, the disk's too, from one thread at a time. RKV_INVALID, with
 * nothing changed, if the keys that are pinned would be over their cap. */
enum rkv_status rkv_engine_set_budget(struct rkv_engine *engine, uint64_t bytes, bool evicts,
                                      unsigned pin_percent, struct rkv_error *error);

/* Starts and stops the thread that expires, warms, sweeps and keeps the disk budget. With a disk,
 * lane 0 must be polled meanwhile, and stopping it writes down which keys are in use. */
enum rkv_status rkv_engine_start_janitor(struct rkv_engine *engine, struct rkv_error *error);
void rkv_engine_stop_janitor(struct rkv_engine *engine);

/* The same as stopping, but the next server gets the memory and needs no list of what is in use. */
void rkv_engine_suspend_janitor(struct rkv_engine *engine);

/* While the janitor runs: waits until it has swept out all flushed keys. */
void rkv_engine_await_sweep(struct rkv_engine *engine);

/* After that, with no request since and no other thread left: gives the cache to the image, and
 * ends local clients' reads. It can then only be closed. */
void rkv_engine_save(struct rkv_engine *engine, struct rkv_image *image);

/* Accepts NULL. No request may be outstanding. */
void rkv_engine_close(struct rkv_engine *engine);

/* No client may read the arena by RDMA until this has returned true; see sweep.h. */
bool rkv_engine_expect_remote_readers(struct rkv_engine *engine);

/* Moves the log on, publishes the lane's commits, and makes room. A worker calls it after each
 * round of requests, and when the disk's descriptor for its lane signals. After true, it calls it
 * again before it sleeps. */
bool rkv_engine_poll(struct rkv_engine *engine, unsigned lane);

enum rkv_step rkv_request_step(struct rkv_request *request);

/* Asks the processor for the memory that requests for these keys are about to need. */
void rkv_engine_prefetch(const struct rkv_engine *engine, const uint64_t *hashes, size_t count);

/* A client has read the key with this hash; and whether anything depends on hearing that. */
void rkv_engine_note_use(struct rkv_engine *engine, uint64_t hash);
bool rkv_engine_wants_use(const struct rkv_engine *engine);

/* How to find the hits that were not reported, or NULL. Set it while nothing evicts. */
void rkv_engine_gather_hits_by(struct rkv_engine *engine, rkv_gather_hits *gather, void *context);

/* Whether someone has lately waited for memory that uploads and sends were holding. */
bool rkv_engine_contended(const struct rkv_engine *engine);

/* Counts all namespaces' keys in memory, with any that have lately expired. Returns whether
 * that is all. */
bool rkv_engine_count_keys(struct rkv_engine *engine, uint64_t *keys);

const struct rkv_arena *rkv_engine_arena(const struct rkv_engine *engine);
uint64_t rkv_engine_value_bytes_max(const struct rkv_engine *engine);
unsigned rkv_engine_depth(const struct rkv_engine *engine);

/* Writes lines of "name value" and returns their length. */
size_t rkv_engine_stats(struct rkv_engine *engine, char *out, size_t capacity);

#endif
