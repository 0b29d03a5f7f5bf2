#include "tests/support/strict/profile.h"

#include <stdlib.h>

#include "common/base/util.h"
#include "tests/support/strict/layer.h"

#define TIB (1024 * RKV_GIB)

/* The figures are those of each adapter's provider and Linux driver, except:
 * - mlx5 grants more inline bytes than the 512 that soft-RoCE can carry. Its READ depth is set by
 *   firmware; 16 is from a published `ibv_devinfo`.
 * - irdma's driver allows a READ depth of 127, but a published `ibv_devinfo` of an E810 shows 8.
 * - MANA's provider does not limit inline bytes. Its firmware sets the SGEs and the READ depth, so
 *   those are the strictest of the others, and it is taken to have no shared receive queues. */
static const struct strict_profile profiles[] = {
    /* name, inline, SGEs, READ SGEs, READ depth, region, copies inline, SRQ, ECE */
    {"mlx5", 512, 30, 30, 16, UINT64_MAX, true, true, true},
    {"bnxt_re", 96, 6, 6, 126, TIB / 2, true, true, false},
    {"irdma", 101, 13, 13, 8, 32 * TIB, true, false, false},
    {"irdma-gen1", 48, 3, 1, 63, 32 * TIB, true, false, false},
    {"mana", 512, 3, 1, 8, UINT64_MAX, false, false, false},
    {"strictest", 48, 3, 1, 8, TIB / 2, false, false, false},
};

static const struct strict_profile *chosen;

static void choose(void)
{
    const char *name = getenv("RKV_STRICT");
    if (!name || !*name)
        name = "strictest";
    for (size_t i = 0; i < RKV_COUNT(profiles); i++)
        if (strcmp(name, profiles[i].name) == 0)
            chosen = &profiles[i];
    if (!chosen)
        strict_fault(
            "RKV_STRICT is \"%s\", not mlx5, bnxt_re, irdma, irdma-gen1, mana or strictest", name);
}

const struct strict_profile *strict_profile(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    strict_must(pthread_once(&once, choose), "choose a profile");
    return chosen;
}
