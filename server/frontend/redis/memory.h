/* The heap that Redis clients' requests and replies take. Each client has a little of its own, and
 * draws the rest from --resp-memory. When that runs short, those who draw on it wait, and those who
 * hold the most without moving are cut off. Nobody is refused for what others hold. */
#ifndef RKV_SERVER_RESP_MEMORY_H
#define RKV_SERVER_RESP_MEMORY_H

#include <stdatomic.h>

#include "common/base/util.h"

#define RKV_RESP_OWN_BYTES (256 * RKV_KIB)

/* Any thread may use it. */
struct rkv_resp_memory {
    uint64_t shared_bytes_max;
    uint64_t request_bytes_max;  /* of one request, transaction or reply */
    uint64_t pipeline_bytes_max; /* of one client's waiting commands and unread replies */
    const char *request_setting; /* the flag that raises request_bytes_max, or NULL if none does */
    _Atomic uint64_t bytes;      /* all that clients hold */
    _Atomic uint64_t shared_bytes, borrowers; /* what is beyond their own, and how many have any */
    _Atomic uint64_t peak_bytes;              /* of shared_bytes, since the heap was last trimmed */
    atomic_bool scarce;
};

void rkv_resp_memory_init(struct rkv_resp_memory *memory, uint64_t shared_bytes_max,
                          uint64_t arena_bytes);

/* A client that held `before` now holds `after`. */
void rkv_resp_memory_count(struct rkv_resp_memory *memory, uint64_t before, uint64_t after);

/* Every tick. After a burst it gives the freed heap back to the kernel. */
void rkv_resp_memory_tick(struct rkv_resp_memory *memory);

/* While it is, no more is read from a client that has used up its own. */
static inline bool rkv_resp_memory_is_scarce(const struct rkv_resp_memory *memory)
{
    return atomic_load_explicit(&memory->scarce, memory_order_relaxed);
}

/* Whether there is enough to spend some on what is only useful. */
bool rkv_resp_memory_is_ample(const struct rkv_resp_memory *memory);

/* Whether others have taken it all, to a client that holds `bytes`. */
bool rkv_resp_memory_is_spent(const struct rkv_resp_memory *memory, uint64_t bytes);

/* Whether it is scarce, and a client that holds `bytes` is among those who make it so. */
bool rkv_resp_memory_blames(const struct rkv_resp_memory *memory, uint64_t bytes);

/* "the 64 MiB that one request may take (raise --memory)", for an error. */
struct rkv_limit_text {
    char text[96];
};
struct rkv_limit_text rkv_resp_request_limit(const struct rkv_resp_memory *memory);

#endif
