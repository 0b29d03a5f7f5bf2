#include "server/engine/events.h"

#include <stdlib.h>

#include "server/storage/copies.h"

/* A block is allocated for many events at once, and read under one hold of the lock. */
#define BLOCK_BYTES 2048

/* Its key follows. */
struct entry {
    uint64_t version, expiry_ms, position;
    uint32_t value_bytes;
    uint32_t flushes; /* that came before it */
    uint16_t key_bytes;
    uint8_t kind;
} __attribute__((packed));

struct block {
    struct block *next;
    uint32_t capacity, written, taken;
    uint8_t bytes[];
};

struct rkv_event_queue {
    _Alignas(64) struct rkv_event_queue *next; /* in its partition */
    struct rkv_subscription *subscription;
    struct block *first, *last;
    atomic_bool filled; /* may be read with no lock */
};

struct rkv_subscription {
    struct rkv_engine *engine;
    struct rkv_subscriber *subscriber;
    atomic_bool overflowed;
    uint32_t flushes; /* every partition is locked to change it */
    bool marked;      /* its prefix is within a named namespace */
    size_t prefix_bytes;
    uint8_t prefix[RKV_KEY_BYTES_MAX];

    _Alignas(64) atomic_bool armed;
    _Alignas(64) _Atomic uint64_t block_bytes;

    /* The subscriber's. */
    _Alignas(64) uint32_t flushes_taken;
    unsigned next_queue;

    struct rkv_event_queue flush_queue; /* under the first partition's lock */
    struct rkv_event_queue queues[];
};

/* These locks are taken without rkv_partition_lock(), which would make readers of keys retry. */
static pthread_mutex_t *mutex_of(const struct rkv_subscription *subscription, unsigned partition)
{
    return &subscription->engine->cache.partitions[partition].mutex;
}

/* ---- Subscribing */

struct rkv_subscription *rkv_subscription_open(struct rkv_engine *engine, struct rkv_bytes prefix,
                                               struct rkv_subscriber *subscriber)
{
    struct rkv_cache *cache = &engine->cache;
    size_t bytes =
        sizeof(struct rkv_subscription) + cache->partition_count * sizeof(struct rkv_event_queue);
    RKV_ASSERT(prefix.size <= RKV_KEY_BYTES_MAX);
    struct rkv_subscription *made = aligned_alloc(_Alignof(struct rkv_subscription), bytes);
    if (!made)
        return NULL;
    memset(made, 0, bytes);
    made->engine = engine;
    made->subscriber = subscriber;
    made->marked = rkv_key_is_marked(prefix);
    made->prefix_bytes = prefix.size;
    rkv_copy(made->prefix, prefix);
    made->flush_queue.subscription = made;
    /* A flush finds it in the first partition, so that comes before any key's event. */
    for (unsigned i = 0; i < cache->partition_count; i++) {
        made->queues[i].subscription = made;
        rkv_lock(mutex_of(made, i));
        made->queues[i].next = cache->partitions[i].event_queues;
        cache->partitions[i].event_queues = &made->queues[i];
        rkv_unlock(mutex_of(made, i));
    }
    return made;
}

static void free_blocks(struct rkv_event_queue *queue)
{
    for (struct block *block; (block = queue->first);) {
        queue->first = block->next;
        free(block);
    }
}

void rkv_subscription_close(struct rkv_subscription *subscription)
{
    if (!subscription)
        return;
    struct rkv_cache *cache = &subscription->engine->cache;
    for (unsigned i = 0; i < cache->partition_count; i++) {
        struct rkv_event_queue *queue = &subscription->queues[i];
        rkv_lock(mutex_of(subscription, i));
        struct rkv_event_queue **link = &cache->partitions[i].event_queues;
        while (*link != queue)
            link = &(*link)->next;
        *link = queue->next;
        rkv_unlock(mutex_of(subscription, i));
        free_blocks(queue);
    }
    free_blocks(&subscription->flush_queue);
    free(subscription);
}

bool rkv_subscription_has_overflowed(const struct rkv_subscription *subscription)
{
    return subscription->overflowed;
}

/* ---- Waking. Each side stores its flag and then loads the other's, so one sees the other. */

bool rkv_subscription_disarm(struct rkv_subscription *subscription)
{
    return subscription->armed && atomic_exchange(&subscription->armed, false);
}

bool rkv_subscription_arm(struct rkv_subscription *subscription)
{
    subscription->armed = true;
    bool has_news = subscription->overflowed || subscription->flush_queue.filled;
    for (unsigned i = 0; !has_news && i < subscription->engine->cache.partition_count; i++)
        has_news = subscription->queues[i].filled;
    return !has_news || !rkv_subscription_disarm(subscription);
}

static void announce(struct rkv_subscription *subscription, atomic_bool *news)
{
    if (atomic_load_explicit(news, memory_order_relaxed))
        return;
    *news = true;
    if (rkv_subscription_disarm(subscription))
        subscription->subscriber->notify(subscription->subscriber);
}

/* ---- Reporting */

/* NULL at the limit, or with no memory. */
static struct block *add_block(struct rkv_event_queue *queue, size_t entry_bytes)
{
    size_t bytes = rkv_max(BLOCK_BYTES, sizeof(struct block) + entry_bytes);
    if (atomic_fetch_add(&queue->subscription->block_bytes, bytes) + bytes >
        RKV_SUBSCRIPTION_BYTES_MAX)
        return NULL;
    struct block *block = malloc(bytes);
    if (!block)
        return NULL;
    *block = (struct block){.capacity = (uint32_t)(bytes - sizeof *block)};
    *(queue->last ? &queue->last->next : &queue->first) = block;
    return queue->last = block;
}

static void push(struct rkv_event_queue *queue, const struct rkv_key_event *event)
{
    struct rkv_subscription *subscription = queue->subscription;
    if (subscription->overflowed)
        return;
    struct entry entry = {.version = event->version,
                          .expiry_ms = event->expiry_ms,
                          .position = event->position,
                          .value_bytes = (uint32_t)event->value_bytes,
                          .flushes = subscription->flushes,
                          .key_bytes = (uint16_t)event->key.size,
                          .kind = (uint8_t)event->kind};
    size_t bytes = sizeof entry + event->key.size;
    struct block *block = queue->last;
    if (!block || block->capacity - block->written < bytes)
        block = add_block(queue, bytes);
    if (!block) {
        announce(subscription, &subscription->overflowed);
        return;
    }
    memcpy(block->bytes + block->written, &entry, sizeof entry);
    rkv_copy(block->bytes + block->written + sizeof entry, event->key);
    block->written += (uint32_t)bytes;
    announce(subscription, &queue->filled);
}

void rkv_events_report(struct rkv_partition *partition, const struct rkv_key_event *event)
{
    bool marked = rkv_key_is_marked(event->key);
    for (struct rkv_event_queue *queue = partition->event_queues; queue; queue = queue->next) {
        const struct rkv_subscription *subscription = queue->subscription;
        if (marked == subscription->marked && event->key.size >= subscription->prefix_bytes &&
            memcmp(event->key.data, subscription->prefix, subscription->prefix_bytes) == 0)
            push(queue, event);
    }
}

void rkv_events_report_flush(struct rkv_engine *engine, uint64_t position)
{
    struct rkv_key_event event = {.kind = RKV_EVENT_FLUSHED, .position = position};
    for (struct rkv_event_queue *queue = engine->cache.partitions->event_queues; queue;
         queue = queue->next) {
        push(&queue->subscription->flush_queue, &event);
        queue->subscription->flushes++;
    }
}

void rkv_events_report_eviction(const struct rkv_cursor *cursor)
{
    struct rkv_key_event event = {.kind = RKV_EVENT_EVICTED, .key = cursor->record.key};
    rkv_events_report(cursor->partition, &event);
}

/* ---- Taking */

enum block_outcome {
    BLOCK_ENDS_QUEUE, /* or the rest of the queue comes after the next flush */
    BLOCK_HAS_SUCCESSOR,
    BLOCK_UNSYNCED,
    BLOCK_REFUSED,
};

static enum block_outcome read_block(struct rkv_subscription *subscription, struct block *block,
                                     uint64_t synced)
{
    while (block->taken < block->written) {
        struct entry entry;
        memcpy(&entry, block->bytes + block->taken, sizeof entry);
        if (entry.flushes != subscription->flushes_taken)
            return BLOCK_ENDS_QUEUE;
        if (entry.position > synced)
            return BLOCK_UNSYNCED;
        struct rkv_key_event event = {
            .kind = entry.kind,
            .key = {block->bytes + block->taken + sizeof entry, entry.key_bytes},
            .version = entry.version,
            .value_bytes = entry.value_bytes,
            .expiry_ms = entry.expiry_ms};
        if (!subscription->subscriber->add(subscription->subscriber, &event))
            return BLOCK_REFUSED;
        block->taken += (uint32_t)sizeof entry + entry.key_bytes;
    }
    return block->next ? BLOCK_HAS_SUCCESSOR : BLOCK_ENDS_QUEUE;
}

/* A queue keeps its last block, so that a subscriber that keeps up costs writers no allocation. */
static enum block_outcome take_block(struct rkv_event_queue *queue, unsigned partition,
                                     uint64_t synced)
{
    struct rkv_subscription *subscription = queue->subscription;
    if (!queue->filled)
        return BLOCK_ENDS_QUEUE;
    rkv_lock(mutex_of(subscription, partition));
    struct block *block = queue->first, *spent = NULL;
    enum block_outcome outcome = read_block(subscription, block, synced);
    if (block->next && block->taken == block->written) {
        queue->first = block->next;
        spent = block;
    } else if (block->taken == block->written) {
        block->taken = block->written = 0;
        queue->filled = false;
    }
    rkv_unlock(mutex_of(subscription, partition));
    if (spent)
        subscription->block_bytes -= sizeof *spent + spent->capacity;
    free(spent);
    return outcome;
}

enum rkv_events_left rkv_subscription_take(struct rkv_subscription *subscription)
{
    const struct rkv_engine *engine = subscription->engine;
    uint64_t synced = engine->options.disk ? rkv_disk_synced(engine->options.disk) : 0;
    unsigned count = engine->cache.partition_count;
    for (;;) {
        /* First, so that the round sees every event that came before this flush. */
        bool flushed = subscription->flush_queue.filled, more = false, unsynced = false;
        for (unsigned i = 0; i < count; i++) {
            unsigned number = subscription->next_queue++ & (count - 1);
            enum block_outcome outcome = take_block(&subscription->queues[number], number, synced);
            if (outcome == BLOCK_REFUSED)
                return RKV_EVENTS_READY;
            more |= outcome == BLOCK_HAS_SUCCESSOR;
            unsynced |= outcome == BLOCK_UNSYNCED;
        }
        if (more)
            continue;
        if (unsynced || !flushed)
            return unsynced ? RKV_EVENTS_UNSYNCED : RKV_EVENTS_NONE;
        /* This takes one flush, since the next comes after it. */
        enum block_outcome outcome = take_block(&subscription->flush_queue, 0, synced);
        if (outcome == BLOCK_REFUSED || outcome == BLOCK_UNSYNCED)
            return outcome == BLOCK_REFUSED ? RKV_EVENTS_READY : RKV_EVENTS_UNSYNCED;
        subscription->flushes_taken++;
    }
}
