#include "server/engine/hash.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/engine/edit.h"

/* An indexed hash is packed anew when its garbage outweighs the rest and is over this. Each such
 * packing is paid for by as many bytes of writes. */
#define GARBAGE_BYTES_MIN (256 * RKV_KIB)
#define INDEX_BYTES_PER_FIELD 8

#define PATH_BYTES_MAX (RKV_HASH_DEPTH_MAX * RKV_HASH_NODE_BYTES_MAX)

static struct rkv_bytes run_of_pin(void *pin, uint64_t offset)
{
    return rkv_pin_bytes_at(pin, offset);
}

struct rkv_hash_source rkv_value_source(const struct rkv_value *value)
{
    return (struct rkv_hash_source){.size = value->size,
                                    .start = rkv_value_pinned_bytes(value),
                                    .rest = value->bytes,
                                    .run = run_of_pin,
                                    .context = value->pin};
}

/* Whether a search for its name finds it. That also rules out a second of that name. */
static enum rkv_status check_place(void *hash, const struct rkv_hash_entry *entry,
                                   uint64_t position)
{
    uint8_t spare[RKV_FIELD_NAME_BYTES_MAX];
    struct rkv_bytes name;
    struct rkv_hash_entry found;
    (void)position;
    return rkv_hash_gather(hash, entry->name, entry->value, spare, &name) == RKV_OK &&
                   rkv_hash_find(hash, name, &found) == RKV_OK && found.start == entry->start
               ? RKV_OK
               : RKV_CORRUPT;
}

static enum rkv_status check_fields(struct rkv_hash *hash)
{
    if (hash->indexed)
        return rkv_hash_walk(hash, 0, check_place, hash);
    struct rkv_buffer trial = {0};
    enum rkv_status status = rkv_hash_repack(hash, false, &trial, NULL);
    free(trial.data);
    return status;
}

enum rkv_status rkv_request_check_hash(struct rkv_request *request)
{
    struct rkv_pin *pin = request->pin;
    struct rkv_value value = {.size = pin ? pin->value_bytes : request->value.size,
                              .bytes = request->value.data,
                              .pin = pin};
    struct rkv_hash hash;
    enum rkv_status status = rkv_hash_open(&hash, rkv_value_source(&value));
    if (status == RKV_OK)
        status = hash.indexed != rkv_hash_fits_flat(hash.top.entry_bytes) ? check_fields(&hash)
                                                                          : RKV_INVALID;
    if (status == RKV_OK || status == RKV_NO_RESOURCES)
        return status == RKV_OK ? RKV_OK : rkv_fail_no_memory(&request->error);
    return rkv_fail(&request->error, RKV_INVALID,
                    "the value of a put with RKV_HASH is no packed hash; make it with "
                    "rkv_pack_hash()");
}

static struct rkv_error *error_of(const struct rkv_hash_editor *editor)
{
    return &editor->transaction->request.error;
}

static enum rkv_status fail_malformed(const struct rkv_hash_editor *editor)
{
    return rkv_fail(error_of(editor), RKV_CORRUPT, RKV_HASH_MALFORMED);
}

enum rkv_status rkv_hash_edit_begin(struct rkv_hash_editor *editor,
                                    struct rkv_transaction *transaction,
                                    struct rkv_transaction_key *key, size_t edits)
{
    *editor = (struct rkv_hash_editor){.transaction = transaction, .key = key, .edits_left = edits};
    if (!key->exists)
        return RKV_OK;
    return rkv_hash_open(&editor->hash, rkv_value_source(&key->value)) == RKV_OK
               ? RKV_OK
               : fail_malformed(editor);
}

static uint64_t live_bytes(const struct rkv_hash *hash)
{
    return hash->top.entry_bytes + (uint64_t)hash->top.count * INDEX_BYTES_PER_FIELD;
}

/* The heap for packing it anew, and for the result. */
static uint64_t repacking_bytes(const struct rkv_hash *hash)
{
    return rkv_hash_repacking_bytes(hash) + live_bytes(hash);
}

static bool can_repack(const struct rkv_hash_editor *editor)
{
    const struct rkv_transaction *transaction = editor->transaction;
    return transaction->bytes + repacking_bytes(&editor->hash) <= transaction->bytes_max;
}

/* Leaves out the garbage. Unless `indexed`, it is flat if it can be. */
static enum rkv_status repack(struct rkv_hash_editor *editor, bool indexed)
{
    struct rkv_transaction_key *key = editor->key;
    struct rkv_hash *hash = &editor->hash;
    if (!can_repack(editor))
        return rkv_fail(error_of(editor), RKV_TOO_LARGE,
                        "a hash of %u fields needs %s to be packed, and a request may take %s; "
                        "delete fields, or raise --memory and --resp-memory",
                        hash->top.count, rkv_size_text(repacking_bytes(hash)).text,
                        rkv_size_text(editor->transaction->bytes_max).text);
    struct rkv_buffer packed = {0};
    enum rkv_status status = rkv_hash_repack(hash, indexed, &packed, error_of(editor));
    if (status == RKV_OK) {
        key->value = (struct rkv_value){.type = RKV_TYPE_HASH};
        status =
            rkv_key_replace(editor->transaction, key, (struct rkv_bytes){packed.data, packed.size});
    }
    free(packed.data);
    if (status != RKV_OK)
        return status;
    editor->changed = true;
    return rkv_hash_open(hash, rkv_value_source(&key->value));
}

/* ---- The flat form */

/* Makes `bytes` of room in the place of those from `start` to `end`, and returns it; or NULL. */
static uint8_t *splice(struct rkv_hash_editor *editor, uint32_t start, uint32_t end, size_t bytes)
{
    struct rkv_transaction_key *key = editor->key;
    struct rkv_hash *hash = &editor->hash;
    uint64_t before = RKV_HASH_FLAT_HEAD_BYTES + hash->top.entry_bytes;
    uint64_t after = before - (end - start) + bytes;
    /* After one change, the key's value is its own. */
    uint8_t *packed = editor->changed && after <= before
                          ? (uint8_t *)key->value.bytes
                          : rkv_transaction_edit(editor->transaction, key, rkv_max(before, after));
    if (!packed)
        return NULL;
    if (after != before && end < before)
        memmove(packed + start + bytes, packed + end, before - end);
    packed[0] = RKV_HASH_FLAT;
    packed[1] = (uint8_t)hash->top.count;
    packed[2] = (uint8_t)(hash->top.count >> 8);
    rkv_key_set(key, (struct rkv_value){after, packed, .type = RKV_TYPE_HASH}, key->expiry_ms);
    hash->source = rkv_hash_source_of((struct rkv_bytes){packed, after});
    hash->top.entry_bytes = (uint32_t)(after - RKV_HASH_FLAT_HEAD_BYTES);
    hash->next = (uint32_t)(start + bytes);
    editor->changed = true;
    return packed + start;
}

/* ---- The indexed form */

static enum rkv_status append(struct rkv_hash_editor *editor, const void *data, size_t size)
{
    struct rkv_transaction_key *key = editor->key;
    enum rkv_status status =
        rkv_key_write(editor->transaction, key, key->value.size, (struct rkv_bytes){data, size});
    if (status == RKV_INVALID)
        return rkv_fail(error_of(editor), RKV_TOO_LARGE, "the hash would take over 512 MiB");
    key->value.type = RKV_TYPE_HASH;
    editor->hash.source = rkv_value_source(&key->value);
    editor->changed = true;
    return status;
}

/* The nodes from the root down to where a name belongs. */
struct trie_path {
    unsigned depth;
    struct rkv_hash_node nodes[RKV_HASH_DEPTH_MAX];
    unsigned turns[RKV_HASH_DEPTH_MAX]; /* the child that it takes at each */
    uint32_t leaf;                      /* the link that it ends at, or 0 */
};

static enum rkv_status descend(const struct rkv_hash_editor *editor, struct rkv_bytes name,
                               struct trie_path *path)
{
    uint64_t sum = 0;
    path->leaf = editor->hash.top.root;
    for (path->depth = 0; path->leaf && !(path->leaf & RKV_HASH_LEAF); path->depth++) {
        unsigned depth = path->depth;
        if (depth == RKV_HASH_DEPTH_MAX ||
            rkv_hash_read_node(&editor->hash, path->leaf, &path->nodes[depth]) != RKV_OK)
            return fail_malformed(editor);
        sum = depth % 16 ? sum : rkv_hash_sum(name, depth);
        path->turns[depth] = rkv_hash_child(sum, depth);
        path->leaf = path->nodes[depth].children[path->turns[depth]];
    }
    return RKV_OK;
}

/* The path ends at another field. Lengthens it by new nodes, until the two names part. */
static enum rkv_status make_way(const struct rkv_hash_editor *editor, struct rkv_bytes name,
                                struct trie_path *path)
{
    uint8_t spare[RKV_FIELD_NAME_BYTES_MAX];
    struct rkv_hash_entry entry;
    struct rkv_bytes other;
    if (rkv_hash_read_entry(&editor->hash, path->leaf & ~RKV_HASH_LEAF, &entry) != RKV_OK ||
        rkv_hash_gather(&editor->hash, entry.name, entry.value, spare, &other) != RKV_OK)
        return fail_malformed(editor);
    while (path->depth < RKV_HASH_DEPTH_MAX) {
        unsigned depth = path->depth++, turn = rkv_hash_child(rkv_hash_sum(other, depth), depth);
        path->nodes[depth] = (struct rkv_hash_node){0};
        path->nodes[depth].children[turn] = path->leaf;
        path->turns[depth] = rkv_hash_child(rkv_hash_sum(name, depth), depth);
        if (path->turns[depth] != turn)
            return RKV_OK;
    }
    return rkv_fail(error_of(editor), RKV_INVALID,
                    "two names of the hash have the same 128-bit checksum");
}

/* Adds copies of the path's nodes, in which it ends at `link`. A node with no child is left out. */
static enum rkv_status rewrite(struct rkv_hash_editor *editor, struct trie_path *path,
                               uint32_t link)
{
    uint8_t nodes[PATH_BYTES_MAX];
    size_t bytes = 0;
    for (unsigned depth = path->depth; depth--;) {
        path->nodes[depth].children[path->turns[depth]] = link;
        size_t node_bytes = rkv_hash_write_node(nodes + bytes, &path->nodes[depth]);
        link = node_bytes > sizeof(uint16_t) ? (uint32_t)(editor->key->value.size + bytes) : 0;
        bytes += link ? node_bytes : 0;
    }
    editor->hash.top.root = link;
    return append(editor, nodes, bytes);
}

static bool has_much_garbage(const struct rkv_hash *hash, uint64_t coming_bytes)
{
    uint64_t live = live_bytes(hash), size = hash->source.size;
    return hash->indexed && size > live &&
           (size - live > rkv_max(live, GARBAGE_BYTES_MIN) ||
            (size + coming_bytes + 2 * PATH_BYTES_MAX > RKV_VALUE_BYTES_MAX &&
             size - live > live / 16));
}

/* Gives a hash with no field the indexed form. */
static enum rkv_status start_trie(struct rkv_hash_editor *editor)
{
    static const uint8_t form = RKV_HASH_INDEXED;
    editor->hash = (struct rkv_hash){.indexed = true};
    enum rkv_status status =
        rkv_key_replace(editor->transaction, editor->key, (struct rkv_bytes){&form, sizeof form});
    editor->hash.source = rkv_value_source(&editor->key->value);
    return status;
}

static enum rkv_status index_hash(struct rkv_hash_editor *editor)
{
    return editor->hash.top.count ? repack(editor, true) : start_trie(editor);
}

/* ---- Either */

/* Brings the hash into the form that suits the next edit, and finds the field. An absent one has an
 * `entry` of no bytes, at the end of a flat hash. */
static enum rkv_status seek(struct rkv_hash_editor *editor, struct rkv_field field, bool removes,
                            struct rkv_hash_entry *entry)
{
    struct rkv_hash *hash = &editor->hash;
    /* One that has outgrown the heap for packing can still be made smaller. */
    bool packs = rkv_hash_wants_index(hash, editor->edits_left) ||
                 (has_much_garbage(hash, field.name.size + field.value.size) &&
                  (!removes || can_repack(editor)));
    editor->edits_left -= editor->edits_left > 0;
    enum rkv_status status = packs ? index_hash(editor) : RKV_OK;
    if (status != RKV_OK)
        return status;
    status = rkv_hash_find(hash, field.name, entry);
    if (status == RKV_NOT_FOUND)
        entry->start = entry->end = RKV_HASH_FLAT_HEAD_BYTES + hash->top.entry_bytes;
    return status == RKV_CORRUPT ? fail_malformed(editor) : RKV_OK;
}

static enum rkv_status set_indexed(struct rkv_hash_editor *editor, struct rkv_field field,
                                   struct rkv_bytes lengths, bool is_new)
{
    struct trie_path path;
    uint32_t link = (uint32_t)editor->key->value.size | RKV_HASH_LEAF;
    enum rkv_status status = descend(editor, field.name, &path);
    if (status == RKV_OK && is_new && path.leaf)
        status = make_way(editor, field.name, &path);
    const struct rkv_bytes parts[] = {lengths, field.name, field.value};
    for (size_t i = 0; status == RKV_OK && i < RKV_COUNT(parts); i++)
        status = append(editor, parts[i].data, parts[i].size);
    return status == RKV_OK ? rewrite(editor, &path, link) : status;
}

enum rkv_status rkv_hash_set(struct rkv_hash_editor *editor, struct rkv_field field, int64_t *added)
{
    struct rkv_hash_trailer *top = &editor->hash.top;
    struct rkv_hash_entry old;
    enum rkv_status status = seek(editor, field, false, &old);
    if (status != RKV_OK)
        return status;
    uint8_t head[RKV_HASH_LENGTHS_BYTES_MAX];
    struct rkv_bytes lengths = {head, rkv_hash_write_lengths(head, field)};
    uint64_t bytes = lengths.size + field.name.size + field.value.size;
    uint64_t entry_bytes = top->entry_bytes - (old.end - old.start) + bytes;
    bool is_new = old.start == old.end;
    *added += is_new;
    if (!editor->hash.indexed && rkv_hash_fits_flat(entry_bytes)) {
        top->count += is_new;
        uint8_t *room = splice(editor, old.start, old.end, bytes);
        if (!room)
            return RKV_TOO_LARGE;
        rkv_copy(room, lengths);
        rkv_copy(room + lengths.size, field.name);
        rkv_copy(room + lengths.size + field.name.size, field.value);
        return RKV_OK;
    }
    if (!editor->hash.indexed)
        status = index_hash(editor);
    if (status == RKV_OK)
        status = set_indexed(editor, field, lengths, is_new);
    top->count += is_new;
    top->entry_bytes = (uint32_t)entry_bytes;
    return status;
}

enum rkv_status rkv_hash_remove(struct rkv_hash_editor *editor, struct rkv_bytes name,
                                int64_t *removed)
{
    struct rkv_hash_trailer *top = &editor->hash.top;
    struct rkv_hash_entry old;
    enum rkv_status status = seek(editor, (struct rkv_field){.name = name}, true, &old);
    if (status != RKV_OK || old.start == old.end)
        return status;
    ++*removed;
    top->count--;
    if (!editor->hash.indexed)
        return splice(editor, old.start, old.end, 0) ? RKV_OK : RKV_TOO_LARGE;
    struct trie_path path;
    top->entry_bytes -= old.end - old.start;
    status = descend(editor, name, &path);
    return status == RKV_OK ? rewrite(editor, &path, 0) : status;
}

enum rkv_status rkv_hash_edit_end(struct rkv_hash_editor *editor)
{
    struct rkv_hash *hash = &editor->hash;
    if (!editor->changed)
        return RKV_OK;
    if (!hash->top.count)
        rkv_key_delete(editor->key);
    if (!hash->top.count || !hash->indexed)
        return RKV_OK;
    if (rkv_hash_fits_flat(hash->top.entry_bytes))
        return repack(editor, false);
    struct rkv_hash_trailer top = hash->top;
    return append(editor, &top, sizeof top);
}
