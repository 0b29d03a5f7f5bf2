/* Reads a directory of format 1, as 0.1.0 wrote it: one LMDB file with every short value, a file
 * for each long one, and a log whose groups are as today's, but may end within a record. */
#include <endian.h>
#include <errno.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/storage/offline/formats.h"
#include "server/storage/replay.h"

#define LOG_FILES 64
#define KEY_BYTES_MAX 500
#define PIECE_BYTES 4080
#define BLOB_BLOCK_BYTES (256 * RKV_KIB)
#define BLOB_PAYLOAD_BYTES (BLOB_BLOCK_BYTES - sizeof(uint64_t)) /* its checksum follows */
#define STORED_ELSEWHERE ((uint64_t)1 << 63)                     /* in the version */

struct old_state {
    uint64_t sum, boot, salt, checkpointed, version, keys, digest, blob_bytes, clean;
};
_Static_assert(sizeof(struct old_state) == RKV_STATE_BYTES, "disk format");

/* Of a short value's pieces, or of a long one's file. */
struct old_reference {
    uint64_t id, bytes;
};

/* Followed by the key, the value or a reference, and zeros up to a multiple of 8. */
struct old_record {
    uint64_t version, expiry_ms;
    uint32_t value_bytes;
    uint16_t key_bytes;
    uint8_t kind, flags;
};

/* Followed by the value or a reference. */
struct old_entry {
    uint64_t version, expiry_ms;
    uint32_t value_sum, head_sum;
};

struct old_directory {
    struct rkv_folder log, blobs;
    char buffer[BLOB_BLOCK_BYTES];
};

static struct rkv_reference reference_of(const void *old)
{
    struct old_reference reference;
    memcpy(&reference, old, sizeof reference);
    return (struct rkv_reference){.id = reference.id, .bytes = reference.bytes};
}

/* ---- The log */

static bool makes_sense(const struct old_record *record)
{
    bool refers = record->flags & RKV_LOGGED_ELSEWHERE;
    return record->kind >= RKV_CHANGE_PUT && record->kind <= RKV_CHANGE_MARK &&
           record->flags <= (RKV_LOGGED_ELSEWHERE | RKV_LOGGED_CONTINUED) &&
           record->key_bytes <= KEY_BYTES_MAX &&
           (record->key_bytes != 0) == rkv_change_has_key(record->kind) &&
           (refers ? record->kind == RKV_CHANGE_PUT &&
                         record->value_bytes == sizeof(struct old_reference)
                   : record->value_bytes <= RKV_INLINE_BYTES_MAX);
}

/* Rewrites the records in today's form. Returns whether they all make sense. */
static bool convert_records(struct rkv_source *source, struct rkv_bytes old)
{
    struct old_record record;
    for (uint64_t at = 0, out = 0; at + sizeof record <= old.size;) {
        memcpy(&record, (const char *)old.data + at, sizeof record);
        if (!makes_sense(&record))
            return false;
        struct rkv_bytes key = {(const char *)old.data + at + sizeof record, record.key_bytes};
        struct rkv_bytes value = {(const char *)key.data + key.size, record.value_bytes};
        at += rkv_round_up(sizeof record + key.size + value.size, 8);
        if (at > old.size)
            break;
        struct rkv_reference reference;
        if (record.flags & RKV_LOGGED_ELSEWHERE) {
            reference = reference_of(value.data);
            value = (struct rkv_bytes){&reference, sizeof reference};
        }
        struct rkv_logged head = {.version = record.version,
                                  .expiry_ms = record.expiry_ms,
                                  .kind = record.kind & 15U,
                                  .flags = record.flags & 15U};
        out = rkv_source_log(source, out, head, key, value);
    }
    return true;
}

/* Records have no checksums of their own, so nothing is taken from past the first damage. */
static enum rkv_status read_log(struct rkv_source *source, const struct old_state *state,
                                struct rkv_error *error)
{
    const struct rkv_folder *folder = &((struct old_directory *)source->own)->log;
    struct rkv_sync_marker marker = rkv_read_marker(folder, "synced");
    struct rkv_log_file files[LOG_FILES];
    for (unsigned i = 0; i < LOG_FILES; i++) {
        files[i] = (struct rkv_log_file){.folder = folder, .id = i, .seed = state->salt};
        rkv_format(files[i].name.text, sizeof files[i].name.text, "%02u.log", i);
    }
    struct rkv_log_search search = {
        .files = files,
        .file_count = state->clean || folder->fd < 0 ? 0 : LOG_FILES,
        .from = state->checkpointed,
        .marker = marker.boot == state->boot ? marker : (struct rkv_sync_marker){0},
        .salvages = true};
    enum rkv_status status = rkv_log_search(&search, error);
    if (status == RKV_OK)
        status = rkv_memtable_create(2 * search.bytes, &source->log, error);
    if (status == RKV_OK) {
        struct rkv_bytes records = {search.found->bytes,
                                    search.damaged ? search.sound_bytes : search.bytes};
        bool sensible = convert_records(source, records);
        if (!sensible || marker.boot > state->boot)
            rkv_fail(error, RKV_CORRUPT, "%s is damaged: %s", folder->path,
                     sensible ? "it is newer than data.mdb" : "a record makes no sense");
        if (!sensible || marker.boot > state->boot || search.damaged) {
            source->sure_from = UINT64_MAX;
            rkv_source_note(source, error);
        }
    }
    rkv_memtable_release(search.found);
    return status;
}

/* Some copying tools drop empty folders. */
static enum rkv_status enter(struct rkv_folder *folder, const struct rkv_folder *root,
                             const char *name, struct rkv_error *error)
{
    enum rkv_status status = rkv_folder_open_within(folder, root, name, false, error);
    return rkv_file_is_gone(root, name, NULL) ? RKV_OK : status;
}

static enum rkv_status open_old(struct rkv_source *source, struct rkv_error *error)
{
    const struct rkv_folder *root = rkv_directory_root(source->directory);
    struct old_directory *old = source->own = malloc(sizeof *old);
    if (!old)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to read %s", root->path);
    old->log.fd = old->blobs.fd = -1;
    struct rkv_source_tree *tree = source->trees;
    enum rkv_status status = enter(&old->log, root, "log", error);
    if (status == RKV_OK)
        status = enter(&old->blobs, root, "blobs", error);
    if (status == RKV_OK)
        status = rkv_source_open_tree(source, tree, root, "data.mdb", error);
    if (status != RKV_OK)
        return status;
    struct old_state state = {.clean = 1};
    if (tree->usable)
        memcpy(&state, tree->file.versions[tree->file.chosen].state, sizeof state);
    tree->entries = state.keys;
    tree->digest = state.digest;
    tree->outdated = source->faults;
    source->manifest = (struct rkv_manifest){
        .salt = state.salt, .boot = state.boot, .version = state.version, .trees = 1};
    return read_log(source, &state, error);
}

static void close_old(struct rkv_source *source)
{
    struct old_directory *old = source->own;
    if (old) {
        rkv_folder_close(&old->log);
        rkv_folder_close(&old->blobs);
    }
    free(old);
}

/* ---- Keys and values */

static bool decode(struct rkv_bytes key, struct rkv_bytes data, struct rkv_stored *stored,
                   uint64_t *digest)
{
    struct old_entry head;
    if (data.size < sizeof head)
        return false;
    memcpy(&head, data.data, sizeof head);
    struct rkv_bytes body = {(const char *)data.data + sizeof head, data.size - sizeof head};
    *stored = (struct rkv_stored){.form = RKV_FORM_INLINE,
                                  .version = head.version & ~STORED_ELSEWHERE,
                                  .expiry_ms = head.expiry_ms,
                                  .value_sum = head.value_sum,
                                  .reference.bytes = body.size};
    uint64_t fields[6] = {stored->version, head.expiry_ms, head.value_sum, body.size};
    if (!(head.version & STORED_ELSEWHERE)) {
        stored->value = body;
    } else if (body.size == sizeof(struct old_reference)) {
        memcpy(&fields[4], body.data, body.size);
        stored->reference = reference_of(body.data);
        stored->form =
            stored->reference.bytes > RKV_INLINE_BYTES_MAX ? RKV_FORM_LONG : RKV_FORM_EXTENT;
    } else {
        return false;
    }
    if (head.head_sum !=
        (uint32_t)rkv_checksum(key.data, key.size, rkv_checksum(fields, sizeof fields, 0)))
        return false;
    *digest += rkv_checksum(key.data, key.size, 0);
    return true;
}

/* A piece is named by its value's id and its number. */
static enum rkv_status join_pieces(struct rkv_source *source, const struct rkv_resolved *resolved,
                                   bool doubtful, struct rkv_error *error)
{
    const struct rkv_mapped_file *file = &source->trees->file;
    struct rkv_resolved whole = *resolved;
    char *buffer = ((struct old_directory *)source->own)->buffer;
    uint64_t id = htobe64(whole.stored.reference.id);
    uint8_t name[sizeof id + 1] = {0};
    memcpy(name, &id, sizeof id);
    bool sound = true;
    for (uint64_t at = 0; sound && at < whole.value_bytes; at += PIECE_BYTES, name[sizeof id]++)
        sound = rkv_mapped_get(file, "pieces", (struct rkv_bytes){name, sizeof name},
                               &(struct rkv_buffer){buffer + at, PIECE_BYTES});
    whole.stored.value = (struct rkv_bytes){buffer, whole.value_bytes};
    sound = sound && rkv_value_sum(whole.stored.value) == whole.stored.value_sum;
    struct rkv_error why;
    if (!sound)
        rkv_fail(&why, RKV_CORRUPT, "%s/%s is damaged: the value fails its checksum",
                 file->folder->path, file->name);
    return rkv_source_deliver(source, &whole, doubtful, sound ? NULL : &why, error);
}

static enum rkv_status drain_nothing(struct rkv_source *source, struct rkv_error *error)
{
    (void)source, (void)error;
    return RKV_OK;
}

static enum rkv_status read_blob(void *context, const struct rkv_disk_item *item, uint64_t offset,
                                 struct rkv_buffer into, struct rkv_error *error)
{
    struct old_directory *old = ((struct rkv_source *)context)->own;
    char name[24];
    rkv_format(name, sizeof name, "%016lx", item->reference.id);
    int fd = -1;
    int code = old->blobs.fd < 0 ? ENOENT : rkv_file_open(&old->blobs, name, O_RDONLY, &fd);
    uint64_t done = 0, number = offset / BLOB_PAYLOAD_BYTES;
    for (; !code && done < into.size; number++) {
        uint64_t start = number * BLOB_PAYLOAD_BYTES, sum;
        uint64_t bytes = rkv_min(BLOB_PAYLOAD_BYTES, item->value_bytes - start);
        uint64_t place[] = {item->reference.id, item->value_bytes, number};
        if ((code = rkv_file_read(fd, old->buffer, bytes + sizeof sum, number * BLOB_BLOCK_BYTES)))
            break;
        memcpy(&sum, old->buffer + bytes, sizeof sum);
        if (sum != rkv_checksum(old->buffer, bytes, rkv_checksum(place, sizeof place, 0)))
            break;
        uint64_t skipped = offset + done - start, step = rkv_min(bytes - skipped, into.size - done);
        memcpy((char *)into.data + done, old->buffer + skipped, step);
        done += step;
    }
    rkv_file_close(&fd);
    if (code && code != ENOENT && code != ENODATA && code != EIO)
        return rkv_file_fail(error, code, "read", &old->blobs, name);
    return done == into.size ? RKV_OK
                             : rkv_file_damaged(error, &old->blobs, name, number * BLOB_BLOCK_BYTES,
                                                code ? "it is missing, cut short or unreadable"
                                                     : "a block fails its checksum");
}

const struct rkv_source_format rkv_format_1 = {
    .open = open_old,
    .close = close_old,
    .decode = decode,
    .fetch = join_pieces,
    .drain = drain_nothing,
    .read_long = read_blob,
};
