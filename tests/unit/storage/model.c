#include "tests/unit/storage/model.h"

#include <stdlib.h>

static int by_key(const void *left, const void *right)
{
    const struct rkv_model_key *a = left;
    const struct rkv_model_key *b = right;
    return rkv_bytes_compare((struct rkv_bytes){a->bytes, a->size},
                             (struct rkv_bytes){b->bytes, b->size});
}

/* Short ones, ones that differ only in trailing zeros, and ones that differ only far in. Those end
 * just before, at and after the ends of the parts that the index cuts keys into. */
static void make_key(size_t index, struct rkv_model_key *key)
{
    const size_t part = RKV_KEY_PART_BYTES;
    const size_t lengths[] = {part,         part + 1,     RKV_KEY_BYTES_MAX, 2 * part,
                              part + 2,     2 * part + 1, part - 1,          22,
                              2 * part + 2, 8 * part + 1, 3 * part - 1,      22};
    size_t family = index / 4;
    size_t at = index % 4 == 3 ? lengths[family % RKV_COUNT(lengths)] - 2 : 0;
    memset(key->bytes, 0xff, at);
    /* So that some are the start of others, and some differ in their first part alone. */
    if (at && family < RKV_COUNT(lengths) - 1)
        family = 0xffff;
    else if (at && family % 5 == 0)
        key->bytes[family % 20] = 1;
    key->bytes[at] = (char)family;
    key->bytes[at + 1] = (char)(family >> 8);
    key->size = at ? at + 2 : index % 4 == 2 ? 17 : 2 + index % 4;
}

struct rkv_model *rkv_model_create(struct rkv_rig *rig, uint64_t seed, size_t keys, size_t changes)
{
    struct rkv_model *model = calloc(1, sizeof *model);
    RKV_ASSERT(model && keys <= RKV_MODEL_KEYS_MAX);
    model->rig = rig;
    model->random = seed;
    model->key_count = keys;
    model->capacity = changes;
    model->changes = calloc(changes, sizeof *model->changes);
    model->flush_one_in = 1500;
    model->blob_one_in = 200;
    RKV_ASSERT(model->changes);
    for (size_t i = 0; i < keys; i++)
        make_key(i, &model->keys[i]);
    qsort(model->keys, keys, sizeof *model->keys, by_key);
    return model;
}

void rkv_model_destroy(struct rkv_model *model)
{
    free(model->changes);
    free(model);
}

struct rkv_bytes rkv_model_key(const struct rkv_model *model, size_t key)
{
    return (struct rkv_bytes){model->keys[key].bytes, model->keys[key].size};
}

bool rkv_model_is_live(const struct rkv_found *found)
{
    return found->version && (!found->expiry_ms || found->expiry_ms > rkv_test_ms);
}

void rkv_model_promise(struct rkv_model *model, size_t count)
{
    uint64_t step = rkv_sim_step();
    while (count-- > 0 && model->changes[count].promised_step == UINT64_MAX)
        model->changes[count].promised_step = step;
}

static struct rkv_ticket_place on_committed(struct rkv_ticket *ticket, enum rkv_status status,
                                            const char *cause)
{
    (void)cause;
    struct rkv_model_change *change = RKV_CONTAINER(ticket, struct rkv_model_change, ticket);
    struct rkv_model *model = change->model;
    RKV_ASSERT(status == RKV_OK && change == &model->changes[model->committed]);
    rkv_model_promise(model, ++model->committed);
    return (struct rkv_ticket_place){0};
}

static void apply(const struct rkv_model_change *change, struct rkv_found *keys, size_t count)
{
    if (change->key == SIZE_MAX)
        memset(keys, 0, count * sizeof *keys);
    else
        keys[change->key] = change->after;
}

static uint64_t below(struct rkv_model *model, uint64_t limit)
{
    return rkv_random(&model->random) % limit;
}

static uint64_t choose_size(struct rkv_model *model)
{
    static const uint64_t edges[] = {0, RKV_INDEXED_BYTES_MAX, RKV_INDEXED_BYTES_MAX + 1,
                                     RKV_LOG_BLOCK_BYTES, RKV_INLINE_BYTES_MAX};
    /* Often alike, so that an append would fit a value that it was not made to. */
    if (below(model, model->blob_one_in) == 0)
        return below(model, 4) ? RKV_INLINE_BYTES_MAX + 1 + below(model, 2) * below(model, 1000)
                               : 3 * RKV_BLOCK_VALUE_BYTES - 1 + below(model, 3);
    if (below(model, 16) == 0)
        return edges[below(model, RKV_COUNT(edges))];
    return below(model, below(model, 3) ? 300 : 12000);
}

/* The first key from `key` on that has a long value, if there is one. */
static bool find_long(const struct rkv_model *model, size_t *key)
{
    for (size_t i = 0; i < model->key_count; i++) {
        size_t next = (*key + i) % model->key_count;
        if (rkv_model_is_live(&model->now[next]) && model->now[next].bytes > RKV_INLINE_BYTES_MAX) {
            *key = next;
            return true;
        }
    }
    return false;
}

/* Returns the longer value, which the change points into. The caller frees it. */
static char *choose_append(struct rkv_model *model, struct rkv_model_change *made,
                           struct rkv_change *change)
{
    const struct rkv_found *before = &model->now[made->key];
    uint64_t most = below(model, 16) ? 3 * RKV_PIECE_BYTES
                                     : rkv_min(rkv_disk_append_bytes_max(model->rig->disk), 70000);
    uint64_t added = below(model, 4) ? below(model, most + 1) : below(model, 3) * RKV_PIECE_BYTES;
    uint64_t bytes = before->bytes + added;
    char *value = malloc(bytes);
    RKV_ASSERT(value);
    rkv_fill(value, bytes, model->seeds[made->key]);
    *change = (struct rkv_change){RKV_CHANGE_APPEND,
                                  rkv_model_key(model, made->key),
                                  .value = {value + before->bytes, added},
                                  .offset = before->bytes,
                                  .expiry_ms = change->expiry_ms,
                                  .old_expiry_ms = before->expiry_ms};
    made->after = (struct rkv_found){.bytes = bytes, .sum = rkv_checksum(value, bytes, 0)};
    model->appends++;
    return value;
}

void rkv_model_change(struct rkv_model *model)
{
    static char value[RKV_INLINE_BYTES_MAX];
    struct rkv_rig *rig = model->rig;
    RKV_ASSERT(model->count < model->capacity);
    rkv_test_ms += below(model, 2);
    struct rkv_model_change *made = &model->changes[model->count];
    *made = (struct rkv_model_change){.ticket.committed = on_committed,
                                      .model = model,
                                      .key = below(model, model->key_count),
                                      .issued_step = rkv_sim_step(),
                                      .promised_step = UINT64_MAX};
    const struct rkv_found *before = &model->now[made->key];
    struct rkv_change change = {.kind = RKV_CHANGE_PUT, .key = rkv_model_key(model, made->key)};
    if (below(model, 3) == 0)
        change.expiry_ms = rkv_test_ms + 1 + below(model, 2 * model->key_count);

    uint64_t choice = below(model, 10);
    char *longer = NULL;
    if (below(model, model->flush_one_in) == 0) {
        change = (struct rkv_change){.kind = RKV_CHANGE_FLUSH};
        made->key = SIZE_MAX;
    } else if (below(model, model->blob_one_in) == 0 && find_long(model, &made->key)) {
        longer = choose_append(model, made, &change);
    } else if (choice < 2) {
        change.kind = RKV_CHANGE_DELETE;
    } else if (choice < 5 && rkv_model_is_live(before)) {
        change.kind = RKV_CHANGE_EXPIRY;
        change.old_expiry_ms = before->expiry_ms;
        made->after = *before;
    } else {
        uint64_t seed = model->seeds[made->key] = rkv_random(&model->random);
        uint64_t bytes = choose_size(model);
        made->after = (struct rkv_found){.bytes = bytes, .sum = rkv_fill_sum(bytes, seed)};
        if (bytes > RKV_INLINE_BYTES_MAX) {
            RKV_DO(rig, rkv_rig_write_blob(rig, change.key, bytes, seed, &change.blob));
        } else {
            rkv_fill(value, bytes, seed);
            change.value = (struct rkv_bytes){value, bytes};
        }
    }
    uint64_t last_version = rig->version;
    RKV_DO(rig, rkv_rig_append(rig, &change, &made->ticket));
    rkv_blob_release(change.blob);
    free(longer);
    assert_true(rig->version > last_version);
    if (change.kind != RKV_CHANGE_DELETE && change.kind != RKV_CHANGE_FLUSH) {
        made->after.version = rig->version;
        made->after.expiry_ms = change.expiry_ms;
    }
    apply(made, model->now, model->key_count);
    model->count++;
    if (!rig->options.sync)
        model->committed = model->count;
}

void rkv_model_settle(struct rkv_model *model)
{
    RKV_AWAIT(model->rig, model->committed == model->count);
}

static uint64_t digest_of(struct rkv_bytes key, const struct rkv_found *found)
{
    return rkv_checksum(key.data, key.size, rkv_checksum(found, RKV_FOUND_PREDICTED_BYTES, 0));
}

uint64_t *rkv_model_digests(const struct rkv_model *model)
{
    uint64_t *digests = calloc(model->count + 1, sizeof *digests);
    uint64_t parts[RKV_MODEL_KEYS_MAX] = {0};
    RKV_ASSERT(digests);
    for (size_t n = 0; n < model->count; n++) {
        const struct rkv_model_change *change = &model->changes[n];
        if (change->key == SIZE_MAX) {
            memset(parts, 0, sizeof parts);
            continue;
        }
        uint64_t part = rkv_model_is_live(&change->after)
                            ? digest_of(rkv_model_key(model, change->key), &change->after)
                            : 0;
        digests[n + 1] = digests[n] - parts[change->key] + part;
        parts[change->key] = part;
    }
    return digests;
}

struct digesting {
    uint64_t digest;
    struct rkv_model_key long_keys[RKV_MODEL_KEYS_MAX];
    size_t long_count;
    struct rkv_error damage;
};

static bool digest_item(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct digesting *digesting = RKV_CONTAINER(job, struct rkv_test_job, job)->context;
    struct rkv_found found = {item->version, item->expiry_ms, item->value_bytes,
                              rkv_checksum(item->value.data, item->value.size, 0), item->reference};
    if (item->damage) {
        rkv_fail(&digesting->damage, RKV_CORRUPT, "%s", item->damage);
        return false;
    }
    if (item->value_bytes <= RKV_INLINE_BYTES_MAX) {
        digesting->digest += digest_of(item->key, &found);
        return true;
    }
    RKV_ASSERT(digesting->long_count < RKV_MODEL_KEYS_MAX);
    struct rkv_model_key *key = &digesting->long_keys[digesting->long_count++];
    rkv_copy(key->bytes, item->key);
    key->size = item->key.size;
    return true;
}

enum rkv_status rkv_rig_digest(struct rkv_rig *rig, uint64_t *digest)
{
    static struct digesting digesting;
    digesting.digest = digesting.long_count = 0;
    digesting.damage = (struct rkv_error){""};
    struct rkv_test_job job = {
        .job = {.kind = RKV_JOB_SCAN, .with_values = true, .visit = digest_item},
        .context = &digesting};
    enum rkv_status status = rkv_rig_run(rig, &job);
    if (*digesting.damage.text)
        status = rkv_fail(&rig->error, RKV_CORRUPT, "%s", digesting.damage.text);
    for (size_t i = 0; i < digesting.long_count && status == RKV_OK; i++) {
        struct rkv_bytes key = {digesting.long_keys[i].bytes, digesting.long_keys[i].size};
        struct rkv_found found;
        status = rkv_rig_get(rig, key, &found);
        digesting.digest += digest_of(key, &found);
    }
    *digest = digesting.digest;
    return status;
}
