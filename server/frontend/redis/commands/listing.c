/* KEYS, SCAN, DBSIZE and RANDOMKEY: walks over all keys, a page at a time, with the worker free in
 * between. With a disk the pages come from there, so they cover the keys that are not in memory. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/frontend/redis/databases.h"

#define PAGE_KEYS 4096
#define RANDOM_PAGE_KEYS 256
#define SCAN_COUNT 10
#define SLICE_NS RKV_NS_PER_MS
#define KEYS_BETWEEN_CLOCKS 16

/* ---- The disk resumes from a key, and clients want a number, so the latest are kept here. */

#define CURSORS 65536

struct scan_cursor {
    uint64_t number;
    size_t bytes;
    uint8_t key[];
};

struct rkv_cursors {
    pthread_mutex_t mutex;
    uint64_t last;           /* under 2^53, which JavaScript can hold */
    _Atomic uint64_t random; /* where RANDOMKEY goes on */
    struct scan_cursor *kept[CURSORS];
};

struct rkv_cursors *rkv_cursors_open(uint64_t seed)
{
    struct rkv_cursors *cursors = calloc(1, sizeof *cursors);
    if (cursors) {
        cursors->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        cursors->last = seed >> 14;
    }
    return cursors;
}

void rkv_cursors_close(struct rkv_cursors *cursors)
{
    for (size_t i = 0; cursors && i < CURSORS; i++)
        free(cursors->kept[i]);
    free(cursors);
}

struct listing {
    struct rkv_scan_page page;
    enum kind {
        KEYS,
        SCAN,
        DBSIZE,
        RANDOMKEY,
    } kind;
    enum {
        BEFORE_FIRST_PAGE,
        BETWEEN_PAGES,
        AWAITING_PAGE,
        SIFTING,
    } stage;
    uint64_t cursor, wanted, found;
    bool from_start; /* RANDOMKEY has looked from there */
    uint32_t id;     /* of its namespace */
    uint8_t pattern[RKV_PATTERN_BYTES_MAX];
    struct rkv_stored_key from, before;
    size_t pattern_bytes;
    unsigned other_types; /* a bit for each that SCAN leaves out */

    /* The page's keys, each after its length. They are matched later, with no lock held. */
    uint8_t *keys;
    size_t key_count, used, capacity, sifted;
    bool lacks_memory;
};

/* With no disk, the engine's cursor is a position in the index: a number already. A number that is
 * not known starts the walk again, which repeats keys and misses none. */
static void resume(const struct rkv_resp *resp, uint64_t number, struct rkv_scan_page *page)
{
    struct rkv_cursors *cursors = resp->cursors;
    uint32_t position = (uint32_t)number;
    page->cursor_bytes = 0;
    if (!resp->service->disk) {
        memcpy(page->cursor, &position, sizeof position);
        page->cursor_bytes = number && number < RKV_WALK_END ? sizeof position : 0;
        return;
    }
    rkv_lock(&cursors->mutex);
    const struct scan_cursor *cursor = cursors->kept[number % CURSORS];
    if (cursor && cursor->number == number) {
        memcpy(page->cursor, cursor->key, cursor->bytes);
        page->cursor_bytes = cursor->bytes;
    }
    rkv_unlock(&cursors->mutex);
}

static bool suspend(const struct rkv_resp *resp, const struct rkv_scan_page *page, uint64_t *number)
{
    struct rkv_cursors *cursors = resp->cursors;
    uint32_t position = 0;
    if (!resp->service->disk || !page->cursor_bytes) {
        memcpy(&position, page->cursor, page->cursor_bytes);
        *number = position;
        return true;
    }
    struct scan_cursor *cursor = malloc(sizeof *cursor + page->cursor_bytes);
    if (!cursor)
        return false;
    cursor->bytes = page->cursor_bytes;
    memcpy(cursor->key, page->cursor, cursor->bytes);
    rkv_lock(&cursors->mutex);
    *number = cursor->number = ++cursors->last;
    free(cursors->kept[*number % CURSORS]);
    cursors->kept[*number % CURSORS] = cursor;
    rkv_unlock(&cursors->mutex);
    return true;
}

/* ---- Pages */

static bool add_key(struct rkv_scan_page *page, const struct rkv_disk_item *item)
{
    struct listing *listing = RKV_CONTAINER(page, struct listing, page);
    struct rkv_bytes key = rkv_key_shown(item->key);
    uint16_t bytes = (uint16_t)key.size;
    if (listing->kind == DBSIZE || listing->other_types >> item->type & 1)
        return ++listing->key_count < listing->wanted;
    if (listing->used + sizeof bytes + bytes > listing->capacity) {
        size_t capacity = 2 * listing->capacity + 4 * RKV_KIB;
        uint8_t *keys = realloc(listing->keys, capacity);
        listing->lacks_memory |= !keys;
        if (!keys)
            return false;
        listing->keys = keys;
        listing->capacity = capacity;
    }
    memcpy(listing->keys + listing->used, &bytes, sizeof bytes);
    rkv_copy(listing->keys + listing->used + sizeof bytes, key);
    listing->used += sizeof bytes + bytes;
    return ++listing->key_count < listing->wanted;
}

static struct rkv_bytes next_key(struct listing *listing)
{
    uint16_t bytes;
    memcpy(&bytes, listing->keys + listing->sifted, sizeof bytes);
    listing->sifted += sizeof bytes + bytes;
    return (struct rkv_bytes){listing->keys + listing->sifted - bytes, bytes};
}

static enum rkv_step start_page(struct rkv_resp_call *call)
{
    struct listing *listing = call->memory;
    struct rkv_request *request = &call->transaction.request;
    rkv_resp_call_renew(call, RKV_REQUEST_SCAN);
    request->page = &listing->page;
    listing->key_count = listing->used = listing->sifted = 0;
    listing->from_start |= !listing->page.cursor_bytes;
    listing->stage = AWAITING_PAGE;
    return rkv_request_step(request);
}

/* Returns false if the time ran out first. */
static bool sift(struct rkv_resp_call *call, uint64_t until_ns)
{
    struct listing *listing = call->memory;
    struct rkv_bytes pattern = {listing->pattern, listing->pattern_bytes};
    if (listing->kind == DBSIZE) {
        listing->found += listing->key_count;
    } else if (listing->kind == RANDOMKEY && listing->key_count) {
        uint64_t now_ns = rkv_now_ns();
        struct rkv_bytes noise = {&now_ns, sizeof now_ns};
        for (uint64_t i =
                 rkv_engine_hash(call->client->base.context->engine, noise) % listing->key_count;
             i--;)
            next_key(listing);
        rkv_reply_bulk(&call->reply, next_key(listing));
        listing->found = 1;
    } else {
        for (unsigned i = 1; listing->sifted < listing->used; i++) {
            if (i % KEYS_BETWEEN_CLOCKS == 0 && rkv_now_ns() > until_ns)
                return false;
            struct rkv_bytes key = next_key(listing);
            if (!rkv_glob_matches(pattern, key))
                continue;
            rkv_reply_bulk(&call->reply, key);
            listing->found++;
        }
    }
    return true;
}

static bool is_over(const struct listing *listing)
{
    bool at_end = !listing->page.cursor_bytes;
    if (listing->kind == RANDOMKEY)
        return listing->found || (at_end && listing->from_start);
    return at_end || listing->kind == SCAN;
}

static enum rkv_step end(struct rkv_resp_call *call)
{
    struct listing *listing = call->memory;
    struct rkv_request *request = &call->transaction.request;
    const struct rkv_resp *resp = call->client->resp;
    if (listing->lacks_memory || !suspend(resp, &listing->page, &listing->cursor))
        request->status = rkv_fail_no_memory(&request->error);
    else if (call->reply.failed)
        request->status = rkv_fail(&request->error, RKV_TOO_LARGE, "the keys are over %s; use SCAN",
                                   rkv_resp_request_limit(&resp->memory).text);
    else if (listing->kind == RANDOMKEY)
        resp->cursors->random = listing->cursor;
    return RKV_STEP_DONE;
}

static bool needs_no_walk(const struct rkv_resp_client *client, struct listing *listing)
{
    struct rkv_engine *engine = client->base.context->engine;
    struct rkv_namespace_tally tally;
    /* If it is not serving, the walk says why. */
    if (rkv_route_check_serving(client->base.service, (struct rkv_bytes){0}, NULL) != RKV_OK)
        return false;
    if (rkv_database_is_unused(engine, listing->id))
        return true;
    if (listing->kind != DBSIZE || !rkv_database_count(engine, listing->id, &tally))
        return false;
    listing->found = tally.keys;
    return true;
}

static enum rkv_step step(struct rkv_resp_call *call)
{
    struct listing *listing = call->memory;
    struct rkv_resp_client *client = call->client;
    struct rkv_request *request = &call->transaction.request;
    uint64_t until_ns = rkv_now_ns() + SLICE_NS;
    if (rkv_client_is_draining(client) && !rkv_client_is_awaited(client) &&
        listing->stage != AWAITING_PAGE) {
        request->status = rkv_fail(&request->error, RKV_UNAVAILABLE, RKV_SHUTTING_DOWN);
        return RKV_STEP_DONE;
    }
    if (listing->kind == KEYS && rkv_resp_call_awaits_heap(call))
        return RKV_STEP_BUSY;
    /* It pauses by saying that it is busy, which is no reason to give up. */
    call->busy_since_tick = 0;
    if (listing->stage == BEFORE_FIRST_PAGE) {
        /* A walk does not see writes that are still waiting for the log. */
        if (client->call_count && client->calls.next != &call->node)
            return RKV_STEP_BUSY;
        if (needs_no_walk(client, listing))
            return RKV_STEP_DONE;
        listing->stage = BETWEEN_PAGES;
    }
    do {
        if (listing->stage != SIFTING) {
            enum rkv_step step =
                listing->stage == BETWEEN_PAGES ? start_page(call) : rkv_request_step(request);
            if (step != RKV_STEP_DONE || request->status != RKV_OK)
                return step;
            listing->stage = SIFTING;
        }
        if (!sift(call, until_ns))
            break;
        if (is_over(listing) || listing->lacks_memory || call->reply.failed)
            return end(call);
        listing->stage = BETWEEN_PAGES;
    } while (rkv_now_ns() < until_ns);
    return RKV_STEP_BUSY;
}

static void answer(struct rkv_resp_call *call, struct rkv_output *out)
{
    const struct listing *listing = call->memory;
    char digits[RKV_INTEGER_BYTES + 1];
    if (listing->kind == SCAN) {
        rkv_format(digits, sizeof digits, "%" PRIu64, listing->cursor);
        rkv_reply_array(out, 2);
        rkv_reply_text(out, digits);
    }
    if (listing->kind == DBSIZE)
        rkv_reply_integer(out, (int64_t)listing->found);
    else if (listing->kind != RANDOMKEY)
        rkv_reply_array(out, listing->found);
    else if (!listing->found)
        rkv_reply_null(out);
    rkv_output_take(out, &call->reply);
}

static void release(void *memory)
{
    free(((struct listing *)memory)->keys);
    free(memory);
}

/* Only the keys that start as the pattern does are visited, which spares the disk the others. */
static void set_pattern(struct listing *listing, struct rkv_bytes pattern)
{
    rkv_copy(listing->pattern, pattern);
    listing->pattern_bytes = pattern.size;
    struct rkv_bytes prefix = rkv_glob_prefix((struct rkv_bytes){listing->pattern, pattern.size});
    prefix.size = rkv_min(prefix.size, RKV_NAMESPACE_KEY_BYTES_MAX);
    if (listing->id)
        prefix = rkv_key_store(listing->id, prefix, &listing->from);
    rkv_copy(listing->before.bytes, prefix);
    size_t bytes = prefix.size;
    while (bytes && ++listing->before.bytes[bytes - 1] == 0)
        bytes--;
    listing->page.from = prefix;
    listing->page.before = (struct rkv_bytes){listing->before.bytes, bytes};
    listing->page.with_marked = listing->id;
}

struct query {
    enum kind kind;
    uint64_t cursor, page_keys;
    struct rkv_bytes pattern;
    unsigned other_types;
};

static void start(struct rkv_command *command, struct query query)
{
    struct rkv_resp_client *client = command->client;
    if (query.pattern.size > RKV_PATTERN_BYTES_MAX) {
        rkv_reply_error(command->out, "ERR a pattern may have at most %d bytes",
                        RKV_PATTERN_BYTES_MAX);
        return;
    }
    uint32_t id;
    if (!rkv_command_find_database(command, command->database, &id))
        return;
    struct rkv_resp_call *call =
        rkv_resp_call_open(client, RKV_REQUEST_SCAN, (struct rkv_bytes){0});
    if (!call)
        return;
    struct listing *listing = call->memory = calloc(1, sizeof *listing);
    if (!listing) {
        rkv_resp_call_fail(call, rkv_fail_no_memory(&call->transaction.request.error));
        return;
    }
    listing->kind = query.kind;
    listing->id = id;
    listing->wanted = query.page_keys;
    listing->other_types = query.other_types;
    listing->page.any_order = true;
    listing->page.add = add_key;
    set_pattern(listing, query.pattern);
    resume(client->resp, query.cursor, &listing->page);
    call->outlasts_swaps = true;
    call->release = release;
    call->step = step;
    call->answer = answer;
    call->reply.heap_bytes_max = rkv_client_allowance(client);
    rkv_resp_call_start(call);
}

void rkv_run_keys(struct rkv_command *command)
{
    start(command,
          (struct query){.kind = KEYS, .page_keys = PAGE_KEYS, .pattern = command->words[1]});
}

void rkv_run_dbsize(struct rkv_command *command)
{
    start(command, (struct query){.kind = DBSIZE, .page_keys = PAGE_KEYS});
}

/* One of a page of keys, and each time of the next page, so that every key has its chance. */
void rkv_run_randomkey(struct rkv_command *command)
{
    start(command, (struct query){.kind = RANDOMKEY,
                                  .cursor = command->client->resp->cursors->random,
                                  .page_keys = RANDOM_PAGE_KEYS});
}

static bool read_cursor(struct rkv_bytes word, uint64_t *cursor)
{
    char text[RKV_INTEGER_BYTES + 1];
    return word.size < sizeof text &&
           rkv_format(text, sizeof text, "%.*s", RKV_QUOTED(word)) == word.size &&
           rkv_parse_count(text, cursor);
}

static unsigned types_other_than(struct rkv_bytes name)
{
    return (rkv_word_is(name, "string") ? 0 : 1U << RKV_TYPE_STRING) |
           (rkv_word_is(name, "hash") ? 0 : 1U << RKV_TYPE_HASH);
}

void rkv_run_scan(struct rkv_command *command)
{
    struct query query = {.kind = SCAN, .pattern = rkv_word("*")};
    int64_t count = SCAN_COUNT;
    if (!read_cursor(command->words[1], &query.cursor)) {
        rkv_reply_error(command->out, "ERR invalid cursor");
        return;
    }
    for (size_t i = 2; i < command->count && count > 0; i += 2) {
        struct rkv_bytes name = i + 1 < command->count ? command->words[i] : rkv_word("");
        if (rkv_word_is(name, "match"))
            query.pattern = command->words[i + 1];
        else if (rkv_word_is(name, "type"))
            query.other_types = types_other_than(command->words[i + 1]);
        else if (!rkv_word_is(name, "count"))
            count = 0;
        else if (!rkv_command_integer(command, i + 1, &count))
            return;
    }
    query.page_keys = rkv_min((uint64_t)count, PAGE_KEYS);
    if (count > 0)
        start(command, query);
    else
        rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
}
