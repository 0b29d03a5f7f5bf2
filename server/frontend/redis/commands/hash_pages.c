/* HSCAN and HRANDFIELD, which take a run of a hash's fields from some position on. */
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/frontend/redis/commands/hash.h"

#define SCAN_COUNT 10

/* Fields are drawn from a run that begins at a random place, of this many for each that is wanted.
 * A field's own chance would otherwise go by the gap before it in the trie. */
#define RUN_FIELDS_PER_DRAW 32

struct field_run {
    struct rkv_hash_entry *entries;
    size_t count, capacity;
    size_t wanted;
    bool ends_between; /* not among fields of one position, from which no walk could go on */
    uint64_t position; /* of the last that it took, or of the first that it did not */
};

static enum rkv_status take_entry(void *context, const struct rkv_hash_entry *entry,
                                  uint64_t position)
{
    struct field_run *run = context;
    bool is_full = run->count >= run->wanted && (!run->ends_between || position != run->position);
    run->position = position;
    if (is_full)
        return RKV_CANCELLED;
    if (run->count == run->capacity) {
        size_t capacity = 2 * run->capacity + 64;
        struct rkv_hash_entry *larger = reallocarray(run->entries, capacity, sizeof *larger);
        if (!larger)
            return RKV_NO_RESOURCES;
        run->entries = larger;
        run->capacity = capacity;
    }
    run->entries[run->count++] = *entry;
    return RKV_OK;
}

/* Adds to the run, and returns whether the hash has more. */
static bool extend(struct rkv_command *command, const struct rkv_hash *hash, uint64_t from,
                   struct field_run *run)
{
    enum rkv_status status = rkv_hash_walk(hash, from, take_entry, run);
    command->out->failed |= status != RKV_OK && status != RKV_CANCELLED;
    return status == RKV_CANCELLED;
}

/* ---- HSCAN */

static bool read_cursor(struct rkv_command *command, uint64_t *cursor)
{
    char text[32] = "", *end;
    struct rkv_bytes word = command->words[2];
    rkv_copy(text, (struct rkv_bytes){word.data, rkv_min(word.size, sizeof text - 1)});
    errno = 0;
    *cursor = strtoull(text, &end, 10);
    if (!isspace((unsigned char)*text) && end == text + word.size && !errno)
        return true;
    rkv_reply_error(command->out, "ERR invalid cursor");
    return false;
}

static bool read_scan_options(struct rkv_command *command, const struct rkv_bytes **pattern,
                              int64_t *count)
{
    for (size_t i = 3; i < command->count; i += 2) {
        bool has_value = i + 1 < command->count;
        if (has_value && rkv_word_is(command->words[i], "match")) {
            *pattern = &command->words[i + 1];
            continue;
        }
        bool counts = has_value && rkv_word_is(command->words[i], "count");
        if (counts && !rkv_command_integer(command, i + 1, count))
            return false;
        if (!counts || *count < 1) {
            rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
            return false;
        }
    }
    if (!*pattern || (*pattern)->size <= RKV_PATTERN_BYTES_MAX)
        return true;
    rkv_reply_error(command->out, "ERR a pattern may have at most %d bytes", RKV_PATTERN_BYTES_MAX);
    return false;
}

static void keep_matches(const struct rkv_hash *hash, struct rkv_bytes pattern,
                         struct field_run *run)
{
    uint8_t spare[RKV_FIELD_NAME_BYTES_MAX];
    size_t kept = 0;
    for (size_t i = 0; i < run->count; i++) {
        struct rkv_hash_entry entry = run->entries[i];
        struct rkv_bytes name;
        if (rkv_hash_gather(hash, entry.name, entry.value, spare, &name) == RKV_OK &&
            rkv_glob_matches(pattern, name))
            run->entries[kept++] = entry;
    }
    run->count = kept;
}

void rkv_run_hscan(struct rkv_command *command)
{
    struct rkv_hash_view view;
    const struct rkv_bytes *pattern = NULL;
    uint64_t cursor;
    int64_t count = SCAN_COUNT;
    if (!read_cursor(command, &cursor) || !rkv_view_open(command, &view) ||
        (view.value && !read_scan_options(command, &pattern, &count)))
        return;
    /* A flat hash's fields all have one position, and so come at once. */
    struct field_run run = {.wanted = (size_t)count, .ends_between = true};
    bool has_more = extend(command, &view.hash, cursor, &run);
    if (pattern && !rkv_word_is(*pattern, "*"))
        keep_matches(&view.hash, *pattern, &run);
    char next[RKV_INTEGER_BYTES];
    rkv_reply_array(command->out, 2);
    rkv_reply_bulk(
        command->out,
        (struct rkv_bytes){next, rkv_format_integer(has_more ? (int64_t)run.position : 0, next)});
    rkv_reply_array(command->out, 2 * run.count);
    for (size_t i = 0; i < run.count; i++) {
        rkv_reply_part(command, &view, run.entries[i].name, run.entries[i].value);
        rkv_reply_part(command, &view, run.entries[i].value, run.entries[i].end);
    }
    free(run.entries);
}

/* ---- HRANDFIELD */

static uint64_t draw(uint64_t *state)
{
    ++*state;
    return rkv_checksum(state, sizeof *state, 0);
}

static bool read_draws(struct rkv_command *command, int64_t *draws)
{
    if (!rkv_command_integer(command, 2, draws))
        return false;
    if (*draws == INT64_MIN)
        rkv_reply_error(command->out,
                        "ERR value is out of range, value must between %" PRId64 " and %" PRId64,
                        -INT64_MAX, INT64_MAX);
    else if (command->count > 4 ||
             (command->count == 4 && !rkv_word_is(command->words[3], "withvalues")))
        rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
    else if (command->count == 4 && llabs(*draws) > INT64_MAX / 2)
        rkv_reply_error(command->out, "ERR value is out of range");
    else
        return true;
    return false;
}

static void reply_drawn(struct rkv_command *command, const struct rkv_hash_view *view,
                        struct rkv_hash_entry entry)
{
    bool with_value = command->count == 4;
    if (with_value && command->out->resp3)
        rkv_reply_array(command->out, 2);
    rkv_reply_part(command, view, entry.name, entry.value);
    if (with_value)
        rkv_reply_part(command, view, entry.value, entry.end);
}

void rkv_run_hrandfield(struct rkv_command *command)
{
    struct rkv_output *out = command->out;
    struct rkv_hash_view view;
    int64_t asked = 1;
    if ((command->count > 2 && !read_draws(command, &asked)) || !rkv_view_open(command, &view))
        return;
    uint64_t fields = view.hash.top.count, random = rkv_now_ns();
    /* A negative count allows repeats. */
    uint64_t draws = asked < 0 && fields ? (uint64_t)-asked : rkv_min((uint64_t)asked, fields);
    if (command->count > 2)
        rkv_reply_array(out, command->count == 4 && !out->resp3 ? 2 * draws : draws);
    else if (!fields)
        rkv_reply_null(out);
    struct field_run run = {.wanted = fields};
    if (view.hash.indexed)
        run.wanted = rkv_min(rkv_min(draws, fields) * RUN_FIELDS_PER_DRAW, fields);
    if (!extend(command, &view.hash, draw(&random) >> 16, &run) && run.count < run.wanted)
        (void)extend(command, &view.hash, 0, &run);
    bool takes_all = asked > 0 && draws == fields;
    for (uint64_t i = 0; i < draws && run.count && !out->failed; i++) {
        size_t chosen = takes_all ? i : draw(&random) % run.count;
        reply_drawn(command, &view, run.entries[chosen]);
        if (asked > 0 && !takes_all)
            run.entries[chosen] = run.entries[--run.count];
    }
    free(run.entries);
}
