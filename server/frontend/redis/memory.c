#include "server/frontend/redis/memory.h"

#include <malloc.h>

#include "common/base/text.h"

#define REQUEST_BYTES_MIN (64 * RKV_MIB)
#define REQUEST_BYTES_MAX (RKV_GIB + 64 * RKV_MIB) /* the longest value, and a copy of it */

/* In eighths of the shared heap. One request or one pipeline does not make it scarce, and what is
 * left when it is serves the commands of the clients that keep up. */
#define AMPLE_BELOW 2
#define PIPELINE_SHARE 4
#define REQUEST_SHARE 5
#define SCARCE_UNTIL 5
#define SCARCE_FROM 6

#define BURST_BYTES (32 * RKV_MIB)

static uint64_t eighths(const struct rkv_resp_memory *memory, unsigned count)
{
    return memory->shared_bytes_max / 8 * count;
}

static uint64_t borrowed(uint64_t bytes)
{
    return bytes - rkv_min(bytes, RKV_RESP_OWN_BYTES);
}

void rkv_resp_memory_init(struct rkv_resp_memory *memory, uint64_t shared_bytes_max,
                          uint64_t arena_bytes)
{
    *memory = (struct rkv_resp_memory){.shared_bytes_max = shared_bytes_max};
    uint64_t wanted = rkv_min(rkv_max(arena_bytes, REQUEST_BYTES_MIN), REQUEST_BYTES_MAX);
    memory->request_bytes_max = rkv_min(wanted, eighths(memory, REQUEST_SHARE));
    memory->pipeline_bytes_max = eighths(memory, PIPELINE_SHARE);
    memory->request_setting = memory->request_bytes_max < wanted ? "--resp-memory"
                              : wanted < REQUEST_BYTES_MAX       ? "--memory"
                                                                 : NULL;
}

static void review(struct rkv_resp_memory *memory)
{
    bool was = memory->scarce;
    bool is = memory->shared_bytes > eighths(memory, was ? SCARCE_UNTIL : SCARCE_FROM);
    if (is != was)
        memory->scarce = is;
}

void rkv_resp_memory_count(struct rkv_resp_memory *memory, uint64_t before, uint64_t after)
{
    memory->bytes += after - before;
    if (borrowed(after) == borrowed(before))
        return;
    memory->shared_bytes += borrowed(after) - borrowed(before);
    memory->borrowers += (uint64_t)(borrowed(after) > 0) - (uint64_t)(borrowed(before) > 0);
    if (memory->shared_bytes > memory->peak_bytes)
        memory->peak_bytes = memory->shared_bytes;
    review(memory);
}

void rkv_resp_memory_tick(struct rkv_resp_memory *memory)
{
    review(memory); /* counts that race may have left it wrong */
    uint64_t peak_bytes = memory->peak_bytes, bytes = memory->shared_bytes;
    if (peak_bytes >= BURST_BYTES && bytes < peak_bytes / 8 &&
        atomic_compare_exchange_strong(&memory->peak_bytes, &peak_bytes, bytes))
        (void)malloc_trim(0); /* it only says whether there was any to give */
}

bool rkv_resp_memory_is_ample(const struct rkv_resp_memory *memory)
{
    return memory->shared_bytes < eighths(memory, AMPLE_BELOW);
}

bool rkv_resp_memory_is_spent(const struct rkv_resp_memory *memory, uint64_t bytes)
{
    return memory->shared_bytes > memory->shared_bytes_max + borrowed(bytes);
}

/* At least half the mean, so the largest always is. */
bool rkv_resp_memory_blames(const struct rkv_resp_memory *memory, uint64_t bytes)
{
    return memory->scarce && borrowed(bytes) &&
           2 * borrowed(bytes) * memory->borrowers >= memory->shared_bytes;
}

struct rkv_limit_text rkv_resp_request_limit(const struct rkv_resp_memory *memory)
{
    struct rkv_limit_text limit;
    size_t used = rkv_format(limit.text, sizeof limit.text, "the %s that one request may take",
                             rkv_size_text(memory->request_bytes_max).text);
    if (memory->request_setting)
        rkv_format(limit.text + used, sizeof limit.text - used, " (raise %s)",
                   memory->request_setting);
    return limit;
}
