/* Watching keys. A watcher has a client of its own, and keeps a WATCH out to each shard whose last
 * page has been read. Whenever a shard's stream begins anew, the caller is owed RKV_EVENT_MISSED.
 */
#include <stdlib.h>

#include "client/api/client.h"

#define RETRY_NS (100 * RKV_NS_PER_MS)
#define INTERRUPT_CHECK_NS (50 * RKV_NS_PER_MS)
/* A caller that waits comes back this often. Any longer absence does not count against a server. */
#define LOOK_NS (500 * RKV_NS_PER_MS)

struct stream {
    struct rkv_op op;
    bool asking;       /* until the op is reaped */
    bool outdated;     /* it was asked by an earlier map, so its answer means nothing */
    bool starting;     /* by this map, it has neither answered nor failed */
    uint64_t pages;    /* the number of the last one; 0 after a failure */
    uint64_t retry_ns; /* after a failure */
    uint8_t *page;
    size_t page_bytes, page_done;
};

struct rkv_watcher {
    struct rkv_client *client;
    uint32_t epoch;
    unsigned count, next; /* of the streams */
    bool owes_missed;
    uint64_t looked_ns;
    enum rkv_status trouble; /* that the caller has yet to be told */
    struct rkv_error trouble_text;
    uint64_t quiet_until_ns; /* no further trouble is told before this */
    struct stream streams[RKV_SHARDS_MAX];
    struct rkv_bytes prefix;
    uint8_t prefix_space[RKV_KEY_BYTES_MAX];
};

/* ---- Pages */

/* The length of the event at `at`, or 0 if it is malformed. */
static size_t parse_event(struct rkv_bytes page, size_t at, struct rkv_event *event)
{
    struct rkv_watch_item item;
    if (page.size - at < sizeof item)
        return 0;
    const uint8_t *start = (const uint8_t *)page.data + at;
    memcpy(&item, start, sizeof item);
    if (item.kind < RKV_EVENT_STORED || item.kind > RKV_EVENT_FLUSHED ||
        (item.key_bytes == 0) != (item.kind == RKV_EVENT_FLUSHED) ||
        item.key_bytes > RKV_KEY_BYTES_MAX || item.key_bytes > page.size - at - sizeof item ||
        item.value_bytes > RKV_VALUE_BYTES_MAX)
        return 0;
    *event = (struct rkv_event){.kind = item.kind,
                                .key = {start + sizeof item, item.key_bytes},
                                .value_size = item.value_bytes,
                                .version = item.version,
                                .ttl_ms = item.ttl_ms};
    return sizeof item + item.key_bytes;
}

static enum rkv_status keep_page(struct stream *stream)
{
    struct rkv_bytes page = stream->op.result.value;
    uint64_t number = stream->op.result.version;
    bool is_sound = number == 1 ? page.size == 0 : number == stream->pages + 1;
    for (size_t at = 0, bytes; is_sound && at < page.size; at += bytes) {
        struct rkv_event event;
        bytes = parse_event(page, at, &event);
        is_sound = bytes > 0;
    }
    if (!is_sound)
        return rkv_fail(rkv_thread_error(), RKV_PROTOCOL,
                        "the server sent a malformed page of events");
    if (!stream->page && !(stream->page = malloc(RKV_WATCH_PAGE_BYTES_MAX)))
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a page of events");
    rkv_copy(stream->page, page);
    stream->page_bytes = page.size;
    stream->page_done = 0;
    stream->pages = number;
    return RKV_OK;
}

static bool is_starting(const struct rkv_watcher *watcher)
{
    for (unsigned i = 0; i < watcher->count; i++)
        if (watcher->streams[i].starting)
            return true;
    return false;
}

static bool take_event(struct rkv_watcher *watcher, struct rkv_event *event)
{
    /* One serves for all the shards of a new map, and no later event may overtake it. */
    if (watcher->owes_missed) {
        if (is_starting(watcher))
            return false;
        watcher->owes_missed = false;
        *event = (struct rkv_event){.kind = RKV_EVENT_MISSED};
        return true;
    }
    for (unsigned i = 0; i < watcher->count; i++) {
        struct stream *stream = &watcher->streams[(watcher->next + i) % watcher->count];
        if (stream->page_done == stream->page_bytes)
            continue;
        watcher->next = (unsigned)(stream - watcher->streams);
        stream->page_done += parse_event((struct rkv_bytes){stream->page, stream->page_bytes},
                                         stream->page_done, event);
        /* The caller cannot tell which keys were that shard's. */
        watcher->owes_missed = event->kind == RKV_EVENT_FLUSHED && watcher->count > 1;
        return true;
    }
    return false;
}

/* ---- Asking the shards */

/* Starts each stream again, by the router's present map. */
static void take_map(struct rkv_watcher *watcher)
{
    struct rkv_node *nodes[RKV_SHARDS_MAX];
    watcher->epoch = rkv_router_epoch(&watcher->client->router);
    watcher->count = rkv_router_owners(&watcher->client->router, nodes);
    watcher->trouble = RKV_OK;
    for (unsigned i = 0; i < RKV_SHARDS_MAX; i++) {
        struct stream *stream = &watcher->streams[i];
        stream->starting = true;
        stream->pages = stream->retry_ns = stream->page_bytes = stream->page_done = 0;
        stream->outdated = stream->asking;
        if (stream->asking)
            RKV_ASSERT(rkv_cancel(watcher->client, stream) == RKV_OK);
    }
}

static void follow_map(struct rkv_watcher *watcher)
{
    /* Cancelling moves the router on, perhaps to yet another map. */
    while (watcher->epoch != rkv_router_epoch(&watcher->client->router))
        take_map(watcher);
}

/* The cause is the thread's last error. */
static void note_failure(struct rkv_watcher *watcher, struct stream *stream, enum rkv_status status)
{
    uint64_t now_ns = rkv_now_ns();
    stream->starting = false;
    stream->pages = 0;
    stream->retry_ns = now_ns + RETRY_NS;
    if (watcher->trouble || now_ns < watcher->quiet_until_ns)
        return;
    watcher->trouble = status;
    watcher->trouble_text = *rkv_thread_error();
}

/* Also sets the client's alarm, for when this is next needed. */
static void ask(struct rkv_watcher *watcher, uint64_t now_ns)
{
    struct rkv_client *client = watcher->client;
    struct rkv_node *nodes[RKV_SHARDS_MAX];
    unsigned count = rkv_router_owners(&client->router, nodes);
    client->alarm_ns = now_ns + LOOK_NS;
    for (unsigned i = 0; i < count; i++) {
        struct stream *stream = &watcher->streams[i];
        if (stream->asking || stream->page_done < stream->page_bytes)
            continue;
        if (now_ns >= stream->retry_ns) {
            uint64_t patience_ms = (uint64_t)client->timeout_ms + RKV_WATCH_HOLD_MS;
            stream->op = (struct rkv_op){.value = watcher->prefix, .version = stream->pages};
            enum rkv_status status =
                rkv_submit_command(client, RKV_FRAME_WATCH, &stream->op, nodes[i],
                                   now_ns + patience_ms * RKV_NS_PER_MS, stream);
            stream->asking = status == RKV_OK;
            if (!stream->asking)
                note_failure(watcher, stream, status);
        }
        if (!stream->asking)
            client->alarm_ns = rkv_min(client->alarm_ns, stream->retry_ns);
    }
}

static void take_answer(struct rkv_watcher *watcher, struct stream *stream, enum rkv_status status)
{
    stream->asking = false;
    if (stream->outdated || watcher->epoch != rkv_router_epoch(&watcher->client->router)) {
        stream->outdated = false;
        return;
    }
    if (status == RKV_OK)
        status = keep_page(stream);
    if (status != RKV_OK) {
        note_failure(watcher, stream, status);
        return;
    }
    stream->starting = false;
    watcher->owes_missed |= stream->pages == 1;
}

static void excuse_absence(struct rkv_watcher *watcher, uint64_t now_ns)
{
    uint64_t away_ns = now_ns - watcher->looked_ns;
    RKV_LIST_EACH (link, &watcher->client->running)
        rkv_batch_of(link)->group.deadline_ns += away_ns - rkv_min(away_ns, LOOK_NS);
}

/* Takes the answers that have come, waiting for the first until `until_ns` at most. */
static enum rkv_status advance(struct rkv_watcher *watcher, uint64_t until_ns)
{
    struct rkv_client *client = watcher->client;
    uint64_t now_ns = rkv_now_ns();
    excuse_absence(watcher, now_ns);
    ask(watcher, now_ns);
    until_ns = rkv_min(until_ns, client->alarm_ns);
    if (client->interrupted)
        until_ns = rkv_min(until_ns, now_ns + INTERRUPT_CHECK_NS);
    uint64_t wait_ms = (until_ns - rkv_min(until_ns, now_ns) + RKV_NS_PER_MS - 1) / RKV_NS_PER_MS;
    bool waits = wait_ms > 0;
    /* One at a time, to have the cause of each failure. */
    for (size_t count = 1; count > 0; wait_ms = 0) {
        struct rkv_completion ended;
        RKV_ASSERT(rkv_reap(client, (uint32_t)wait_ms, &ended, 1, &count) == RKV_OK);
        if (count > 0)
            take_answer(watcher, ended.tag, ended.status);
    }
    follow_map(watcher);
    watcher->looked_ns = rkv_now_ns();
    ask(watcher, watcher->looked_ns);
    rkv_watch_update(client);
    if (waits && client->interrupted && client->interrupted(client->interrupted_context))
        return rkv_fail(rkv_thread_error(), RKV_CANCELLED, "the call was interrupted");
    return RKV_OK;
}

static enum rkv_status tell_trouble(struct rkv_watcher *watcher)
{
    enum rkv_status status = watcher->trouble;
    *rkv_thread_error() = watcher->trouble_text;
    watcher->trouble = RKV_OK;
    watcher->quiet_until_ns = rkv_deadline(watcher->client);
    return status;
}

/* ---- The public calls */

static enum rkv_status check_options(const struct rkv_watcher_options *options)
{
    struct rkv_error *error = rkv_thread_error();
    enum rkv_status status =
        rkv_check_struct(options, sizeof *options, "RKV_WATCHER_OPTIONS_INIT", error);
    if (status == RKV_OK && (options->prefix.size > RKV_KEY_BYTES_MAX ||
                             (options->prefix.size > 0 && !options->prefix.data)))
        return rkv_fail(error, RKV_INVALID, "the watcher's `prefix` is NULL, or over %d bytes",
                        RKV_KEY_BYTES_MAX);
    return status;
}

static enum rkv_status start(struct rkv_watcher *watcher)
{
    struct rkv_client *client = watcher->client;
    client->spin.limit_ns = 0;
    uint64_t deadline_ns = rkv_deadline(client);
    enum rkv_status status = rkv_await_owners(client, deadline_ns);
    if (status != RKV_OK)
        return status;
    watcher->looked_ns = rkv_now_ns();
    take_map(watcher);
    while (status == RKV_OK && !watcher->trouble && is_starting(watcher)) {
        status = advance(watcher, deadline_ns);
        for (unsigned i = 0; status == RKV_OK && i < watcher->count; i++) {
            struct rkv_node *nodes[RKV_SHARDS_MAX];
            if (watcher->looked_ns >= deadline_ns && watcher->streams[i].starting &&
                i < rkv_router_owners(&client->router, nodes))
                status = rkv_router_explain_timeout(&client->router, nodes[i], client->timeout_ms,
                                                    rkv_thread_error());
        }
    }
    watcher->owes_missed = false;
    return status == RKV_OK && watcher->trouble ? tell_trouble(watcher) : status;
}

enum rkv_status rkv_watcher_open(const char *url, const struct rkv_options *connection,
                                 const struct rkv_watcher_options *options,
                                 struct rkv_watcher **watcher)
{
    static const struct rkv_watcher_options defaults = RKV_WATCHER_OPTIONS_INIT;
    if (!url || !watcher)
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "rkv_watcher_open() needs a URL and a result");
    options = options ? options : &defaults;
    enum rkv_status status = check_options(options);
    if (status != RKV_OK)
        return status;
    struct rkv_watcher *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a watcher");
    rkv_copy(made->prefix_space, options->prefix);
    made->prefix = (struct rkv_bytes){made->prefix_space, options->prefix.size};
    status = rkv_connect(url, connection, &made->client);
    if (status == RKV_OK)
        status = start(made);
    if (status == RKV_OK)
        *watcher = made;
    else
        rkv_watcher_close(made);
    return status;
}

enum rkv_status rkv_watcher_next(struct rkv_watcher *watcher, uint32_t wait_ms,
                                 struct rkv_event *event)
{
    if (!watcher || !event)
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "rkv_watcher_next() needs a watcher and an event");
    if (!rkv_usable(watcher->client))
        return rkv_refuse_client(watcher->client);
    for (uint64_t until_ns = 0; !take_event(watcher, event);) {
        if (watcher->trouble)
            return tell_trouble(watcher);
        if (until_ns && watcher->looked_ns >= until_ns)
            return RKV_NOT_FOUND;
        if (!until_ns)
            until_ns = rkv_now_ns() + wait_ms * RKV_NS_PER_MS;
        enum rkv_status status = advance(watcher, until_ns);
        if (status != RKV_OK)
            return status;
    }
    return RKV_OK;
}

int rkv_watcher_descriptor(struct rkv_watcher *watcher)
{
    return rkv_descriptor(watcher ? watcher->client : NULL);
}

void rkv_watcher_close(struct rkv_watcher *watcher)
{
    if (!watcher)
        return;
    rkv_close(watcher->client);
    for (unsigned i = 0; i < RKV_SHARDS_MAX; i++)
        free(watcher->streams[i].page);
    free(watcher);
}
