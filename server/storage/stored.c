#include "server/storage/stored.h"

#include <endian.h>

#define HEAD_BYTES sizeof(struct rkv_stored_head)

struct rkv_id_key rkv_id_key(uint64_t id, uint64_t offset)
{
    struct rkv_id_key key;
    id = htobe64(id);
    memcpy(key.bytes, &id, sizeof id);
    key.bytes[sizeof id] = (unsigned char)(offset / RKV_PIECE_BYTES);
    return key;
}

uint64_t rkv_leading_number(MDB_val key)
{
    uint64_t number = 0;
    memcpy(&number, key.mv_data, rkv_min(key.mv_size, sizeof number));
    return be64toh(number);
}

void rkv_expiry_key(uint64_t expiry_ms, struct rkv_bytes key, struct rkv_expiry_key *out)
{
    expiry_ms = htobe64(expiry_ms);
    memcpy(out->bytes, &expiry_ms, sizeof expiry_ms);
    rkv_copy(out->bytes + sizeof expiry_ms, key);
    out->size = sizeof expiry_ms + key.size;
}

uint32_t rkv_value_sum(struct rkv_bytes value)
{
    return (uint32_t)rkv_checksum(value.data, value.size, 0);
}

uint64_t rkv_stored_value_bytes(const struct rkv_stored *stored)
{
    return stored->elsewhere ? rkv_reference_in(stored->body).bytes : stored->body.size;
}

static uint32_t head_sum(const struct rkv_stored *stored)
{
    uint64_t fields[6] = {stored->version, stored->expiry_ms, stored->value_sum, stored->body.size};
    if (stored->elsewhere)
        memcpy(&fields[4], stored->body.data, sizeof(struct rkv_reference));
    return (uint32_t)rkv_checksum(stored->key.data, stored->key.size,
                                  rkv_checksum(fields, sizeof fields, 0));
}

void rkv_stored_encode(const struct rkv_stored *stored, void *out)
{
    struct rkv_stored_head head = {
        .version = stored->version | (stored->elsewhere ? RKV_STORED_ELSEWHERE : 0),
        .expiry_ms = stored->expiry_ms,
        .value_sum = stored->value_sum,
        .head_sum = head_sum(stored),
    };
    memcpy(out, &head, HEAD_BYTES);
    rkv_copy((char *)out + HEAD_BYTES, stored->body);
}

enum rkv_status rkv_stored_decode(struct rkv_txn *txn, MDB_val key, MDB_val data,
                                  struct rkv_stored *stored, struct rkv_error *error)
{
    if (key.mv_size >= 1 && key.mv_size <= RKV_KEY_BYTES_MAX && data.mv_size >= HEAD_BYTES &&
        data.mv_size <= RKV_PIECE_BYTES) {
        struct rkv_stored_head head;
        memcpy(&head, data.mv_data, HEAD_BYTES);
        *stored = (struct rkv_stored){
            .key = rkv_from_mdb(key),
            .body = {(const char *)data.mv_data + HEAD_BYTES, data.mv_size - HEAD_BYTES},
            .version = head.version & ~RKV_STORED_ELSEWHERE,
            .expiry_ms = head.expiry_ms,
            .value_sum = head.value_sum,
            .elsewhere = head.version & RKV_STORED_ELSEWHERE,
        };
        if ((!stored->elsewhere || stored->body.size == sizeof(struct rkv_reference)) &&
            head.head_sum == head_sum(stored))
            return RKV_OK;
    }
    rkv_txn_damaged(txn, key.mv_data, "a key fails its checksum", error);
    return RKV_CORRUPT;
}

static enum rkv_status move(struct rkv_txn *txn, MDB_cursor_op how, struct rkv_bytes from,
                            struct rkv_stored *stored, struct rkv_error *error)
{
    MDB_val key = rkv_to_mdb(from);
    MDB_val data;
    enum rkv_status status = rkv_txn_move(txn, RKV_DB_KEYS, how, &key, &data, error);
    return status == RKV_OK ? rkv_stored_decode(txn, key, data, stored, error) : status;
}

static enum rkv_status out_of_order(struct rkv_txn *txn, struct rkv_error *error)
{
    return rkv_txn_damaged(txn, NULL, "keys are out of order", error);
}

enum rkv_status rkv_stored_seek(struct rkv_txn *txn, struct rkv_bytes key,
                                struct rkv_stored *stored, struct rkv_error *error)
{
    txn->near = key;
    if (key.size == 0)
        return move(txn, MDB_FIRST, key, stored, error);
    enum rkv_status found = move(txn, MDB_SET_RANGE, key, stored, error);
    if (found != RKV_OK && found != RKV_NOT_FOUND)
        return found;
    int order = found == RKV_OK ? rkv_bytes_compare(stored->key, key) : 1;
    if (order <= 0)
        return order == 0 ? RKV_OK : out_of_order(txn, error);

    struct rkv_stored before;
    enum rkv_status status = move(txn, found == RKV_OK ? MDB_PREV : MDB_LAST, key, &before, error);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    if (status == RKV_OK && rkv_bytes_compare(before.key, key) >= 0)
        return out_of_order(txn, error);
    if (found == RKV_NOT_FOUND)
        return found;
    MDB_val again;
    MDB_val data;
    return rkv_txn_move(txn, RKV_DB_KEYS, status == RKV_OK ? MDB_NEXT : MDB_FIRST, &again, &data,
                        error);
}

enum rkv_status rkv_stored_next(struct rkv_txn *txn, struct rkv_stored *stored,
                                struct rkv_error *error)
{
    struct rkv_bytes before = stored->key;
    txn->near = before;
    enum rkv_status status = move(txn, MDB_NEXT, before, stored, error);
    if (status == RKV_OK && rkv_bytes_compare(before, stored->key) >= 0)
        return out_of_order(txn, error);
    return status;
}

enum rkv_status rkv_stored_value(struct rkv_txn *txn, const struct rkv_stored *stored, char *buffer,
                                 struct rkv_bytes *value, struct rkv_error *error)
{
    const void *place = stored->body.data;
    *value = stored->body;
    if (stored->elsewhere) {
        struct rkv_reference reference = rkv_reference_in(stored->body);
        RKV_ASSERT(reference.bytes <= RKV_INLINE_BYTES_MAX);
        for (uint64_t at = 0; at < reference.bytes; at += RKV_PIECE_BYTES) {
            struct rkv_id_key name = rkv_id_key(reference.id, at);
            MDB_val key = {sizeof name.bytes, name.bytes};
            MDB_val piece;
            enum rkv_status status = rkv_txn_move(txn, RKV_DB_PIECES, MDB_SET, &key, &piece, error);
            if (status != RKV_OK && status != RKV_NOT_FOUND)
                return status;
            if (status != RKV_OK || piece.mv_size != rkv_min(RKV_PIECE_BYTES, reference.bytes - at))
                return rkv_txn_damaged(txn, stored->key.data, "a piece of this key's value is lost",
                                       error);
            if (at == 0)
                place = piece.mv_data;
            /* The pieces were written together, and usually lie so. */
            if (at == 0 && reference.bytes > 2 * RKV_PIECE_BYTES)
                rkv_txn_read_ahead(txn, place, reference.bytes + reference.bytes / 64);
            memcpy(buffer + at, piece.mv_data, piece.mv_size);
        }
        *value = (struct rkv_bytes){buffer, reference.bytes};
    }
    if (rkv_value_sum(*value) != stored->value_sum)
        return rkv_txn_damaged(txn, place, "the value that starts there fails its checksum", error);
    return RKV_OK;
}
