/* CONTROL frames: the slow log, the counts of commands, and the settings that change at once. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/frontend/native/handlers.h"
#include "server/frontend/stats.h"
#include "server/frontend/tuning.h"

#define WORDS_MAX (1 + 2 * RKV_TUNING_CHANGES_MAX)

/* The stream keeps its failures, for whoever closes it. */
struct control_run {
    struct rkv_call *call;
    struct rkv_service *service;
    const struct rkv_bytes *arguments;
    size_t count;
    FILE *out;
    struct rkv_error *error;
};

static enum rkv_status get_settings(struct control_run *control)
{
    struct rkv_tuning *tuning = control->service->tuning;
    struct rkv_tuned setting;
    for (size_t i = 0; !control->count && rkv_tuning_get(tuning, i, &setting); i++)
        (void)fprintf(control->out, "%s %s\n", setting.name, setting.text);
    for (size_t i = 0; i < control->count; i++) {
        struct rkv_tuning_change asked;
        enum rkv_status status = rkv_tuning_change_of(
            control->arguments[i], (struct rkv_bytes){"", 0}, &asked, control->error);
        if (status == RKV_OK)
            status = rkv_tuning_find(tuning, asked.name, &setting, control->error);
        if (status != RKV_OK)
            return status;
        (void)fprintf(control->out, "%s %s\n", setting.name, setting.text);
    }
    return RKV_OK;
}

static enum rkv_status set_settings(struct control_run *control)
{
    struct rkv_tuning_change changes[RKV_TUNING_CHANGES_MAX];
    const struct rkv_bytes *words = control->arguments;
    if (control->count % 2)
        return rkv_fail(control->error, RKV_INVALID, "each setting needs a name and a value");
    for (size_t i = 0; i < control->count; i += 2)
        if (rkv_tuning_change_of(words[i], words[i + 1], &changes[i / 2], control->error) != RKV_OK)
            return RKV_INVALID;
    return rkv_tuning_set(control->service->tuning, changes, control->count / 2,
                          control->call->connection->peer->name, control->error);
}

/* In hexadecimal, since a word may be any bytes. */
static void print_word(FILE *out, struct rkv_bytes word)
{
    static const char digits[] = "0123456789abcdef";
    (void)fputs(" x", out);
    for (const uint8_t *at = word.data; word.size > 0; word.size--, at++)
        (void)fwrite((char[]){digits[*at >> 4], digits[*at & 15]}, 1, 2, out);
}

static void print_slow_request(void *out, const struct rkv_slow_request *entry)
{
    /* The newest that fit in a reply. An entry takes under 12 KiB. */
    if (ftell(out) > (long)(RKV_CONTROL_REPLY_BYTES_MAX - 16 * RKV_KIB))
        return;
    (void)fprintf(out, "%" PRIu64 " %" PRIu64 " %" PRIu64, entry->id, entry->unix_ms,
                  (uint64_t)(entry->duration_ns / RKV_NS_PER_US));
    print_word(out, (struct rkv_bytes){entry->peer, strlen(entry->peer)});
    for (size_t i = 0; i < entry->count; i++)
        print_word(out, entry->words[i]);
    (void)fputc('\n', out);
}

static enum rkv_status get_slowlog(struct control_run *control)
{
    char digits[24] = "";
    uint64_t count;
    if (control->count == 1 && control->arguments->size < sizeof digits)
        rkv_copy(digits, *control->arguments);
    if (!rkv_parse_count(digits, &count))
        return rkv_fail(control->error, RKV_INVALID, "the slow log needs a count of entries");
    rkv_slowlog_visit(control->service->slowlog, count, print_slow_request, control->out);
    return RKV_OK;
}

static enum rkv_status reset_slowlog(struct control_run *control)
{
    rkv_slowlog_reset(control->service->slowlog);
    return RKV_OK;
}

static enum rkv_status get_commands(struct control_run *control)
{
    for (unsigned port = 0; port < RKV_PORTS; port++) {
        for (unsigned command = 0; command < RKV_METER_COMMANDS_MAX; command++) {
            struct rkv_meter_row row = {.requests = 0};
            rkv_stats_add_requests(control->service, port, command, &row);
            if (row.requests)
                (void)fprintf(control->out,
                              "%s.%s calls %" PRIu64 " errors %" PRIu64
                              " mean_us %.1f p99_us %" PRIu64 "\n",
                              port == RKV_PORT_RESP ? "resp" : "native", row.name, row.requests,
                              row.rejected + row.failed, rkv_durations_mean_us(&row.durations),
                              rkv_durations_percentile_us(&row.durations, 99));
        }
    }
    return RKV_OK;
}

static enum rkv_status run(struct control_run *control, struct rkv_bytes name)
{
    static const struct {
        const char *name;
        bool writes;
        enum rkv_status (*run)(struct control_run *control);
    } actions[] = {
        {"config-get", false, get_settings},   {"config-set", true, set_settings},
        {"slowlog-get", false, get_slowlog},   {"slowlog-reset", true, reset_slowlog},
        {"commands-get", false, get_commands},
    };
    for (size_t i = 0; i < RKV_COUNT(actions); i++) {
        if (!rkv_bytes_equal(name, (struct rkv_bytes){actions[i].name, strlen(actions[i].name)}))
            continue;
        if (actions[i].writes && control->call->connection->access != RKV_ACCESS_WRITE)
            return rkv_fail(control->error, RKV_DENIED,
                            "this client's secret is read-only; that needs one from the server's "
                            "--secret-file");
        enum rkv_status status = actions[i].run(control);
        return status == RKV_NOT_FOUND ? RKV_INVALID : status; /* which would be a miss */
    }
    return rkv_fail(control->error, RKV_UNSUPPORTED, "this server does not know that action");
}

enum rkv_status rkv_handle_control(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_error *error = &call->request.error;
    struct rkv_bytes words[WORDS_MAX], rest = frame->data;
    size_t count = 0;
    while (rest.size > 0 && count < WORDS_MAX) {
        const char *end = memchr(rest.data, '\0', rest.size);
        if (!end)
            break;
        words[count] = (struct rkv_bytes){rest.data, (size_t)(end - (const char *)rest.data)};
        rest = (struct rkv_bytes){end + 1, rest.size - words[count++].size - 1};
    }
    if (rest.size > 0 || count == 0)
        return rkv_fail(error, RKV_INVALID,
                        "an action has 1 to %d words, each with a zero after it", WORDS_MAX);

    char *text = NULL;
    size_t bytes = 0;
    struct control_run control = {call,      call->context->service,        words + 1,
                                  count - 1, open_memstream(&text, &bytes), error};
    if (!control.out)
        return rkv_fail_no_memory(error);
    enum rkv_status status = run(&control, words[0]);
    bool failed = ferror(control.out);
    failed |= fclose(control.out) != 0;
    call->memory = text;
    if (status == RKV_OK && failed)
        status = rkv_fail_no_memory(error);
    if (status == RKV_OK)
        rkv_call_reply(call, (struct rkv_bytes){text, bytes});
    return status;
}
