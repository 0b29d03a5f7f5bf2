#include "server/storage/stored.h"

#include <endian.h>
#include <sodium.h>

#define HEAD_BYTES sizeof(struct rkv_stored_head)
#define SPACE_BYTES sizeof(uint16_t)
#define HASH_BYTES 16

/* ---- Names */

static void add_bytes(struct rkv_item_name *name, const void *data, size_t size)
{
    rkv_copy(name->bytes + name->size, (struct rkv_bytes){data, size});
    name->size += size;
}

static void begin_name(struct rkv_item_name *name, enum rkv_database database, uint64_t number)
{
    number = htobe64(number);
    name->database = database;
    name->prefix = name->size = 0;
    add_bytes(name, &number, sizeof number);
}

/* Users choose keys, so the hash must be one that they cannot make collide. */
static void add_hash(struct rkv_item_name *name, const void *data, size_t size)
{
    RKV_ASSERT(crypto_generichash(name->bytes + name->size, HASH_BYTES, data, size, NULL, 0) == 0);
    name->size += HASH_BYTES;
}

void rkv_name_part(struct rkv_bytes key, size_t part, struct rkv_item_name *name)
{
    size_t start = part * RKV_KEY_PART_BYTES, left = key.size - start;
    name->database = part ? RKV_DB_SUFFIXES : RKV_DB_KEYS;
    name->size = 0;
    if (part)
        add_hash(name, key.data, start);
    else
        add_bytes(name, &(uint16_t){0}, SPACE_BYTES);
    name->prefix = name->size;
    if (left)
        add_bytes(name, (const char *)key.data + start, rkv_min(left, RKV_KEY_PART_BYTES));
    if (left > RKV_KEY_PART_BYTES)
        add_bytes(name, "", 1);
}

void rkv_name_piece(uint64_t id, uint64_t offset, struct rkv_item_name *name)
{
    begin_name(name, RKV_DB_APPENDED, id);
    add_bytes(name, &(uint32_t){htobe32((uint32_t)offset)}, sizeof(uint32_t));
}

struct rkv_bytes rkv_name_expiry(uint64_t expiry_ms, struct rkv_bytes key,
                                 struct rkv_item_name *name)
{
    size_t first = rkv_min(key.size, RKV_KEY_PART_BYTES);
    begin_name(name, RKV_DB_EXPIRIES, expiry_ms);
    add_bytes(name, &(uint16_t){0}, SPACE_BYTES);
    add_bytes(name, key.data, first);
    if (first < key.size)
        add_hash(name, key.data, key.size);
    return (struct rkv_bytes){(const char *)key.data + first, key.size - first};
}

bool rkv_parse_expiry(struct rkv_bytes name, struct rkv_bytes data, uint64_t *expiry_ms,
                      uint8_t key[RKV_KEY_BYTES_MAX], size_t *key_bytes)
{
    const size_t skipped = sizeof *expiry_ms + SPACE_BYTES;
    *expiry_ms = 0;
    memcpy(expiry_ms, name.data, rkv_min(name.size, sizeof *expiry_ms));
    *expiry_ms = be64toh(*expiry_ms);
    size_t first = rkv_min(rkv_minus(name.size, skipped), RKV_KEY_PART_BYTES);
    *key_bytes = first + data.size;
    if (!first || *key_bytes > RKV_KEY_BYTES_MAX)
        return false;
    memcpy(key, (const char *)name.data + skipped, first);
    rkv_copy(key + first, data);
    return true;
}

/* ---- Entries */

static uint32_t head_sum(struct rkv_bytes name, const uint8_t *entry, size_t covered, size_t size)
{
    uint64_t seed = rkv_checksum(entry + sizeof(uint32_t), covered - sizeof(uint32_t), size);
    return (uint32_t)rkv_checksum(name.data, name.size, seed);
}

/* The part of the reference that an entry of this form holds. */
static struct rkv_buffer locator_of(struct rkv_stored *stored)
{
    if (stored->form == RKV_FORM_EXTENT)
        return (struct rkv_buffer){&stored->reference.extent, sizeof stored->reference.extent};
    return (struct rkv_buffer){&stored->reference,
                               stored->form == RKV_FORM_LONG ? sizeof stored->reference : 0};
}

size_t rkv_stored_encode(struct rkv_stored *stored, struct rkv_bytes name,
                         uint8_t out[RKV_ENTRY_BYTES_MAX])
{
    struct rkv_stored_head head = {
        .value_sum = stored->value_sum,
        .version = stored->version,
        .form = (uint8_t)(stored->form | (stored->expiry_ms ? RKV_FORM_EXPIRES : 0)),
        .type = (uint8_t)stored->type,
    };
    struct rkv_buffer locator = locator_of(stored);
    size_t at = HEAD_BYTES + (stored->expiry_ms ? sizeof stored->expiry_ms : 0);
    memcpy(out, &head, HEAD_BYTES);
    memcpy(out + HEAD_BYTES, &stored->expiry_ms, sizeof stored->expiry_ms);
    memcpy(out + at, locator.data, locator.size);
    at += locator.size;
    size_t value_bytes = stored->form == RKV_FORM_INLINE ? stored->value.size : 0;
    RKV_ASSERT(value_bytes <= RKV_INDEXED_BYTES_MAX);
    rkv_copy(out + at, (struct rkv_bytes){stored->value.data, value_bytes});
    stored->head_sum = head_sum(name, out, at, at + value_bytes);
    memcpy(out, &stored->head_sum, sizeof stored->head_sum);
    return at + value_bytes;
}

bool rkv_stored_decode(struct rkv_bytes name, struct rkv_bytes data, struct rkv_stored *stored)
{
    const uint8_t *entry = data.data;
    struct rkv_stored_head head;
    if (name.size > RKV_NAME_BYTES_MAX || data.size < HEAD_BYTES || data.size > RKV_ENTRY_BYTES_MAX)
        return false;
    memcpy(&head, entry, HEAD_BYTES);
    *stored = (struct rkv_stored){.form = head.form & ~(unsigned)RKV_FORM_EXPIRES,
                                  .type = head.type,
                                  .version = head.version,
                                  .head_sum = head.head_sum,
                                  .value_sum = head.value_sum};
    struct rkv_buffer locator = locator_of(stored);
    size_t at = HEAD_BYTES + (head.form & RKV_FORM_EXPIRES ? sizeof stored->expiry_ms : 0);
    size_t covered = at + locator.size;
    if (covered > data.size || head.head_sum != head_sum(name, entry, covered, data.size))
        return false;
    memcpy(&stored->expiry_ms, entry + HEAD_BYTES, at - HEAD_BYTES);
    memcpy(locator.data, entry + at, locator.size);
    stored->value = (struct rkv_bytes){entry + covered, data.size - covered};
    if (stored->form != RKV_FORM_LONG)
        stored->reference.bytes = stored->reference.extent.bytes + stored->value.size;
    return head.type <= RKV_TYPE_HASH && stored->form >= RKV_FORM_INLINE &&
           stored->form <= RKV_FORM_LINK && stored->value.size <= RKV_INDEXED_BYTES_MAX &&
           stored->reference.bytes >= stored->reference.extent.bytes &&
           (stored->form == RKV_FORM_LONG) == (stored->reference.bytes > RKV_INLINE_BYTES_MAX);
}

uint32_t rkv_piece_sum(const struct rkv_item_name *name, struct rkv_bytes bytes)
{
    return (uint32_t)rkv_checksum(bytes.data, bytes.size, rkv_checksum(name->bytes, name->size, 0));
}

bool rkv_piece_decode(const struct rkv_item_name *name, struct rkv_bytes data,
                      struct rkv_bytes *bytes)
{
    uint32_t sum;
    if (data.size <= sizeof sum || data.size > sizeof sum + RKV_PIECE_BYTES)
        return false;
    memcpy(&sum, data.data, sizeof sum);
    *bytes = (struct rkv_bytes){(const char *)data.data + sizeof sum, data.size - sizeof sum};
    return sum == rkv_piece_sum(name, *bytes);
}

/* ---- Cursors */

static struct rkv_bytes sought(const struct rkv_key_cursor *cursor)
{
    return (struct rkv_bytes){cursor->name.bytes, cursor->name.size};
}

static enum rkv_status move(struct rkv_txn *txn, struct rkv_key_cursor *cursor, MDB_cursor_op how,
                            struct rkv_error *error)
{
    MDB_val name = rkv_name_to_mdb(&cursor->name), data;
    enum rkv_status status = rkv_txn_move(txn, cursor->name.database, how, &name, &data, error);
    if (status != RKV_OK)
        return status;
    cursor->found = rkv_from_mdb(name);
    if (!rkv_stored_decode(cursor->found, rkv_from_mdb(data), &cursor->stored))
        return rkv_txn_damaged(txn, name.mv_data, "a key fails its checksum", error);
    return RKV_OK;
}

static enum rkv_status out_of_order(struct rkv_txn *txn, struct rkv_error *error)
{
    return rkv_txn_damaged(txn, NULL, "keys are out of order", error);
}

enum rkv_status rkv_stored_seek_name(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                     struct rkv_error *error)
{
    txn->near = sought(cursor);
    enum rkv_status found = move(txn, cursor, MDB_SET_RANGE, error);
    if (found != RKV_OK && found != RKV_NOT_FOUND)
        return found;
    int order = found == RKV_OK ? rkv_bytes_compare(cursor->found, sought(cursor)) : 1;
    if (order <= 0)
        return order == 0 ? RKV_OK : out_of_order(txn, error);

    struct rkv_stored stored = cursor->stored;
    struct rkv_bytes name = cursor->found;
    enum rkv_status status = move(txn, cursor, found == RKV_OK ? MDB_PREV : MDB_LAST, error);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    if (status == RKV_OK && rkv_bytes_compare(cursor->found, sought(cursor)) >= 0)
        return out_of_order(txn, error);
    if (found == RKV_NOT_FOUND)
        return found;
    cursor->stored = stored;
    cursor->found = name;
    MDB_val again, data;
    return rkv_txn_move(txn, cursor->name.database, status == RKV_OK ? MDB_NEXT : MDB_FIRST, &again,
                        &data, error);
}

enum rkv_status rkv_stored_find(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                struct rkv_bytes key, struct rkv_error *error)
{
    rkv_name_part(key, rkv_last_part(key), &cursor->name);
    cursor->key = key;
    enum rkv_status status = rkv_stored_seek_name(txn, cursor, error);
    return status == RKV_OK && !rkv_bytes_equal(cursor->found, sought(cursor)) ? RKV_NOT_FOUND
                                                                               : status;
}

static enum rkv_status step(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                            struct rkv_error *error)
{
    struct rkv_bytes before = txn->near = cursor->found;
    enum rkv_status status = move(txn, cursor, MDB_NEXT, error);
    if (status == RKV_OK && rkv_bytes_compare(before, cursor->found) >= 0)
        return out_of_order(txn, error);
    return status;
}

/* Seeks the link of the part before, in the key that has been joined so far, and steps past it. */
static enum rkv_status leave_link(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                  struct rkv_error *error)
{
    struct rkv_bytes longer = {cursor->joined, cursor->part * RKV_KEY_PART_BYTES + 1};
    rkv_name_part(longer, --cursor->part, &cursor->name);
    enum rkv_status status = rkv_stored_seek_name(txn, cursor, error);
    return status == RKV_OK && rkv_bytes_equal(cursor->found, sought(cursor))
               ? step(txn, cursor, error)
               : status;
}

/* Goes from where a seek or a step has ended to the next entry that is a key. */
static enum rkv_status settle(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                              enum rkv_status status, struct rkv_error *error)
{
    while (status == RKV_OK || status == RKV_NOT_FOUND) {
        size_t prefix = cursor->name.prefix, start = cursor->part * RKV_KEY_PART_BYTES;
        if (status == RKV_NOT_FOUND || cursor->found.size <= prefix ||
            memcmp(cursor->found.data, cursor->name.bytes, prefix) != 0) {
            if (!cursor->part)
                return RKV_NOT_FOUND;
            status = leave_link(txn, cursor, error);
            continue;
        }
        bool links = cursor->stored.form == RKV_FORM_LINK;
        size_t size = cursor->found.size - prefix;
        if (size > RKV_KEY_PART_BYTES + (size_t)links || start + size > RKV_KEY_BYTES_MAX)
            return rkv_txn_damaged(txn, cursor->found.data, "a key is too long", error);
        memcpy(cursor->joined + start, (const char *)cursor->found.data + prefix, size);
        cursor->key = (struct rkv_bytes){cursor->joined, start + size};
        if (!links)
            return RKV_OK;
        cursor->key.size = ++cursor->part * RKV_KEY_PART_BYTES;
        rkv_name_part(cursor->key, cursor->part, &cursor->name);
        status = rkv_stored_seek_name(txn, cursor, error);
    }
    return status;
}

enum rkv_status rkv_stored_seek(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                struct rkv_bytes key, struct rkv_error *error)
{
    /* At its last part. If nothing lies there from the key on, settling climbs back. */
    rkv_copy(cursor->joined, key);
    cursor->part = rkv_last_part(key);
    rkv_name_part(key, cursor->part, &cursor->name);
    return settle(txn, cursor, rkv_stored_seek_name(txn, cursor, error), error);
}

enum rkv_status rkv_stored_next(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                struct rkv_error *error)
{
    return settle(txn, cursor, step(txn, cursor, error), error);
}
