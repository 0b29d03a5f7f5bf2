#include "server/engine/bins.h"

#include <stdlib.h>

#define BINS 64

struct bin {
    struct rkv_list writes; /* oldest first */
    struct rkv_list observers;
    _Atomic uint64_t write_count;
    uint64_t fence, unseen_end;
    uint32_t round; /* in which a write was last published */
};

struct partition_bins {
    _Alignas(64) unsigned observers; /* so that most writes need not look at their bin */
    struct bin bins[BINS];
};

struct rkv_bins {
    uint64_t mask;
    _Atomic uint32_t round;
    struct partition_bins *partitions;
};

struct rkv_bins *rkv_bins_open(unsigned partitions)
{
    struct rkv_bins *made = malloc(sizeof *made);
    struct partition_bins *all =
        aligned_alloc(_Alignof(struct partition_bins), partitions * sizeof *all);
    if (!made || !all) {
        free(all);
        free(made);
        return NULL;
    }
    *made = (struct rkv_bins){.mask = partitions - 1, .partitions = all};
    memset(all, 0, partitions * sizeof *all);
    for (unsigned i = 0; i < partitions * BINS; i++) {
        rkv_list_init(&all[i / BINS].bins[i % BINS].writes);
        rkv_list_init(&all[i / BINS].bins[i % BINS].observers);
    }
    return made;
}

void rkv_bins_close(struct rkv_bins *bins)
{
    if (bins)
        free(bins->partitions);
    free(bins);
}

static struct partition_bins *partition_of(const struct rkv_bins *bins, uint64_t hash)
{
    return &bins->partitions[hash & bins->mask];
}

static struct bin *bin_of(const struct rkv_bins *bins, uint64_t hash)
{
    return &partition_of(bins, hash)->bins[(hash >> 40) % BINS];
}

void rkv_pending_add(struct rkv_bins *bins, struct rkv_write *write)
{
    struct bin *bin = bin_of(bins, write->hash);
    rkv_list_append(&bin->writes, &write->node);
    rkv_bump(&bin->write_count, 1);
}

void rkv_pending_remove(struct rkv_bins *bins, struct rkv_write *write)
{
    _Atomic uint64_t *count = &bin_of(bins, write->hash)->write_count;
    rkv_list_remove(&write->node);
    atomic_store_explicit(count, *count - 1, memory_order_release);
}

struct rkv_write *rkv_pending_find(const struct rkv_bins *bins, uint64_t hash, struct rkv_bytes key)
{
    struct rkv_list *writes = &bin_of(bins, hash)->writes;
    for (struct rkv_list *node = writes->previous; node != writes; node = node->previous) {
        struct rkv_write *write = RKV_CONTAINER(node, struct rkv_write, node);
        if (write->hash == hash && rkv_bytes_equal(write->key, key))
            return write;
    }
    return NULL;
}

struct rkv_write *rkv_pending_find_version(const struct rkv_bins *bins, uint64_t hash,
                                           uint64_t version)
{
    RKV_LIST_EACH (node, &bin_of(bins, hash)->writes) {
        struct rkv_write *write = RKV_CONTAINER(node, struct rkv_write, node);
        if (write->hash == hash && write->state.version == version)
            return write;
    }
    return NULL;
}

bool rkv_pending_is_possible(const struct rkv_bins *bins, uint64_t hash)
{
    return bin_of(bins, hash)->write_count;
}

void rkv_fence_raise(struct rkv_bins *bins, uint64_t hash, uint64_t position)
{
    bin_of(bins, hash)->fence = rkv_max(bin_of(bins, hash)->fence, position);
}

uint64_t rkv_fence_of(const struct rkv_bins *bins, uint64_t hash)
{
    return bin_of(bins, hash)->fence;
}

void rkv_fence_clear(struct rkv_bins *bins, uint64_t hash, uint64_t position)
{
    if (bin_of(bins, hash)->fence <= position)
        bin_of(bins, hash)->fence = 0;
}

void rkv_observer_attach(struct rkv_bins *bins, struct rkv_observer *observer, uint64_t hash,
                         enum rkv_observer_kind kind)
{
    atomic_store_explicit(&observer->written, false, memory_order_relaxed);
    observer->hash = hash;
    observer->kind = kind;
    rkv_list_append(&bin_of(bins, hash)->observers, &observer->node);
    partition_of(bins, hash)->observers++;
}

void rkv_observer_detach(struct rkv_bins *bins, struct rkv_observer *observer)
{
    rkv_list_remove(&observer->node);
    observer->kind = RKV_OBSERVER_WATCH;
    partition_of(bins, observer->hash)->observers--;
}

void rkv_observers_tell(struct rkv_bins *bins, uint64_t hash)
{
    if (!partition_of(bins, hash)->observers)
        return;
    RKV_LIST_EACH (node, &bin_of(bins, hash)->observers) {
        struct rkv_observer *observer = RKV_CONTAINER(node, struct rkv_observer, node);
        if (observer->hash == hash)
            observer->written = true;
    }
}

bool rkv_key_is_claimed(const struct rkv_bins *bins, uint64_t hash)
{
    if (!partition_of(bins, hash)->observers)
        return false;
    RKV_LIST_EACH (node, &bin_of(bins, hash)->observers) {
        const struct rkv_observer *observer = RKV_CONTAINER(node, struct rkv_observer, node);
        if (observer->kind == RKV_OBSERVER_CLAIM && observer->hash == hash)
            return true;
    }
    return false;
}

void rkv_loads_outdate(struct rkv_bins *bins, unsigned partition)
{
    for (unsigned i = 0; i < BINS; i++)
        RKV_LIST_EACH (node, &bins->partitions[partition].bins[i].observers) {
            struct rkv_observer *observer = RKV_CONTAINER(node, struct rkv_observer, node);
            if (observer->kind == RKV_OBSERVER_LOAD)
                observer->written = true;
        }
}

void rkv_bins_note_unseen(struct rkv_bins *bins, uint64_t hash, uint64_t position)
{
    bin_of(bins, hash)->unseen_end = rkv_max(bin_of(bins, hash)->unseen_end, position);
}

uint64_t rkv_bins_unseen_end(const struct rkv_bins *bins, uint64_t hash)
{
    return bin_of(bins, hash)->unseen_end;
}

uint32_t rkv_bins_begin_round(struct rkv_bins *bins)
{
    return ++bins->round;
}

void rkv_bins_note_published(struct rkv_bins *bins, uint64_t hash)
{
    bin_of(bins, hash)->round = bins->round;
}

bool rkv_bins_published_in(const struct rkv_bins *bins, uint64_t hash, uint32_t round)
{
    return bin_of(bins, hash)->round == round;
}
