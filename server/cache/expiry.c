#include "server/cache/expiry.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/util.h"

#define FANOUT 32
#define LEVELS_MAX 8

/* A node is no later than any below it, and 0 if there is none. */
struct rkv_expiry {
    _Atomic uint64_t *levels[LEVELS_MAX]; /* the leaves first, all in one mapping */
    unsigned root;                        /* the level that has one node */
};

/* Sets where each level starts, in nodes, and returns the root's level. */
static unsigned lay_out(uint64_t arena_bytes, size_t starts[LEVELS_MAX])
{
    unsigned root = 0;
    starts[0] = 0;
    for (uint64_t nodes = arena_bytes / RKV_EXPIRY_LEAF_BYTES; nodes > 1; root++) {
        nodes = rkv_round_up(nodes, FANOUT);
        starts[root + 1] = starts[root] + nodes;
        nodes /= FANOUT;
    }
    return root;
}

uint64_t rkv_expiry_table_bytes(uint64_t arena_bytes)
{
    size_t starts[LEVELS_MAX];
    unsigned root = lay_out(arena_bytes, starts);
    return (starts[root] + 1) * sizeof(uint64_t);
}

struct rkv_expiry *rkv_expiry_open(uint64_t arena_bytes, _Atomic uint64_t *table)
{
    struct rkv_expiry *made = table ? calloc(1, sizeof *made) : NULL;
    if (!made)
        return NULL;
    size_t starts[LEVELS_MAX];
    made->root = lay_out(arena_bytes, starts);
    for (unsigned level = 0; level <= made->root; level++)
        made->levels[level] = table + starts[level];
    return made;
}

void rkv_expiry_close(struct rkv_expiry *expiry)
{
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
