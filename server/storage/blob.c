#include "server/storage/blob.h"

#include <errno.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/storage/stored.h"

#define NAME_LENGTH 16

struct name {
    char text[NAME_LENGTH + 1];
};

static struct name name_of(uint64_t id)
{
    struct name name;
    rkv_format(name.text, sizeof name.text, "%016lx", id);
    return name;
}

/* A place in the caller's pieces. */
struct scatter {
    const struct iovec *piece;
    size_t offset;
};

static void transfer(struct scatter *at, char *block, size_t bytes, bool to_pieces)
{
    while (bytes) {
        size_t step = rkv_min(bytes, at->piece->iov_len - at->offset);
        if (step == 0) {
            *at = (struct scatter){at->piece + 1, 0};
            continue;
        }
        char *theirs = (char *)at->piece->iov_base + at->offset;
        memcpy(to_pieces ? theirs : block, to_pieces ? block : theirs, step);
        at->offset += step;
        block += step;
        bytes -= step;
    }
}

static uint64_t total_bytes(const struct iovec *pieces, size_t count)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += pieces[i].iov_len;
    return bytes;
}

/* The length of the value's part of a block; 0 past the last block. */
static size_t payload_bytes(struct rkv_reference reference, uint64_t index)
{
    uint64_t before = rkv_min(index * RKV_BLOB_PAYLOAD_BYTES, reference.bytes);
    return rkv_min(RKV_BLOB_PAYLOAD_BYTES, reference.bytes - before);
}

static uint64_t block_sum(struct rkv_reference reference, uint64_t index, const char *block)
{
    uint64_t place[] = {reference.id, reference.bytes, index};
    return rkv_checksum(block, payload_bytes(reference, index),
                        rkv_checksum(place, sizeof place, 0));
}

static int write_blocks(int fd, struct rkv_reference reference, const struct iovec *pieces)
{
    char *block = malloc(RKV_BLOB_BLOCK_BYTES);
    struct scatter at = {pieces, 0};
    int code = block ? 0 : ENOMEM;
    size_t bytes;
    for (uint64_t index = 0; !code && (bytes = payload_bytes(reference, index)); index++) {
        transfer(&at, block, bytes, false);
        uint64_t sum = block_sum(reference, index, block);
        memcpy(block + bytes, &sum, sizeof sum);
        code = rkv_file_write(fd, block, bytes + sizeof sum, index * RKV_BLOB_BLOCK_BYTES);
    }
    free(block);
    return code;
}

enum rkv_status rkv_blob_write(const struct rkv_folder *folder, uint64_t id,
                               const struct iovec *pieces, size_t count, struct rkv_blob **blob,
                               struct rkv_error *error)
{
    uint64_t bytes = total_bytes(pieces, count);
    if (bytes <= RKV_INLINE_BYTES_MAX || bytes > RKV_VALUE_BYTES_MAX)
        return rkv_fail(error, bytes > RKV_VALUE_BYTES_MAX ? RKV_TOO_LARGE : RKV_INVALID,
                        "a long value has %d to %zu bytes, not %lu", RKV_INLINE_BYTES_MAX + 1,
                        RKV_VALUE_BYTES_MAX, bytes);
    struct name name = name_of(id);
    struct rkv_blob *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_file_fail(error, ENOMEM, "write", folder, name.text);
    made->reference = (struct rkv_reference){id, bytes};
    int fd;
    int code = rkv_file_open(folder, name.text, O_WRONLY | O_CREAT | O_EXCL, &fd);
    made->unclaimed = code == 0;
    if (!code)
        code = write_blocks(fd, made->reference, pieces);
    bool written = code == 0;
    if (!code)
        code = rkv_file_sync(fd);
    rkv_file_close(&fd);
    if (!code)
        code = rkv_folder_sync(folder);
    if (!code) {
        *blob = made;
        return RKV_OK;
    }
    rkv_blob_free(folder, made);
    enum rkv_status status =
        rkv_file_fail(error, code, written ? "sync" : "write", folder, name.text);
    return written && status != RKV_FULL ? RKV_OUTCOME_UNKNOWN : status;
}

/* Reads and verifies each block, and hands it to `pieces` if not NULL, and `copy` if not -1. */
static enum rkv_status read_blocks(const struct rkv_folder *folder, struct rkv_reference reference,
                                   const struct iovec *pieces, const struct rkv_folder *copy_folder,
                                   int copy, struct rkv_error *error)
{
    struct name name = name_of(reference.id);
    int fd;
    int code = rkv_file_open(folder, name.text, O_RDONLY, &fd);
    if (code == ENOENT)
        return rkv_fail(error, RKV_NOT_FOUND, "%s/%s is missing, and with it a long value",
                        folder->path, name.text);
    if (code)
        return rkv_file_fail(error, code, "open", folder, name.text);
    char *block = malloc(RKV_BLOB_BLOCK_BYTES);
    struct scatter at = {pieces, 0};
    enum rkv_status status =
        block ? RKV_OK : rkv_file_fail(error, ENOMEM, "read", folder, name.text);
    size_t bytes;
    for (uint64_t index = 0; block && status == RKV_OK && (bytes = payload_bytes(reference, index));
         index++) {
        uint64_t offset = index * RKV_BLOB_BLOCK_BYTES;
        uint64_t sum = 0;
        code = rkv_file_read(fd, block, bytes + sizeof sum, offset);
        if (!code)
            memcpy(&sum, block + bytes, sizeof sum);
        if (code && code != ENODATA)
            status = rkv_fail_errno(error, RKV_IO, code, "read %s/%s at offset %lu", folder->path,
                                    name.text, offset);
        else if (code || sum != block_sum(reference, index, block))
            status = rkv_fail(error, RKV_CORRUPT, "%s/%s is damaged at offset %lu: a block %s",
                              folder->path, name.text, offset,
                              code ? "is cut short" : "fails its checksum");
        else if (pieces)
            transfer(&at, block, bytes, true);
        else if (copy >= 0 && (code = rkv_file_write(copy, block, bytes + sizeof sum, offset)))
            status = rkv_file_fail(error, code, "write", copy_folder, name.text);
    }
    free(block);
    rkv_file_close(&fd);
    return status;
}

enum rkv_status rkv_blob_read(const struct rkv_folder *folder, uint64_t id,
                              const struct iovec *pieces, size_t count, struct rkv_error *error)
{
    struct rkv_reference reference = {id, total_bytes(pieces, count)};
    return read_blocks(folder, reference, pieces, NULL, -1, error);
}

enum rkv_status rkv_blob_verify(const struct rkv_folder *folder, struct rkv_reference reference,
                                const struct rkv_folder *copy_to, struct rkv_error *error)
{
    struct name name = name_of(reference.id);
    enum rkv_status status = RKV_OK;
    int copy = -1;
    int code = copy_to ? rkv_file_open(copy_to, name.text, O_WRONLY | O_CREAT, &copy) : 0;
    if (!code)
        status = read_blocks(folder, reference, NULL, copy_to, copy, error);
    if (copy >= 0 && status == RKV_OK)
        code = rkv_file_sync(copy);
    rkv_file_close(&copy);
    if (code)
        return rkv_file_fail(error, code, "write", copy_to, name.text);
    return status == RKV_NOT_FOUND ? RKV_CORRUPT : status;
}

enum rkv_status rkv_blob_remove(const struct rkv_folder *folder, uint64_t id,
                                struct rkv_error *error)
{
    struct name name = name_of(id);
    int code = rkv_file_remove(folder, name.text);
    return code ? rkv_file_fail(error, code, "remove", folder, name.text) : RKV_OK;
}

void rkv_blob_free(const struct rkv_folder *folder, struct rkv_blob *blob)
{
    if (!blob)
        return;
    /* If this fails, the file costs only space, until the next recovery sweeps it. */
    if (blob->unclaimed)
        (void)rkv_blob_remove(folder, blob->reference.id, NULL);
    free(blob);
}

enum rkv_status rkv_blob_is_kept(struct rkv_txn *txn, uint64_t id, struct rkv_error *error)
{
    struct rkv_id_key name = rkv_id_key(id, 0);
    MDB_val key = {sizeof id, name.bytes};
    return rkv_txn_move(txn, RKV_DB_BLOBS, MDB_SET, &key, NULL, error);
}

struct sweep {
    const struct rkv_folder *folder;
    struct rkv_txn txn;
    uint64_t id;
    enum rkv_status status;
    struct rkv_error *error;
};

/* The list has no checksums, and a mistake in it would cost a value. So it is trusted only if it
 * adds up, and each id in it has a file. */
static enum rkv_status audit_list(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    const struct sweep *sweep = context;
    uint64_t listed_bytes = 0;
    MDB_val key;
    MDB_val value;
    enum rkv_status status = rkv_txn_move(txn, RKV_DB_BLOBS, MDB_FIRST, &key, &value, error);
    while (status == RKV_OK) {
        uint64_t bytes = 0;
        int fd;
        memcpy(&bytes, value.mv_data, rkv_min(value.mv_size, sizeof bytes));
        if (rkv_file_open(sweep->folder, name_of(rkv_leading_number(key)).text, O_PATH, &fd) == 0)
            listed_bytes += bytes;
        rkv_file_close(&fd);
        status = rkv_txn_move(txn, RKV_DB_BLOBS, MDB_NEXT, &key, &value, error);
    }
    if (status != RKV_NOT_FOUND)
        return status;
    if (listed_bytes != txn->tree->state.blob_bytes)
        return rkv_fail(error, RKV_CORRUPT,
                        "%s does not hold the long values that are listed; run kvserver --check",
                        sweep->folder->path);
    return RKV_OK;
}

static enum rkv_status sweep_one(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    const struct sweep *sweep = context;
    enum rkv_status status = rkv_blob_is_kept(txn, sweep->id, error);
    return status == RKV_NOT_FOUND ? rkv_blob_remove(sweep->folder, sweep->id, error) : status;
}

static bool sweep_entry(void *context, const char *name)
{
    struct sweep *sweep = context;
    if (strlen(name) != NAME_LENGTH || strspn(name, "0123456789abcdef") != NAME_LENGTH)
        return true;
    sweep->id = strtoull(name, NULL, 16);
    sweep->status = rkv_txn_run(&sweep->txn, sweep_one, sweep, sweep->error);
    return sweep->status == RKV_OK;
}

enum rkv_status rkv_blob_sweep(const struct rkv_folder *folder, struct rkv_tree *tree,
                               struct rkv_error *error)
{
    struct sweep sweep = {.folder = folder, .error = error};
    int code = 0;
    sweep.status = rkv_txn_begin(tree, &sweep.txn, error);
    if (sweep.status == RKV_OK)
        sweep.status = rkv_txn_run(&sweep.txn, audit_list, &sweep, error);
    if (sweep.status == RKV_OK)
        code = rkv_folder_each(folder, sweep_entry, &sweep);
    rkv_txn_end(&sweep.txn);
    return code ? rkv_file_fail(error, code, "list", folder, "") : sweep.status;
}
