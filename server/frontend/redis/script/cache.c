#include "server/frontend/redis/script/cache.h"

#include <openssl/evp.h>
#include <search.h>
#include <sodium.h>
#include <stdlib.h>

#include "common/base/list.h"
#include "server/runtime/thread.h"

/* For each kind. */
#define SCRIPTS_MAX 10000
#define BYTES_MAX (2 * RKV_SCRIPT_BYTES_MAX)

#define SECTION "redis.scripts"

struct cached_script {
    struct rkv_script_id id; /* first, so that an id can stand for its script in the tree */
    struct rkv_list node;
    enum rkv_script_kind kind;
    size_t bytes;
    char source[];
};

struct script_queue {
    struct rkv_list scripts; /* least lately used first */
    size_t count, bytes;
};

struct rkv_script_cache {
    EVP_MD *sha1;
    _Atomic uint64_t generation;
    pthread_mutex_t mutex;
    void *tree;
    struct script_queue queues[RKV_SCRIPT_KINDS];
};

struct rkv_script_cache *rkv_script_cache_open(void)
{
    struct rkv_script_cache *cache = calloc(1, sizeof *cache);
    if (!cache || !(cache->sha1 = EVP_MD_fetch(NULL, "SHA1", NULL))) {
        free(cache);
        return NULL;
    }
    rkv_mutex_init(&cache->mutex);
    for (int kind = 0; kind < RKV_SCRIPT_KINDS; kind++)
        rkv_list_init(&cache->queues[kind].scripts);
    return cache;
}

void rkv_script_cache_close(struct rkv_script_cache *cache)
{
    if (!cache)
        return;
    rkv_script_cache_flush(cache);
    EVP_MD_free(cache->sha1);
    free(cache);
}

bool rkv_script_id_of(const struct rkv_script_cache *cache, struct rkv_bytes source,
                      struct rkv_script_id *id)
{
    unsigned char digest[sizeof id->hex / 2];
    char text[sizeof id->hex + 1];
    if (!EVP_Digest(source.data, source.size, digest, NULL, cache->sha1, NULL))
        return false;
    memcpy(id->hex, sodium_bin2hex(text, sizeof text, digest, sizeof digest), sizeof id->hex);
    return true;
}

bool rkv_script_id_parse(struct rkv_bytes word, struct rkv_script_id *id)
{
    if (word.size != sizeof id->hex)
        return false;
    /* Letters have bit 6, and digits do not. What else this changes becomes no digit. */
    for (size_t at = 0; at < sizeof id->hex; at += sizeof(uint64_t)) {
        uint64_t eight;
        memcpy(&eight, (const char *)word.data + at, sizeof eight);
        eight |= (eight & 0x4040404040404040) >> 1;
        memcpy(id->hex + at, &eight, sizeof eight);
    }
    return true;
}

/* ---- The mutex is held for these */

static int compare(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct rkv_script_id));
}

static struct cached_script *script_at(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct cached_script, node);
}

static void enqueue(struct rkv_script_cache *cache, struct cached_script *script)
{
    struct script_queue *queue = &cache->queues[script->kind];
    rkv_list_append(&queue->scripts, &script->node);
    queue->count++;
    queue->bytes += script->bytes;
}

static void dequeue(struct rkv_script_cache *cache, struct cached_script *script)
{
    rkv_list_remove(&script->node);
    cache->queues[script->kind].count--;
    cache->queues[script->kind].bytes -= script->bytes;
}

static void trim(struct rkv_script_cache *cache, struct script_queue *queue, size_t count_max)
{
    while (queue->count > count_max || queue->bytes > BYTES_MAX) {
        struct cached_script *oldest = script_at(rkv_list_take(&queue->scripts));
        dequeue(cache, oldest);
        tdelete(oldest, &cache->tree, compare);
        free(oldest);
        cache->generation++;
    }
}

/* NULL if it is not there. Otherwise it is in no queue, until the caller puts it back. */
static struct cached_script *take(struct rkv_script_cache *cache, const struct rkv_script_id *id)
{
    struct cached_script **found = tfind(id, &cache->tree, compare);
    if (found)
        dequeue(cache, *found);
    return found ? *found : NULL;
}

static struct cached_script *make(struct rkv_script_cache *cache, const struct rkv_script_id *id,
                                  struct rkv_bytes source)
{
    struct cached_script *script = malloc(sizeof *script + source.size);
    if (!script)
        return NULL;
    *script = (struct cached_script){.id = *id, .bytes = source.size};
    rkv_copy(script->source, source);
    if (tsearch(script, &cache->tree, compare))
        return script;
    free(script);
    return NULL;
}

/* ---- These take it */

bool rkv_script_cache_add(struct rkv_script_cache *cache, const struct rkv_script_id *id,
                          struct rkv_bytes source, enum rkv_script_kind kind)
{
    rkv_lock(&cache->mutex);
    struct cached_script *script = take(cache, id);
    bool added = script || (script = make(cache, id, source));
    if (added) {
        script->kind = kind > script->kind ? kind : script->kind;
        enqueue(cache, script);
        trim(cache, &cache->queues[script->kind], SCRIPTS_MAX);
    }
    rkv_unlock(&cache->mutex);
    return added;
}

bool rkv_script_cache_find(struct rkv_script_cache *cache, const struct rkv_script_id *id,
                           struct rkv_bytes *source)
{
    rkv_lock(&cache->mutex);
    struct cached_script *script = take(cache, id);
    if (script)
        enqueue(cache, script);
    if (script && source) {
        char *copy = malloc(script->bytes + 1);
        if (copy)
            memcpy(copy, script->source, script->bytes);
        *source = (struct rkv_bytes){copy, script->bytes};
    }
    rkv_unlock(&cache->mutex);
    return script;
}

void rkv_script_cache_flush(struct rkv_script_cache *cache)
{
    rkv_lock(&cache->mutex);
    for (int kind = 0; kind < RKV_SCRIPT_KINDS; kind++)
        trim(cache, &cache->queues[kind], 0);
    rkv_unlock(&cache->mutex);
}

uint64_t rkv_script_cache_generation(const struct rkv_script_cache *cache)
{
    return cache->generation;
}

/* ---- A take-over, during which no client is served */

/* Its source follows it. */
struct saved_script {
    uint64_t kind, bytes;
};

static void load(struct rkv_script_cache *cache, struct rkv_image *image)
{
    for (struct rkv_bytes rest = rkv_image_find(image, SECTION), source; rest.size;) {
        struct saved_script saved;
        struct rkv_script_id id;
        if (!rkv_section_read(&rest, &saved, sizeof saved) || saved.kind >= RKV_SCRIPT_KINDS ||
            !rkv_section_split(&rest, saved.bytes, &source) ||
            !rkv_script_id_of(cache, source, &id) ||
            !rkv_script_cache_add(cache, &id, source, (enum rkv_script_kind)saved.kind)) {
            rkv_image_fail(image, SECTION);
            return;
        }
    }
}

void rkv_script_cache_carry(struct rkv_script_cache *cache, struct rkv_image *image)
{
    if (rkv_image_is_loading(image)) {
        load(cache, image);
        return;
    }
    for (int kind = 0; kind < RKV_SCRIPT_KINDS; kind++)
        RKV_LIST_EACH (node, &cache->queues[kind].scripts) {
            const struct cached_script *script = script_at(node);
            struct saved_script saved = {script->kind, script->bytes};
            rkv_image_append(image, SECTION, &saved, sizeof saved);
            rkv_image_append(image, SECTION, script->source, script->bytes);
        }
}
