/* A real engine with no server around it. The test plays its workers, and the janitor if it likes.
 */
#ifndef RKV_TESTS_ENGINE_RIG_H
#define RKV_TESTS_ENGINE_RIG_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "server/engine/engine.h"

extern struct rkv_engine *engine;

/* With `sync` it has a disk, in a folder that lasts until close_engine(). */
void open_engine(struct rkv_engine_options options);
void reopen_engine(struct rkv_engine_options options);
int close_engine(void **state);

#define ENGINE_TEST(test) cmocka_unit_test_teardown(test, close_engine)

struct call {
    struct rkv_request request;
    atomic_bool notified;
};

struct rkv_bytes text(const char *string);

/* PREFIX and then the number. It lasts until this thread's next call. */
struct rkv_bytes key_of(const char *prefix, unsigned number);

struct rkv_request *begin(struct call *call, enum rkv_request_kind kind, unsigned lane,
                          struct rkv_bytes key);

/* Polls the lane until the flag is set, and clears it. */
void await(unsigned lane, atomic_bool *flag);

/* Steps it to its end, and polls its lane only while it waits. The caller finishes it. */
enum rkv_status run(struct call *call);

/* Of a value of this many bytes. */
enum rkv_status put(struct rkv_bytes key, size_t bytes, uint64_t ttl_ms);

/* For a kind that needs nothing but its key. */
enum rkv_status ask(enum rkv_request_kind kind, struct rkv_bytes key);

/* What a one-sided reader would find in the index, or "". This does not count as a use. */
const char *cached(struct rkv_bytes key);
bool is_cached(struct rkv_bytes key);

uint64_t stat_of(const char *name);

/* Polls as an idle worker does; and does what the janitor does about flushes and the index. */
void rest(unsigned lane);
void sweep(void);

#endif
