/* Creating, listing, resizing, swapping and dropping namespaces. */
#include <stdlib.h>

#include "client/connect/url.h"
#include "client/tools/kvctl/command.h"
#include "client/tools/shared/connect.h"
#include "common/base/text.h"
#include "common/base/util.h"

const char rkv_ctl_namespace_help[] =
    "  create NAME --memory SIZE  promise it that much of each server's memory\n"
    "  list                       memory, keys and hits of each\n"
    "  resize NAME --memory SIZE  change the promise\n"
    "  swap NAME NAME             exchange two names at one moment\n"
    "  drop NAME                  remove it at once; its keys are deleted in the background\n"
    "\nTo use one, end the address in ?namespace=NAME.\n\n";

/* ---- The list */

static void print_row(int name_width, const char *const cells[8])
{
    (void)printf("%-*s  %12s  %10s  %10s  %12s  %12s  %9s  %10s\n", name_width, cells[0], cells[1],
                 cells[2], cells[3], cells[4], cells[5], cells[6], cells[7]);
}

static void print_table(const struct rkv_namespace *namespaces, size_t count)
{
    size_t width = 0;
    for (size_t i = 0; i < count; i++)
        width = rkv_max(width, strlen(namespaces[i].name));
    print_row((int)width, (const char *const[]){"NAME", "MEMORY", "USED", "KEYS", "HITS", "MISSES",
                                                "HIT RATIO", "EVICTIONS"});
    for (const struct rkv_namespace *one = namespaces; one < namespaces + count; one++) {
        char memory[48], ratio[16] = "-";
        bool shares = one->id && !one->memory_bytes;
        size_t used = rkv_format(memory, sizeof memory, "%s",
                                 shares ? "default's" : rkv_size_text(one->memory_bytes).text);
        if (one->shards > 1 && !shares)
            rkv_format(memory + used, sizeof memory - used, " x %u", one->shards);
        if (one->hits + one->misses)
            rkv_format(ratio, sizeof ratio, "%.1f%%",
                       100.0 * (double)one->hits / (double)(one->hits + one->misses));
        print_row((int)width, (const char *const[]){
                                  one->name, memory, rkv_size_text(one->used_bytes).text,
                                  rkv_number_text(one->keys).text, rkv_number_text(one->hits).text,
                                  rkv_number_text(one->misses).text, ratio,
                                  rkv_number_text(one->evictions).text});
    }
}

/* For programs: a line for each, with exact numbers. */
static void print_exactly(struct rkv_ctl *ctl, const struct rkv_namespace *one)
{
    static const char *const names[] = {"id",   "shards", "memory_bytes", "used_bytes", "keys",
                                        "hits", "misses", "evictions",    "settled"};
    const uint64_t numbers[RKV_COUNT(names)] = {one->id,         one->shards,    one->memory_bytes,
                                                one->used_bytes, one->keys,      one->hits,
                                                one->misses,     one->evictions, one->settled};
    struct rkv_number_text texts[RKV_COUNT(names)];
    struct rkv_bytes fields[1 + RKV_COUNT(names)] = {rkv_text_bytes(one->name)};
    char json[512];
    /* A name has no character that JSON would have to escape. */
    size_t used = rkv_format(json, sizeof json, "{\"name\": \"%s\"", one->name);
    for (size_t i = 0; i < RKV_COUNT(names); i++) {
        texts[i] = rkv_number_text(numbers[i]);
        fields[1 + i] = rkv_text_bytes(texts[i].text);
        used +=
            rkv_format(json + used, sizeof json - used, ", \"%s\": %s", names[i], texts[i].text);
    }
    if (ctl->line_mode)
        rkv_ctl_item(ctl, fields, RKV_COUNT(fields));
    else
        (void)printf("%s}\n", json);
}

static enum rkv_status list(struct rkv_ctl *ctl, struct rkv_client *client)
{
    const struct rkv_namespace *namespaces;
    size_t count;
    enum rkv_status status = rkv_list_namespaces(client, &namespaces, &count);
    if (status != RKV_OK)
        return status;
    if (!ctl->line_mode && !ctl->options[RKV_CTL_JSON].given)
        print_table(namespaces, count);
    else
        for (size_t i = 0; i < count; i++)
            print_exactly(ctl, &namespaces[i]);
    for (size_t i = 0; i < count; i++)
        if (!namespaces[i].settled) {
            (void)fputs("kvctl: the shards differ: a change is under way or was interrupted, and "
                        "giving it again finishes it; or their --namespaces are not the same\n",
                        stderr);
            break;
        }
    return RKV_OK;
}

/* ---- The changes */

static enum rkv_status create(struct rkv_ctl *ctl, struct rkv_client *client)
{
    return rkv_create_namespace(client, ctl->operands[1].text, ctl->options[RKV_CTL_MEMORY].number);
}

static enum rkv_status resize(struct rkv_ctl *ctl, struct rkv_client *client)
{
    return rkv_resize_namespace(client, ctl->operands[1].text, ctl->options[RKV_CTL_MEMORY].number);
}

static enum rkv_status swap(struct rkv_ctl *ctl, struct rkv_client *client)
{
    return rkv_swap_namespaces(client, ctl->operands[1].text, ctl->operands[2].text);
}

static enum rkv_status drop(struct rkv_ctl *ctl, struct rkv_client *client)
{
    return rkv_drop_namespace(client, ctl->operands[1].text);
}

static const struct action {
    const char *name, *usage;
    enum rkv_status (*run)(struct rkv_ctl *ctl, struct rkv_client *client);
    size_t names;
    bool needs_memory;
} actions[] = {
    {"create", "NAME --memory SIZE", create, 1, true},
    {"list", "[--json]", list, 0, false},
    {"resize", "NAME --memory SIZE", resize, 1, true},
    {"swap", "NAME NAME", swap, 2, false},
    {"drop", "NAME", drop, 1, false},
};

static enum rkv_status check_usage(struct rkv_ctl *ctl, const struct action *action)
{
    if (ctl->operand_count != 1 + action->names ||
        ctl->options[RKV_CTL_MEMORY].given != action->needs_memory ||
        (ctl->options[RKV_CTL_JSON].given && action->run != list))
        return rkv_fail(&ctl->error, RKV_INVALID, "usage: namespace %s %s", action->name,
                        action->usage);
    /* Here, since the library would see a name only up to a zero byte. */
    for (size_t i = 1; i < ctl->operand_count; i++)
        if (rkv_namespace_name_parse(rkv_word_bytes(ctl->operands[i]),
                                     &(struct rkv_namespace_name){""}, &ctl->error) != RKV_OK)
            return RKV_INVALID;
    return RKV_OK;
}

enum rkv_status rkv_ctl_namespace(struct rkv_ctl *ctl)
{
    const struct action *action = actions;
    while (action < actions + RKV_COUNT(actions) && !rkv_word_is(ctl->operands[0], action->name))
        action++;
    if (action == actions + RKV_COUNT(actions))
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "unknown action '%.60s'; use create, list, resize, swap or drop",
                        ctl->operands[0].text);
    if (check_usage(ctl, action) != RKV_OK)
        return RKV_INVALID;
    /* The address may name the very namespace that is to be created. */
    char *url = strndup(ctl->url, rkv_url_bytes_before_namespace(ctl->url));
    if (!url)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    struct rkv_client *client = NULL;
    enum rkv_status status = rkv_connect_patiently(url, &ctl->connection, &client, &ctl->error);
    if (status == RKV_OK && (status = action->run(ctl, client)) != RKV_OK)
        rkv_fail(&ctl->error, status, "%s", rkv_last_error());
    rkv_close(client);
    free(url);
    return status;
}
