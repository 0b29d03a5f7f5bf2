/* Keys as LMDB holds them. Nothing is handed out unverified. */
#ifndef RKV_SERVER_DISK_STORED_H
#define RKV_SERVER_DISK_STORED_H

#include "server/storage/tree.h"

/* It points into LMDB, so it lasts until its transaction changes something or ends. */
struct rkv_stored {
    struct rkv_bytes key;
    struct rkv_bytes body; /* the value, or a reference */
    uint64_t version, expiry_ms;
    uint32_t value_sum;
    bool elsewhere;
};

/* The key of a piece. Its first 8 bytes alone are the key of a blob. */
struct rkv_id_key {
    unsigned char bytes[9];
};

struct rkv_id_key rkv_id_key(uint64_t id, uint64_t offset);

/* The number in the first 8 bytes of such a key, or of an expiry's. */
uint64_t rkv_leading_number(MDB_val key);

struct rkv_expiry_key {
    size_t size;
    unsigned char bytes[sizeof(uint64_t) + RKV_KEY_BYTES_MAX];
};

void rkv_expiry_key(uint64_t expiry_ms, struct rkv_bytes key, struct rkv_expiry_key *out);

uint32_t rkv_value_sum(struct rkv_bytes value);
uint64_t rkv_stored_value_bytes(const struct rkv_stored *stored);

/* Writes the head and the body. */
void rkv_stored_encode(const struct rkv_stored *stored, void *out);

/* Verifies all but the value. */
enum rkv_status rkv_stored_decode(struct rkv_txn *txn, MDB_val key, MDB_val data,
                                  struct rkv_stored *stored, struct rkv_error *error);

/* Finds the first key from `key` on, or gives RKV_NOT_FOUND. If that is not `key` itself, both
 * neighbours are verified, so that damage to a key cannot pass for its absence. Afterwards the
 * cursor is on the key found. */
enum rkv_status rkv_stored_seek(struct rkv_txn *txn, struct rkv_bytes key,
                                struct rkv_stored *stored, struct rkv_error *error);

/* Steps from `stored` to the next key, or gives RKV_NOT_FOUND. */
enum rkv_status rkv_stored_next(struct rkv_txn *txn, struct rkv_stored *stored,
                                struct rkv_error *error);

/* Verifies a value that is not a blob. `buffer`, of RKV_INLINE_BYTES_MAX, is for joining pieces. */
enum rkv_status rkv_stored_value(struct rkv_txn *txn, const struct rkv_stored *stored, char *buffer,
                                 struct rkv_bytes *value, struct rkv_error *error);

#endif
