#include "server/frontend/slowlog.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/list.h"
#include "common/base/text.h"

#define NOTE_BYTES 48 /* room for what a word says of the rest */

struct slow_entry {
    struct rkv_list node;
    struct rkv_slow_request request;
    char peer[RKV_SLOW_PEER_BYTES], client_name[RKV_SLOW_WORD_BYTES_MAX];
    struct rkv_bytes words[]; /* and then their bytes */
};

struct rkv_slowlog {
    pthread_mutex_t mutex;
    struct rkv_list entries; /* oldest first */
    size_t count, count_max;
    _Atomic uint64_t total;
};

struct rkv_slowlog *rkv_slowlog_open(void)
{
    struct rkv_slowlog *log = malloc(sizeof *log);
    if (!log)
        return NULL;
    *log = (struct rkv_slowlog){.mutex = PTHREAD_MUTEX_INITIALIZER};
    rkv_list_init(&log->entries);
    return log;
}

/* The mutex is held. */
static void trim(struct rkv_slowlog *log, size_t count_max)
{
    for (; log->count > count_max; log->count--)
        free(RKV_CONTAINER(rkv_list_take(&log->entries), struct slow_entry, node));
}

void rkv_slowlog_reset(struct rkv_slowlog *log)
{
    rkv_lock(&log->mutex);
    trim(log, 0);
    rkv_unlock(&log->mutex);
}

void rkv_slowlog_close(struct rkv_slowlog *log)
{
    if (log)
        rkv_slowlog_reset(log);
    free(log);
}

void rkv_slowlog_resize(struct rkv_slowlog *log, size_t entries_max)
{
    rkv_lock(&log->mutex);
    log->count_max = entries_max;
    trim(log, entries_max);
    rkv_unlock(&log->mutex);
}

/* Writes word `index` of an entry at `out`, and returns its length. */
static size_t shorten(const struct rkv_slow_request *request, size_t index, char *out)
{
    if (index == RKV_SLOW_WORDS_MAX - 1 && request->count > RKV_SLOW_WORDS_MAX)
        return rkv_format(out, NOTE_BYTES, "... (%zu more arguments)", request->count - index);
    struct rkv_bytes word = request->words[index];
    size_t kept = rkv_min(word.size, RKV_SLOW_WORD_BYTES_MAX);
    rkv_copy(out, (struct rkv_bytes){word.data, kept});
    if (kept == word.size)
        return kept;
    return kept + rkv_format(out + kept, NOTE_BYTES, "... (%zu more bytes)", word.size - kept);
}

static struct slow_entry *copy_of(const struct rkv_slow_request *request)
{
    size_t count = rkv_min(request->count, RKV_SLOW_WORDS_MAX), bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += rkv_min(request->words[i].size, RKV_SLOW_WORD_BYTES_MAX) + NOTE_BYTES;
    struct slow_entry *entry = malloc(sizeof *entry + count * sizeof *entry->words + bytes);
    if (!entry)
        return NULL;
    char *out = (char *)(entry->words + count);
    for (size_t i = 0; i < count; i++) {
        entry->words[i] = (struct rkv_bytes){out, shorten(request, i, out)};
        out += entry->words[i].size;
    }
    rkv_format(entry->peer, sizeof entry->peer, "%s", request->peer);
    rkv_format(entry->client_name, sizeof entry->client_name, "%s", request->client_name);
    entry->request =
        (struct rkv_slow_request){.unix_ms = rkv_clock_ns(CLOCK_REALTIME) / RKV_NS_PER_MS,
                                  .duration_ns = request->duration_ns,
                                  .peer = entry->peer,
                                  .client_name = entry->client_name,
                                  .words = entry->words,
                                  .count = count};
    return entry;
}

void rkv_slowlog_add(struct rkv_slowlog *log, const struct rkv_slow_request *request)
{
    struct slow_entry *entry = copy_of(request);
    rkv_lock(&log->mutex);
    uint64_t id = log->total++;
    if (entry) {
        entry->request.id = id;
        rkv_list_append(&log->entries, &entry->node);
        log->count++;
        trim(log, log->count_max);
    }
    rkv_unlock(&log->mutex);
}

size_t rkv_slowlog_visit(struct rkv_slowlog *log, size_t count_max,
                         void (*visit)(void *context, const struct rkv_slow_request *entry),
                         void *context)
{
    rkv_lock(&log->mutex);
    size_t count = rkv_min(log->count, count_max);
    struct rkv_list *node = log->entries.previous;
    for (size_t i = 0; visit && i < count; i++, node = node->previous)
        visit(context, &RKV_CONTAINER(node, struct slow_entry, node)->request);
    rkv_unlock(&log->mutex);
    return count;
}

uint64_t rkv_slowlog_total(const struct rkv_slowlog *log)
{
    return log->total;
}
