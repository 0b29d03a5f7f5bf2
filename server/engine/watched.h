/* Keys that a client watches, so that a later transaction can tell whether any has changed. */
#ifndef RKV_SERVER_WATCHED_H
#define RKV_SERVER_WATCHED_H

#include "server/engine/transaction.h"

/* Zeroed, it is empty. */
struct rkv_watched_keys {
    struct rkv_watched_key *first;
    size_t count;
    uint64_t bytes; /* of heap */
    bool lost;      /* some were watched by the last server, and so count as changed */
};

/* False if there is no memory. A transaction on the key must then call rkv_watched_note(). */
bool rkv_watched_add(struct rkv_watched_keys *keys, struct rkv_engine *engine,
                     struct rkv_bytes key);
void rkv_watched_clear(struct rkv_watched_keys *keys, struct rkv_engine *engine);

/* Within decide(): notes whether the keys that were just added exist. */
void rkv_watched_note(struct rkv_watched_keys *keys, struct rkv_transaction *transaction);

/* Adds them to a transaction that has room for them, so that its decide() may ask the second. */
void rkv_watched_join(const struct rkv_watched_keys *keys, struct rkv_transaction *transaction);
bool rkv_watched_are_unchanged(const struct rkv_watched_keys *keys,
                               struct rkv_transaction *transaction);

#endif
