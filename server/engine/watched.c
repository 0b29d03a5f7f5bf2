#include "server/engine/watched.h"

#include <stdlib.h>

struct rkv_watched_key {
    struct rkv_watched_key *next;
    struct rkv_observer observer;
    /* Expiry, eviction and flushes write no key, and show only as a key that is no longer there. */
    bool noted, existed;
    struct rkv_bytes name;
    uint8_t bytes[];
};

bool rkv_watched_add(struct rkv_watched_keys *keys, struct rkv_engine *engine, struct rkv_bytes key)
{
    struct rkv_watched_key *one = malloc(sizeof *one + key.size);
    if (!one)
        return false;
    *one = (struct rkv_watched_key){.next = keys->first, .name = {one->bytes, key.size}};
    rkv_copy(one->bytes, key);
    uint64_t hash = rkv_engine_hash(engine, key);
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, hash);
    rkv_observer_attach(engine->bins, &one->observer, hash, RKV_OBSERVER_WATCH);
    rkv_partition_unlock(partition);
    keys->first = one;
    keys->count++;
    keys->bytes += sizeof *one + key.size;
    return true;
}

void rkv_watched_clear(struct rkv_watched_keys *keys, struct rkv_engine *engine)
{
    for (struct rkv_watched_key *one; (one = keys->first); free(one)) {
        keys->first = one->next;
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, one->observer.hash);
        rkv_observer_detach(engine->bins, &one->observer);
        rkv_partition_unlock(partition);
    }
    *keys = (struct rkv_watched_keys){0};
}

void rkv_watched_note(struct rkv_watched_keys *keys, struct rkv_transaction *transaction)
{
    for (struct rkv_watched_key *one = keys->first; one && !one->noted; one = one->next) {
        const struct rkv_transaction_key *key = rkv_transaction_find(transaction, one->name);
        one->noted = key;
        one->existed = key && key->exists;
    }
}

void rkv_watched_join(const struct rkv_watched_keys *keys, struct rkv_transaction *transaction)
{
    for (const struct rkv_watched_key *one = keys->first; one; one = one->next)
        rkv_transaction_add(transaction, one->name, RKV_NEED_STATE);
}

bool rkv_watched_are_unchanged(const struct rkv_watched_keys *keys,
                               struct rkv_transaction *transaction)
{
    for (const struct rkv_watched_key *one = keys->first; one; one = one->next)
        if (!one->noted || one->observer.written ||
            one->existed != rkv_transaction_find(transaction, one->name)->exists)
            return false;
    return !keys->lost;
}
