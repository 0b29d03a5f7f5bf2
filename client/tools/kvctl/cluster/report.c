#include "client/tools/kvctl/cluster/report.h"

#include <inttypes.h>
#include <stdarg.h>
#include <strings.h>

#include "client/tools/shared/progress.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define SLOTS_SHOWN_BYTES 60

const char *rkv_report_text(const json_t *object, const char *name)
{
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "";
}

uint64_t rkv_report_number(const json_t *object, const char *name)
{
    const json_t *value = json_object_get(object, name);
    uint64_t number;
    if (json_is_string(value) && rkv_parse_count(json_string_value(value), &number))
        return number;
    return (uint64_t)json_integer_value(value);
}

bool rkv_report_flag(const json_t *object, const char *name)
{
    return json_is_true(json_object_get(object, name));
}

/* NULL past the end. */
static const json_t *item(const json_t *object, const char *list, size_t index)
{
    return json_array_get(json_object_get(object, list), index);
}

static bool is(const json_t *object, const char *name, const char *text)
{
    return strcasecmp(rkv_report_text(object, name), text) == 0;
}

bool rkv_report_leads(const json_t *report, const char *address)
{
    const json_t *shard, *member;
    for (size_t i = 0; (shard = item(report, "shards", i)); i++)
        for (size_t j = 0; (member = item(shard, "members", j)); j++)
            if (is(member, "address", address))
                return is(member, "role", "primary");
    return false;
}

/* ---- What is under way ---- */

struct fraction {
    char text[80];
};

/* ", 40% of 1000 keys", or nothing. */
static struct fraction fraction_of(const json_t *object)
{
    struct fraction shown = {""};
    uint64_t total = rkv_report_number(object, "total");
    uint64_t done = rkv_min(rkv_report_number(object, "done"), total);
    if (total)
        rkv_format(shown.text, sizeof shown.text, ", %d%% of %" PRIu64 " keys",
                   (int)(100.0 * (double)done / (double)total), total);
    return shown;
}

static void describe_member(const json_t *member, struct rkv_holdup *holdup)
{
    const char *trouble = rkv_report_text(member, "trouble");
    rkv_format(holdup->text, sizeof holdup->text, "the %s %s is %s%s%s%s",
               rkv_report_text(member, "role"), rkv_report_text(member, "address"),
               rkv_report_text(member, "state"), fraction_of(member).text, *trouble ? ": " : "",
               trouble);
}

static void note_member(const json_t *member, struct rkv_holdup *holdup)
{
    bool primary = is(member, "role", "primary"), in_sync = rkv_report_flag(member, "in_sync");
    if (primary
            ? in_sync && is(member, "state", "serving")
            : (in_sync && !is(member, "state", "catching-up")) || !rkv_report_flag(member, "alive"))
        return;
    holdup->work += rkv_report_number(member, "done") + rkv_report_number(member, "version");
    if (!*holdup->text)
        describe_member(member, holdup);
}

struct rkv_holdup rkv_report_lack(const json_t *shard)
{
    struct rkv_holdup lack = {0};
    uint64_t id = rkv_report_number(shard, "id"), copies = rkv_report_number(shard, "copies");
    uint64_t required = rkv_report_number(shard, "copies_required");
    if (copies < required)
        rkv_format(lack.text, sizeof lack.text,
                   "shard %" PRIu64 " refuses writes until it has %" PRIu64
                   " copies in sync; bring a replica back, or `kvctl cluster add --to %" PRIu64
                   " ADDR`",
                   id, required, id);
    return lack;
}

struct rkv_holdup rkv_report_fault(const json_t *report)
{
    struct rkv_holdup fault = {0};
    const json_t *shard, *member;
    rkv_format(fault.text, sizeof fault.text, "%s", rkv_report_text(report, "etcd_trouble"));
    for (size_t i = 0; !*fault.text && (shard = item(report, "shards", i)); i++) {
        size_t j = 0;
        for (; !*fault.text && (member = item(shard, "members", j)); j++)
            if (!rkv_report_flag(member, "alive") || is(member, "state", "failed"))
                describe_member(member, &fault);
        if (!*fault.text && j < rkv_report_number(shard, "copies_required"))
            fault = rkv_report_lack(shard);
    }
    return fault;
}

static void note_move(const json_t *report, struct rkv_holdup *holdup)
{
    const json_t *move = json_object_get(report, "move"), *shard, *member;
    if (!json_is_object(move))
        return;
    const char *trouble = "";
    uint64_t from = rkv_report_number(move, "from"), to = rkv_report_number(move, "to");
    holdup->work += rkv_report_number(move, "done");
    for (size_t i = 0; (shard = item(report, "shards", i)); i++) {
        uint64_t id = rkv_report_number(shard, "id");
        bool deletes =
            is(move, "phase", "cleaning") ? id == from : is(move, "phase", "undoing") && id == to;
        for (size_t j = 0; (member = item(shard, "members", j)); j++) {
            holdup->work += deletes ? rkv_report_number(member, "version") : 0;
            if ((id == from || id == to) && !*trouble)
                trouble = rkv_report_text(member, "trouble");
        }
        if (id == to && is(move, "phase", "copying") && *rkv_report_lack(shard).text)
            trouble = "the target has too few copies in sync";
    }
    if (!*holdup->text)
        rkv_format(holdup->text, sizeof holdup->text,
                   "moving %" PRIu64 " slots from shard %" PRIu64 " to %" PRIu64 ": %s%s%s%s",
                   rkv_report_number(move, "slot_count"), from, to, rkv_report_text(move, "phase"),
                   fraction_of(move).text, *trouble ? ": " : "", trouble);
}

struct rkv_holdup rkv_report_holdup(const json_t *report)
{
    struct rkv_holdup holdup = {.work = rkv_report_number(report, "epoch")};
    const json_t *shard, *member;
    if (!item(report, "shards", 0))
        rkv_format(holdup.text, sizeof holdup.text, "there is no cluster yet");
    for (size_t i = 0; (shard = item(report, "shards", i)); i++) {
        for (size_t j = 0; (member = item(shard, "members", j)); j++)
            note_member(member, &holdup);
        if (!*holdup.text && *rkv_report_text(shard, "successor"))
            rkv_format(holdup.text, sizeof holdup.text, "shard %" PRIu64 " is passing to %s",
                       rkv_report_number(shard, "id"), rkv_report_text(shard, "successor"));
    }
    note_move(report, &holdup);
    if (!*holdup.text || *rkv_report_text(report, "etcd_trouble"))
        rkv_format(holdup.text, sizeof holdup.text, "%s", rkv_report_fault(report).text);
    return holdup;
}

/* ---- The table ---- */

void rkv_report_line(struct rkv_ctl *ctl, const char *format, ...)
{
    char line[2 * RKV_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    rkv_progress_clear();
    if (!ctl->line_mode) {
        rkv_prose_print(stdout, line);
        (void)putchar('\n');
    } else if (*line) {
        rkv_ctl_item(ctl, &(struct rkv_bytes){line, strlen(line)}, 1);
    }
}

static int widest_address(const json_t *holder, const char *list, int width)
{
    const json_t *member;
    for (size_t i = 0; (member = item(holder, list, i)); i++)
        width = (int)rkv_max((uint64_t)width, strlen(rkv_report_text(member, "address")));
    return width;
}

static void print_member(struct rkv_ctl *ctl, const json_t *member, int width)
{
    const char *in_sync = is(member, "role", "spare")          ? "-"
                          : rkv_report_flag(member, "in_sync") ? "yes"
                                                               : "no";
    struct rkv_number_text keys = rkv_number_text(rkv_report_number(member, "keys"));
    rkv_report_line(ctl, "  %-*s  %-7s  %-7s  %12s  %s%s", width,
                    rkv_report_text(member, "address"), rkv_report_text(member, "role"), in_sync,
                    rkv_report_flag(member, "alive") ? keys.text : "-",
                    rkv_report_text(member, "state"), fraction_of(member).text);
    if (*rkv_report_text(member, "trouble"))
        rkv_report_line(ctl, "    ! %s", rkv_report_text(member, "trouble"));
}

static void print_shard(struct rkv_ctl *ctl, const json_t *shard, int width)
{
    const char *slots = rkv_report_text(shard, "slots");
    uint64_t count = rkv_report_number(shard, "slot_count");
    char ranges[SLOTS_SHOWN_BYTES + 8] = "", plan[48] = "";
    const char *cut =
        strlen(slots) > SLOTS_SHOWN_BYTES ? memrchr(slots, ' ', SLOTS_SHOWN_BYTES) : NULL;
    if (cut)
        rkv_format(ranges, sizeof ranges, " (%.*s ...)", (int)(cut - slots), slots);
    else if (*slots)
        rkv_format(ranges, sizeof ranges, " (%s)", slots);
    if (rkv_report_flag(shard, "leaving"))
        rkv_format(plan, sizeof plan, ", being removed");
    else if (rkv_report_number(shard, "goal_count") != count)
        rkv_format(plan, sizeof plan, ", going to %" PRIu64,
                   rkv_report_number(shard, "goal_count"));
    rkv_report_line(ctl, "shard %" PRIu64 ": term %" PRIu64 ", %" PRIu64 " slot%s%s%s",
                    rkv_report_number(shard, "id"), rkv_report_number(shard, "term"), count,
                    count == 1 ? "" : "s", ranges, plan);
    const json_t *member;
    for (int primary = 1; primary >= 0; primary--)
        for (size_t i = 0; (member = item(shard, "members", i)); i++)
            if (is(member, "role", "primary") == primary)
                print_member(ctl, member, width);
    if (*rkv_report_lack(shard).text)
        rkv_report_line(ctl, "  ! %s", rkv_report_lack(shard).text);
}

void rkv_report_print(struct rkv_ctl *ctl, const json_t *report)
{
    const json_t *shard, *member;
    int width = widest_address(report, "spares", (int)strlen("SERVER"));
    unsigned down = 0;
    for (size_t i = 0; (shard = item(report, "shards", i)); i++) {
        width = widest_address(shard, "members", width);
        for (size_t j = 0; (member = item(shard, "members", j)); j++)
            down += is(member, "state", "down");
    }
    char losses[48] = "";
    if (down > 1 || (down && !rkv_report_flag(report, "settled")))
        rkv_format(losses, sizeof losses, "; %u server%s down", down, down == 1 ? " is" : "s are");
    if (item(report, "shards", 0))
        rkv_report_line(ctl, "epoch %" PRIu64 ", lease %" PRIu64 " ms, %s%s%s",
                        rkv_report_number(report, "epoch"), rkv_report_number(report, "lease_ms"),
                        rkv_report_flag(report, "healthy")   ? "settled"
                        : rkv_report_flag(report, "settled") ? "degraded: "
                                                             : "not settled: ",
                        rkv_report_holdup(report).text, losses);
    else if (*rkv_report_text(report, "etcd_trouble"))
        rkv_report_line(ctl, "there is no cluster yet, and %s", rkv_report_holdup(report).text);
    else
        rkv_report_line(ctl, "there is no cluster yet; `kvctl cluster create` makes one");
    rkv_report_line(ctl, "%s", "");
    rkv_report_line(ctl, "  %-*s  %-7s  %-7s  %12s  %s", width, "SERVER", "ROLE", "IN SYNC", "KEYS",
                    "STATE");
    for (size_t i = 0; (shard = item(report, "shards", i)); i++)
        print_shard(ctl, shard, width);
    if (item(report, "spares", 0))
        rkv_report_line(ctl, "in no shard:");
    for (size_t i = 0; (member = item(report, "spares", i)); i++)
        print_member(ctl, member, width);
}
