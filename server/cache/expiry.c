#include "server/cache/expiry.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/util.h"
#include "server/cache/arena.h"

#define FANOUT 32
#define LEVELS_MAX 8

/* A node is no later than any below it, and 0 if there is none. */
struct rkv_expiry {
    _Atomic uint64_t *levels[LEVELS_MAX]; /* the leaves first, all in one mapping */
    unsigned root;                        /* the level that has one node */
    size_t bytes;
};

struct rkv_expiry *rkv_expiry_open(uint64_t arena_bytes)
{
    struct rkv_expiry *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    size_t starts[LEVELS_MAX] = {0};
    for (uint64_t nodes = arena_bytes / RKV_EXPIRY_LEAF_BYTES; nodes > 1; made->root++) {
        nodes = rkv_round_up(nodes, FANOUT);
        starts[made->root + 1] = starts[made->root] + nodes;
        nodes /= FANOUT;
    }
    made->bytes = (starts[made->root] + 1) * sizeof(uint64_t);
    _Atomic uint64_t *memory = rkv_map_zeros(made->bytes);
    if (!memory) {
        free(made);
        return NULL;
    }
    for (unsigned level = 0; level <= made->root; level++)
        made->levels[level] = memory + starts[level];
    return made;
}

void rkv_expiry_close(struct rkv_expiry *expiry)
{
    if (expiry)
        rkv_unmap(expiry->levels[0], expiry->bytes);
    free(expiry);
}

/* Returns whether that changed it. */
static bool lower(_Atomic uint64_t *node, uint64_t ms)
{
    uint64_t seen = *node;
    while (!seen || ms < seen)
        if (atomic_compare_exchange_weak(node, &seen, ms))
            return true;
    return false;
}

static void lower_from(struct rkv_expiry *expiry, unsigned level, uint64_t node, uint64_t ms)
{
    /* Whoever made a node that early sees to those above it. */
    for (; level <= expiry->root && lower(&expiry->levels[level][node], ms); level++)
        node /= FANOUT;
}

void rkv_expiry_note(struct rkv_expiry *expiry, uint64_t location, uint64_t expiry_ms)
{
    lower_from(expiry, 0, location / RKV_EXPIRY_LEAF_BYTES, expiry_ms);
}

uint64_t rkv_expiry_first_ms(const struct rkv_expiry *expiry)
{
    return *expiry->levels[expiry->root];
}

static uint64_t earliest(const _Atomic uint64_t *children)
{
    uint64_t least = UINT64_MAX;
    for (unsigned i = 0; i < FANOUT; i++)
        least = rkv_min(least, children[i] - 1); /* so that 0 counts as the latest */
    return least + 1;
}

static void sweep_node(struct rkv_expiry *expiry, struct rkv_expiry_sweep *sweep, unsigned level,
                       uint64_t node)
{
    _Atomic uint64_t *due_ms = &expiry->levels[level][node];
    if (level == 0) {
        sweep->leaves--;
        if (atomic_exchange(due_ms, 0))
            sweep->visit(sweep, node * RKV_EXPIRY_LEAF_BYTES);
        return;
    }
    const _Atomic uint64_t *children = &expiry->levels[level - 1][node * FANOUT];
    for (unsigned i = 0; i < FANOUT && sweep->leaves; i++)
        if (children[i] - 1 < sweep->now_ms)
            sweep_node(expiry, sweep, level - 1, node * FANOUT + i);
    /* A child that was lowered just before the store may not have got further up, so look again. */
    *due_ms = earliest(children);
    uint64_t again = earliest(children);
    if (again)
        lower_from(expiry, level, node, again);
}

void rkv_expiry_sweep(struct rkv_expiry *expiry, struct rkv_expiry_sweep *sweep)
{
    if (sweep->leaves && rkv_expiry_first_ms(expiry) - 1 < sweep->now_ms)
        sweep_node(expiry, sweep, expiry->root, 0);
}
