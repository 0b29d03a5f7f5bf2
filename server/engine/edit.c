#include "server/engine/edit.h"

void rkv_key_set(struct rkv_transaction_key *key, struct rkv_value value, uint64_t expiry_ms)
{
    key->exists = true;
    key->value = value;
    key->expiry_ms = expiry_ms;
    key->edit = RKV_EDIT_ALL;
}

void rkv_key_delete(struct rkv_transaction_key *key)
{
    rkv_key_set(key, (struct rkv_value){0}, 0);
    key->exists = false;
}

void rkv_key_expire(const struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                    uint64_t expiry_ms)
{
    key->expiry_ms = expiry_ms;
    if (expiry_ms && expiry_ms <= transaction->now_ms)
        rkv_key_delete(key);
    else if (key->edit == RKV_EDIT_NONE)
        key->edit = RKV_EDIT_EXPIRY;
}

/* Gives the key a value of its own with `size` bytes, and writes `bytes` into that. */
static enum rkv_status edit(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                            uint64_t size, uint64_t offset, struct rkv_bytes bytes)
{
    uint8_t *value = rkv_transaction_edit(transaction, key, size);
    if (!value)
        return RKV_TOO_LARGE;
    rkv_copy(value + offset, bytes);
    rkv_key_set(key, key->value, key->expiry_ms);
    return RKV_OK;
}

/* The same past the end of its pin, whose chunks it goes on using. */
static enum rkv_status edit_tail(struct rkv_transaction *transaction,
                                 struct rkv_transaction_key *key, uint64_t size, uint64_t offset,
                                 struct rkv_bytes bytes)
{
    uint64_t start = key->value.pin->value_bytes;
    uint8_t *tail = rkv_transaction_edit_tail(transaction, key, size);
    if (!tail)
        return RKV_TOO_LARGE;
    rkv_copy(tail + (offset - start), bytes);
    /* Adding nothing still gives it a new version. */
    if (key->edit != RKV_EDIT_ALL)
        key->edit = size > start ? RKV_EDIT_APPEND : RKV_EDIT_EXPIRY;
    return RKV_OK;
}

enum rkv_status rkv_key_copy(struct rkv_transaction *transaction,
                             const struct rkv_transaction_key *from, struct rkv_transaction_key *to)
{
    rkv_key_set(to, from->value, from->expiry_ms);
    /* A later edit may change the source's bytes in place. Chunks never change. */
    uint8_t *own = from->value.pin ? rkv_transaction_edit_tail(transaction, to, from->value.size)
                                   : rkv_transaction_edit(transaction, to, from->value.size);
    return own ? RKV_OK : RKV_TOO_LARGE;
}

enum rkv_status rkv_key_replace(struct rkv_transaction *transaction,
                                struct rkv_transaction_key *key, struct rkv_bytes bytes)
{
    return edit(transaction, key, bytes.size, 0, bytes);
}

enum rkv_status rkv_key_write(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                              uint64_t offset, struct rkv_bytes bytes)
{
    if (offset + bytes.size > RKV_VALUE_BYTES_MAX)
        return RKV_INVALID;
    uint64_t size = rkv_max(key->value.size, offset + bytes.size);
    return key->value.pin && offset >= key->value.pin->value_bytes
               ? edit_tail(transaction, key, size, offset, bytes)
               : edit(transaction, key, size, offset, bytes);
}

enum rkv_status rkv_add_to_value(const struct rkv_bytes *value, int64_t *delta, struct rkv_sum *sum,
                                 struct rkv_error *error)
{
    int64_t counter = 0;
    if (value && (value->size > RKV_INTEGER_BYTES || !rkv_parse_integer(*value, &counter))) {
        *delta = 0;
        return rkv_fail(error, RKV_NOT_A_NUMBER,
                        "the key's value is not a 64-bit integer in decimal");
    }
    if (__builtin_add_overflow(counter, *delta, &sum->number))
        return rkv_fail(error, RKV_NOT_A_NUMBER, "the counter would overflow 64 bits");
    sum->bytes = rkv_format_integer(sum->number, sum->digits);
    return RKV_OK;
}

enum rkv_status rkv_key_add(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                            int64_t *counter)
{
    struct rkv_sum sum = {0};
    struct rkv_bytes value = {key->value.bytes, key->value.pin ? 0 : key->value.size};
    enum rkv_status status = rkv_add_to_value(key->exists ? &value : NULL, counter, &sum, NULL);
    if (status != RKV_OK)
        return status;
    *counter = sum.number;
    return rkv_key_replace(transaction, key, (struct rkv_bytes){sum.digits, sum.bytes});
}
