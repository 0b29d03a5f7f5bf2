/* Each tree is walked twice. The first walk finds whether its entries add up to its state, which
 * decides how far the second may trust what it finds. */
#include "server/storage/offline/source.h"

#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/record.h"

#define REPORTED_FAULTS_MAX 100

struct tree_walk {
    struct rkv_source *source;
    unsigned number;
    bool visits; /* the second walk */
    struct rkv_error *error;
    uint64_t entries, digest, faults;
    bool losing; /* since the key `last` */
    size_t last_bytes;
    uint8_t last[RKV_KEY_BYTES_MAX];
    uint8_t key[RKV_KEY_BYTES_MAX + RKV_NAME_BYTES_MAX];
};

/* Through the entries for one part of the keys that start alike. */
struct part_walk {
    struct rkv_mapped_walk items;
    struct tree_walk *tree;
    size_t part;
    bool amid_damage; /* a malformed page has the link, so the loss may go on after these keys */
};

void rkv_source_note(struct rkv_source *source, const struct rkv_error *fault)
{
    if (source->faults == 0)
        source->first_fault = *fault;
    if (source->faults++ < REPORTED_FAULTS_MAX)
        rkv_report(RKV_ERROR, "%s", fault->text);
}

enum rkv_status rkv_source_verdict(const struct rkv_source *source, struct rkv_error *error)
{
    if (!source->faults)
        return RKV_OK;
    return rkv_fail(error, RKV_CORRUPT, "%lu %s: %.400s" RKV_SALVAGE, source->faults,
                    source->faults == 1 ? "fault" : "faults, of which the first",
                    source->first_fault.text);
}

enum rkv_status rkv_source_open_tree(struct rkv_source *source, struct rkv_source_tree *tree,
                                     const struct rkv_folder *folder, const char *name,
                                     struct rkv_error *error)
{
    struct rkv_mapped_file *file = &tree->file;
    enum rkv_status status = rkv_mapped_open(file, folder, name, error);
    tree->usable = status == RKV_OK;
    for (unsigned i = 0; i < 2 && status == RKV_OK; i++)
        if (!rkv_meta_is_lmdbs(&file->versions[i].meta) || (i == file->newest && i != file->chosen))
            status = rkv_mapped_damaged(file, i * file->pages.page_bytes,
                                        "a meta page, or the state record, is malformed", error);
    if (status == RKV_CORRUPT)
        rkv_source_note(source, error);
    return status == RKV_CORRUPT ? RKV_OK : status;
}

uint64_t rkv_source_log(struct rkv_source *source, uint64_t at, struct rkv_logged head,
                        struct rkv_bytes key, struct rkv_bytes value)
{
    struct rkv_memtable *log = source->log;
    at += rkv_logged_write(log->bytes + at, head, key, value, (struct rkv_bytes){0});
    if (head.flags & RKV_LOGGED_CONTINUED)
        return at;
    while (log->tally.bytes < at)
        rkv_tally_record(&log->tally, rkv_memtable_record(log, log->tally.bytes));
    source->manifest.version = head.version;
    return at;
}

/* ---- One key */

enum rkv_status rkv_source_deliver(struct rkv_source *source, const struct rkv_resolved *resolved,
                                   bool doubtful, struct rkv_error *why, struct rkv_error *error)
{
    struct rkv_disk_item item = rkv_resolved_item(resolved);
    if (why)
        rkv_fail_for_key(why, item.key);
    item.damage = why ? why->text : NULL;
    item.value = why ? item.value : resolved->stored.value;
    source->visited = resolved;
    return source->visit(source, &item, doubtful, error);
}

/* `stored` is NULL for a key that only the log has, which is verified already. `value_offset` is
 * where its tree has an inline value. */
static enum rkv_status take_key(struct rkv_source *source, struct rkv_bytes key,
                                const struct rkv_effect *effect, const struct rkv_stored *stored,
                                uint64_t value_offset, bool doubtful, struct rkv_error *error)
{
    struct rkv_resolved resolved;
    if (!rkv_resolve(&source->view, key, effect, stored, &resolved))
        return RKV_OK;
    const char *put = effect ? (const char *)effect->put : NULL;
    doubtful |= (put ? (uint64_t)(put - source->log->bytes) + 1 : 0) < source->sure_from;
    enum rkv_form form = resolved.stored.form;
    if (form == RKV_FORM_EXTENT)
        return source->format->fetch(source, &resolved, doubtful, error);
    struct rkv_error why = {""};
    if (form == RKV_FORM_DAMAGED)
        rkv_fail(&why, RKV_CORRUPT, "it is marked as damaged");
    else if (form == RKV_FORM_INLINE && stored &&
             rkv_value_sum(resolved.stored.value) != resolved.stored.value_sum)
        rkv_mapped_damaged(&source->trees[rkv_tree_of(key, source->manifest.trees)].file,
                           value_offset, "the value there fails its checksum", &why);
    return rkv_source_deliver(source, &resolved, doubtful, *why.text ? &why : NULL, error);
}

/* ---- One tree */

static void note_damage(struct rkv_mapped_walk *items, const char *what)
{
    struct tree_walk *walk = RKV_CONTAINER(items, struct part_walk, items)->tree;
    struct rkv_error fault;
    rkv_mapped_damaged(items->file, items->offset, what, &fault);
    if (!walk->visits)
        rkv_source_note(walk->source, &fault);
    walk->faults++;
    walk->losing = !walk->source->trees[walk->number].whole;
}

static void end_loss(struct tree_walk *walk, struct rkv_bytes before)
{
    if (walk->losing && walk->visits && walk->source->lose)
        walk->source->lose(walk->source, walk->number,
                           (struct rkv_bytes){walk->last, walk->last_bytes}, before);
    walk->losing = false;
    rkv_copy(walk->last, before);
    walk->last_bytes = before.size;
}

static enum rkv_status walk_part(struct tree_walk *walk, size_t part, bool amid_damage);

static enum rkv_status take_entry(struct rkv_mapped_walk *items, struct rkv_bytes name,
                                  struct rkv_bytes data)
{
    const struct part_walk *part = RKV_CONTAINER(items, struct part_walk, items);
    struct tree_walk *walk = part->tree;
    struct rkv_source *source = walk->source;
    const struct rkv_source_tree *tree = &source->trees[walk->number];
    size_t skipped = part->part ? items->prefix.size : source->format->name_prefix_bytes;
    size_t start = part->part * RKV_KEY_PART_BYTES, size = rkv_minus(name.size, skipped);
    struct rkv_bytes key = {walk->key, start + size};
    rkv_copy(walk->key + start, (struct rkv_bytes){(const char *)name.data + skipped, size});
    struct rkv_stored stored;
    bool sound = size && key.size <= RKV_KEY_BYTES_MAX &&
                 source->format->decode(name, data, &stored, &walk->digest);
    walk->entries += sound;
    if (sound && stored.form == RKV_FORM_LINK)
        return walk_part(walk, part->part + 1, part->amid_damage || items->suspect);
    if (!sound) {
        char what[256];
        rkv_format(what, sizeof what, "the entry that reads %s fails its checksum",
                   rkv_key_text(key).text);
        note_damage(items, what);
        stored = (struct rkv_stored){.form = RKV_FORM_DAMAGED};
    } else if (!items->suspect && !part->amid_damage) {
        end_loss(walk, key);
    }
    if (sound && !walk->visits) {
        source->charge += rkv_disk_charge(key.size, stored.reference.bytes, stored.expiry_ms);
        if (source->inspect)
            source->inspect(source, walk->number, key, &stored);
    }
    if (!walk->visits || !size || key.size > RKV_KEY_BYTES_MAX)
        return RKV_OK;
    struct rkv_effect effect;
    bool recent = rkv_view_find(&source->view, key, &effect);
    if (recent && effect.put)
        return RKV_OK;
    /* LMDB keeps an item's data straight after its name. */
    uint64_t value_offset = items->offset + name.size + data.size - stored.value.size;
    return take_key(source, key, recent ? &effect : NULL, &stored, value_offset,
                    tree->outdated || (items->suspect && !tree->whole), walk->error);
}

static enum rkv_status walk_part(struct tree_walk *walk, size_t part, bool amid_damage)
{
    const struct rkv_source_tree *tree = &walk->source->trees[walk->number];
    struct rkv_item_name name;
    rkv_name_part((struct rkv_bytes){walk->key, part * RKV_KEY_PART_BYTES}, part, &name);
    struct part_walk entries = {{.file = &tree->file,
                                 .database = rkv_database_names[name.database],
                                 .prefix = {name.bytes, part ? name.size : 0},
                                 .strict = walk->visits && !tree->whole,
                                 .item = take_entry,
                                 .damage = note_damage},
                                walk,
                                part,
                                amid_damage};
    return rkv_mapped_walk(&entries.items);
}

static void add_up_tree(struct rkv_source *source, unsigned number)
{
    struct rkv_source_tree *tree = &source->trees[number];
    struct tree_walk walk = {.source = source, .number = number};
    RKV_ASSERT(walk_part(&walk, 0, false) == RKV_OK);
    tree->whole = walk.entries == tree->entries && walk.digest == tree->digest;
    if (tree->whole || walk.faults)
        return;
    /* Every page looks sound, so one of them is a sound page of another time. */
    tree->outdated = true;
    struct rkv_error fault;
    rkv_fail(&fault, RKV_CORRUPT, "%s/%s is damaged: the %lu keys found are not the %lu stored",
             tree->file.folder->path, tree->file.name, walk.entries, tree->entries);
    rkv_source_note(source, &fault);
}

/* ---- All of it */

enum rkv_status rkv_source_open(struct rkv_source *source, const struct rkv_source_format *format,
                                struct rkv_error *error)
{
    source->format = format;
    enum rkv_status status = source->format->open(source, error);
    if (status == RKV_OK)
        status = rkv_memtable_index(source->log, source->log->tally.bytes, error);
    if (status != RKV_OK)
        return status;
    rkv_view_add(&source->view, source->log);
    for (unsigned i = 0; i < source->manifest.trees; i++)
        if (source->trees[i].usable)
            add_up_tree(source, i);
    source->charge = (source->view.flushed ? 0 : source->charge) + source->log->tally.charge;
    return RKV_OK;
}

void rkv_source_close(struct rkv_source *source)
{
    if (source->format)
        source->format->close(source);
    rkv_view_release(&source->view);
    rkv_memtable_release(source->log);
    for (size_t i = 0; i < RKV_COUNT(source->trees); i++)
        rkv_mapped_close(&source->trees[i].file);
}

enum rkv_status rkv_source_each(struct rkv_source *source, struct rkv_error *error)
{
    const struct rkv_bytes none = {0};
    enum rkv_status status = RKV_OK;
    for (unsigned i = 0; i < source->manifest.trees && !source->view.flushed && status == RKV_OK;
         i++) {
        const struct rkv_source_tree *tree = &source->trees[i];
        struct tree_walk walk = {.source = source, .number = i, .visits = true, .error = error};
        status = tree->usable ? walk_part(&walk, 0, false) : RKV_OK;
        end_loss(&walk, none);
        if ((!tree->usable || tree->outdated) && source->lose)
            source->lose(source, i, none, none);
    }
    struct rkv_view_cursor cursor;
    rkv_view_seek(&source->view, none, &cursor);
    for (struct rkv_effect effect; status == RKV_OK && rkv_view_next(&cursor, &effect);)
        status = take_key(source, rkv_logged_key(effect.latest), &effect, NULL, 0, false, error);
    return status == RKV_OK ? source->format->drain(source, error) : status;
}
