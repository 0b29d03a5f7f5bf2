/* Printing changes of keys as they happen. */
#include "client/tools/kvctl/command.h"

static void print_event(struct rkv_ctl *ctl, const struct rkv_event *event)
{
    static const char *const names[] = {
        [RKV_EVENT_STORED] = "stored",   [RKV_EVENT_DELETED] = "deleted",
        [RKV_EVENT_EXPIRED] = "expired", [RKV_EVENT_EVICTED] = "evicted",
        [RKV_EVENT_FLUSHED] = "flushed", [RKV_EVENT_MISSED] = "missed"};
    struct rkv_number_text size = rkv_number_text(event->value_size),
                           version = rkv_number_text(event->version),
                           ttl = rkv_number_text(event->ttl_ms);
    struct rkv_bytes fields[] = {rkv_text_bytes(names[event->kind]), event->key,
                                 rkv_text_bytes(size.text), rkv_text_bytes(version.text),
                                 rkv_text_bytes(event->ttl_ms ? ttl.text : "none")};
    rkv_ctl_item(ctl, fields, event->kind == RKV_EVENT_STORED ? 5 : event->key.size ? 2 : 1);
}

/* The program's own connection has given them already. */
static void ignore_warning(void *context, const char *message)
{
    (void)context, (void)message;
}

static enum rkv_status open_watcher(struct rkv_ctl *ctl, struct rkv_watcher **watcher)
{
    struct rkv_options connection = ctl->connection;
    connection.warn = ignore_warning;
    struct rkv_watcher_options options = RKV_WATCHER_OPTIONS_INIT;
    options.prefix = rkv_word_bytes(ctl->options[RKV_CTL_PREFIX].word);
    const char *url;
    enum rkv_status status = rkv_current_url(ctl->client, &url);
    return rkv_ctl_check(
        ctl, status == RKV_OK ? rkv_watcher_open(url, &connection, &options, watcher) : status);
}

enum rkv_status rkv_ctl_watch(struct rkv_ctl *ctl)
{
    const struct rkv_option_value *limit = &ctl->options[RKV_CTL_LIMIT];
    if (ctl->line_mode && !limit->given)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "among other commands, watch needs a --limit, or it would never end");
    struct rkv_watcher *watcher = NULL;
    enum rkv_status status = open_watcher(ctl, &watcher);
    if (status != RKV_OK)
        return status;
    if (!ctl->line_mode) {
        /* Left idle, it would keep the memory of a local server that has been replaced. */
        rkv_close(ctl->client);
        ctl->client = NULL;
        (void)fputs("kvctl: watching\n", stderr);
    }
    uint32_t wait_ms = 0;
    for (uint64_t left = limit->given ? limit->number : UINT64_MAX; left && !ferror(stdout);) {
        struct rkv_event event;
        status = rkv_ctl_check(ctl, rkv_watcher_next(watcher, wait_ms, &event));
        wait_ms = status == RKV_OK ? 0 : UINT32_MAX;
        if (status == RKV_OK) {
            print_event(ctl, &event);
            left--;
            continue;
        }
        (void)fflush(stdout);
        rkv_ctl_note_output(ctl);
        if (status == RKV_UNAVAILABLE || status == RKV_TIMEOUT || status == RKV_BUSY) {
            (void)fputs("kvctl: still trying: ", stderr);
            rkv_prose_print(stderr, ctl->error.text);
            (void)fputc('\n', stderr);
        } else if (status != RKV_NOT_FOUND) {
            break;
        }
    }
    rkv_watcher_close(watcher);
    return status;
}
