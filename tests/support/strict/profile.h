/* The limits of the adapter that $RKV_STRICT names. */
#ifndef RKV_TESTS_STRICT_PROFILE_H
#define RKV_TESTS_STRICT_PROFILE_H

#include <stdbool.h>
#include <stdint.h>

struct strict_profile {
    const char *name;
    uint32_t inline_bytes;
    uint32_t sges, read_sges; /* max_sge and max_sge_rd */
    uint32_t read_depth;      /* in either direction */
    uint64_t region_bytes;
    bool copies_inline; /* if not, an inline buffer is like any other */
    bool has_srq, has_ece;
};

/* "strictest" if the variable is unset or empty. An unknown name ends the process. */
const struct strict_profile *strict_profile(void);

#endif
