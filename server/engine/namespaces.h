/* Which namespaces this server has, and the quotas that follow from that.
 *
 * With a disk, the catalog is also the value of a key, so that it is logged, replicated and backed
 * up with the keys that it names. A change has three steps: rkv_namespaces_announce(), after which
 * the names that it changes serve no one; writing that key; and rkv_namespaces_conclude(). */
#ifndef RKV_SERVER_ENGINE_NAMESPACES_H
#define RKV_SERVER_ENGINE_NAMESPACES_H

#include "common/format/wire.h"
#include "server/engine/parts.h"

/* What a name stands for just now. */
struct rkv_binding {
    enum rkv_naming naming;
    uint32_t id;    /* with RKV_NAMING_FOUND */
    bool announced; /* it is about to stand for something else */
};

/* Reads the disk's catalog, if there is one. Close it even after a failure. */
enum rkv_status rkv_namespaces_open(struct rkv_engine *engine, struct rkv_error *error);
void rkv_namespaces_close(struct rkv_namespaces *namespaces);

/* The catalog of a server with no disk. Before the cache, whose counts and pins depend on it. */
void rkv_namespaces_carry(struct rkv_engine *engine, struct rkv_image *image);

/* ---- From any thread */

struct rkv_binding rkv_namespaces_look_up(struct rkv_engine *engine,
                                          const struct rkv_namespace_name *name);

/* Changes whenever the answer for some name may have. */
static inline uint32_t rkv_namespaces_stamp(const struct rkv_engine *engine)
{
    return atomic_load_explicit(&engine->namespaces_stamp, memory_order_acquire);
}

void rkv_namespaces_copy(struct rkv_engine *engine, struct rkv_catalog *catalog);
uint64_t rkv_namespaces_generation(struct rkv_engine *engine);

/* Its `keys`, `expiring`, `bytes` and `evictions`, in memory. */
static inline struct rkv_namespace_tally rkv_namespaces_count(struct rkv_engine *engine,
                                                              unsigned number)
{
    return rkv_cache_count_namespace(&engine->cache, number);
}

/* The memory that the quotas divide. */
uint64_t rkv_namespaces_room_bytes(const struct rkv_engine *engine);

/* Works the quotas out anew. */
void rkv_namespaces_set_room(struct rkv_engine *engine, uint64_t room_bytes, unsigned pin_percent);

/* ---- Redis's databases, from any thread. A set of them has a bit for each. */

/* Of a database whose swap has not reached every shard. No key has it. */
#define RKV_SWAPPING_ID ((uint32_t)RKV_CATALOG_NUMBER)

/* The id of the namespace that a database's name stands for. */
uint32_t rkv_namespaces_database_id(const struct rkv_engine *engine, unsigned database);

/* Those whose ids this catalog would change. */
unsigned rkv_namespaces_changed_databases(const struct rkv_engine *engine,
                                          const struct rkv_catalog *next);

/* Those whose homes may have keys, in memory or on the disk. */
unsigned rkv_namespaces_homes_in_use(const struct rkv_engine *engine);

/* Whether the catalog names no namespace, and no other database may have keys. */
bool rkv_namespaces_are_within(const struct rkv_engine *engine, unsigned databases);

#define RKV_FLUSH_IS_GRADUAL                                                                       \
    "other databases or namespaces are in use, or databases have been swapped, so this flush "     \
    "deletes keys one by one, and cannot be part of a transaction"

/* A flush deletes all of a server's keys. So it is RKV_UNSUPPORTED unless they are within
 * `databases`, where 0 stands for the default one alone. Every partition is locked. */
enum rkv_status rkv_namespaces_allow_flush(const struct rkv_engine *engine, unsigned databases,
                                           struct rkv_error *error);

/* Once changes have their place in the log, and a flush among them is pending or published. */
void rkv_namespaces_note_changes(struct rkv_engine *engine, const struct rkv_change *changes,
                                 size_t count);

/* ---- A change, from one thread at a time */

void rkv_namespaces_announce(struct rkv_engine *engine, const struct rkv_catalog *next);

/* Once no connection is left that used an old name. Tells local clients, whose mappings remain. */
void rkv_namespaces_revoke(struct rkv_engine *engine);

/* Puts the announced catalog in force, or with `takes_effect` false forgets it. */
void rkv_namespaces_conclude(struct rkv_engine *engine, bool takes_effect);

/* ---- For a member of an etcd cluster */

/* After the stored catalog has been repaired: puts it in force, if this server had lost it. */
void rkv_namespaces_recover(struct rkv_engine *engine, struct rkv_bytes catalog);

/* After it has appended another server's changes, which may include a catalog or a flush. */
void rkv_namespaces_follow(struct rkv_engine *engine, const struct rkv_change *changes,
                           size_t count);

/* Whether slots that come to it bring their shard's catalog along. A shard that has slots already
 * gets each change from the client that makes it. */
bool rkv_namespaces_come_with_slots(const struct rkv_engine *engine);

#endif
