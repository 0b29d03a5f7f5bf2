#include "client/tools/kvbench/trace.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client/tools/shared/json_line.h"
#include "client/tools/shared/lines.h"
#include "common/base/list.h"
#include "common/base/util.h"

#define ACCESSES_MAX ((size_t)1 << 28)

/* Tools that pass JSON through floats or text write 5.0 or "5". A float of 2^53 or more has lost
 * digits, and may stand for several blocks. */
static bool take_id(const json_t *field, uint64_t *id)
{
    if (json_is_string(field))
        return rkv_parse_count(json_string_value(field), id);
    if (json_is_integer(field)) {
        *id = (uint64_t)json_integer_value(field);
        return true;
    }
    double real = json_real_value(field);
    if (!json_is_real(field) || real <= -0x1p53 || real >= 0x1p53)
        return false;
    *id = (uint64_t)(int64_t)real;
    return real == (double)(int64_t)real;
}

static enum rkv_status append_ids(struct rkv_trace *trace, size_t *capacity, const json_t *ids,
                                  struct rkv_error *error)
{
    if (!json_is_array(ids))
        return rkv_fail(error, RKV_INVALID, "there is no \"hash_ids\" array");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        uint64_t id;
        if (!take_id(json_array_get(ids, i), &id))
            return rkv_fail(error, RKV_INVALID, "\"hash_ids\" must hold only integers");
        if (trace->count == ACCESSES_MAX)
            return rkv_fail(error, RKV_TOO_LARGE, "a trace may have %zu accesses", ACCESSES_MAX);
        if (trace->count == *capacity) {
            *capacity = rkv_max(2 * *capacity, 4096);
            uint64_t *larger = reallocarray(trace->accesses, *capacity, sizeof *larger);
            trace->accesses = larger ? larger : trace->accesses;
            bool *starts = larger ? reallocarray(trace->starts, *capacity, sizeof *starts) : NULL;
            if (!starts)
                return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
            trace->starts = starts;
        }
        trace->starts[trace->count] = i == 0;
        trace->accesses[trace->count++] = id;
    }
    return RKV_OK;
}

static enum rkv_status read_requests(struct rkv_lines *lines, struct rkv_trace *trace,
                                     struct rkv_error *error)
{
    size_t capacity = 0;
    struct rkv_word line;
    enum rkv_status status;
    while ((status = rkv_lines_next(lines, &line, error)) == RKV_OK) {
        if (rkv_line_is_blank(line))
            continue;
        json_t *request = rkv_json_line_parse(line, error);
        status = request ? append_ids(trace, &capacity, json_object_get(request, "hash_ids"), error)
                         : RKV_INVALID;
        json_decref(request);
        if (status != RKV_OK)
            break;
    }
    if (status == RKV_NOT_FOUND)
        return RKV_OK;
    return rkv_fail_within(error, status, "%s, line %" PRIu64, lines->name, lines->number);
}

static int compare_ids(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* Replaces each id, which may be any hash, by its rank among the ids. */
static enum rkv_status number_blocks(struct rkv_trace *trace, struct rkv_error *error)
{
    if (!trace->count)
        return rkv_fail(error, RKV_INVALID, "the trace has no blocks");
    uint64_t *ids = calloc(trace->count, sizeof *ids);
    if (!ids)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    memcpy(ids, trace->accesses, trace->count * sizeof *ids);
    qsort(ids, trace->count, sizeof *ids, compare_ids);
    for (size_t i = 0; i < trace->count; i++)
        if (!trace->blocks || ids[i] != ids[trace->blocks - 1])
            ids[trace->blocks++] = ids[i];
    for (size_t i = 0; i < trace->count; i++) {
        const uint64_t *found =
            bsearch(&trace->accesses[i], ids, trace->blocks, sizeof *ids, compare_ids);
        trace->accesses[i] = (uint64_t)(found - ids);
    }
    free(ids);
    return RKV_OK;
}

enum rkv_status rkv_trace_read(const char *path, struct rkv_trace *trace, struct rkv_error *error)
{
    *trace = (struct rkv_trace){0};
    struct rkv_lines lines;
    enum rkv_status status = rkv_lines_open(&lines, path, error);
    if (status != RKV_OK)
        return status;
    status = read_requests(&lines, trace, error);
    rkv_lines_close(&lines);
    return status == RKV_OK ? number_blocks(trace, error) : status;
}

enum rkv_status rkv_trace_lru_hits(const struct rkv_trace *trace, uint64_t capacity,
                                   struct rkv_trace_hits *hits, struct rkv_error *error)
{
    struct rkv_list cached, *blocks = calloc(trace->blocks, sizeof *blocks);
    if (!blocks)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    rkv_list_init(&cached);
    *hits = (struct rkv_trace_hits){0};
    for (size_t i = 0; i < trace->count; i++) {
        struct rkv_list *block = &blocks[trace->accesses[i]];
        if (!block->next)
            rkv_list_init(block);
        bool hit = !rkv_list_empty(block);
        rkv_trace_count(hits, trace->starts[i], hit);
        rkv_list_remove(block);
        rkv_list_append(&cached, block);
        uint64_t misses = i + 1 - hits->all;
        if (!hit && misses > capacity)
            rkv_list_take(&cached);
    }
    free(blocks);
    return RKV_OK;
}
