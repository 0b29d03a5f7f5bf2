/* What a transaction's decide() can do to its keys. RKV_TOO_LARGE, described in request.error,
 * means that the transaction would take too much memory; decide() must then return it. */
#ifndef RKV_SERVER_EDIT_H
#define RKV_SERVER_EDIT_H

#include "common/base/decimal.h"
#include "server/engine/transaction.h"

/* The bytes from an offset within the value on, as many as lie together. */
static inline struct rkv_bytes rkv_value_run(const struct rkv_value *value, uint64_t offset)
{
    uint64_t pinned = rkv_value_pinned_bytes(value);
    return offset < pinned
               ? rkv_pin_bytes_at(value->pin, offset)
               : (struct rkv_bytes){value->bytes + (offset - pinned), value->size - offset};
}

/* The value is not copied. An expiry of 0 is never. */
void rkv_key_set(struct rkv_transaction_key *key, struct rkv_value value, uint64_t expiry_ms);
void rkv_key_delete(struct rkv_transaction_key *key);

/* A time that has passed deletes the key. */
void rkv_key_expire(const struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                    uint64_t expiry_ms);

/* With its expiry. */
enum rkv_status rkv_key_copy(struct rkv_transaction *transaction,
                             const struct rkv_transaction_key *from,
                             struct rkv_transaction_key *to);

/* ---- These create a key that does not exist, and keep the expiry and type of one that does */

/* Makes a copy of `bytes` its value. */
enum rkv_status rkv_key_replace(struct rkv_transaction *transaction,
                                struct rkv_transaction_key *key, struct rkv_bytes bytes);

/* Fills any gap with zeros. RKV_INVALID, with nothing changed, past the limit on a value's size. */
enum rkv_status rkv_key_write(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                              uint64_t offset, struct rkv_bytes bytes);

/* As RKV_REQUEST_ADD, with *counter for request.counter. RKV_NOT_A_NUMBER changes nothing. */
enum rkv_status rkv_key_add(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                            int64_t *counter);

/* ---- For the engine's own files */

struct rkv_sum {
    int64_t number;
    size_t bytes;
    char digits[RKV_INTEGER_BYTES];
};

/* Adds *delta to a key's value, or to 0 for NULL. Clears *delta if the value is no number. */
enum rkv_status rkv_add_to_value(const struct rkv_bytes *value, int64_t *delta, struct rkv_sum *sum,
                                 struct rkv_error *error);

#endif
