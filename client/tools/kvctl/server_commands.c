/* Commands about the server as a whole. */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/shared/progress.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define BACKUP_POLL_NS (50 * RKV_NS_PER_MS)

struct shown_stat {
    char name[128];
    char text[PATH_MAX];
};

enum rkv_status rkv_ctl_ping(struct rkv_ctl *ctl)
{
    enum rkv_status status = rkv_ctl_check(ctl, rkv_ping(ctl->client));
    if (status == RKV_OK)
        rkv_ctl_text_result(ctl, "pong");
    return status;
}

enum rkv_status rkv_ctl_flush(struct rkv_ctl *ctl)
{
    return rkv_ctl_check(ctl, rkv_delete_all(ctl->client));
}

/* Takes one "name value" from *stats. False at the end. */
static bool take_stat(const char **stats, struct shown_stat *line)
{
    const char *name = *stats + strspn(*stats, "\n");
    size_t name_length = strcspn(name, " \n");
    const char *text = name + name_length + (name[name_length] == ' ');
    size_t text_length = strcspn(text, "\n");
    rkv_format(line->name, sizeof line->name, "%.*s", (int)name_length, name);
    rkv_format(line->text, sizeof line->text, "%.*s", (int)text_length, text);
    *stats = text + text_length;
    return *name;
}

/* The text is empty if there is no such line. */
static struct shown_stat find_stat(const char *stats, const char *name)
{
    struct shown_stat line;
    while (take_stat(&stats, &line) && strcmp(line.name, name) != 0)
        continue;
    return line;
}

/* The first *found operands have been answered. Those that this stat answers join them. */
static void print_stat(struct rkv_ctl *ctl, const char *name, const char *text, size_t *found)
{
    size_t before = *found;
    for (size_t i = before; i < ctl->operand_count; i++) {
        struct rkv_word word = ctl->operands[i];
        if (rkv_word_is(word, name)) {
            ctl->operands[i] = ctl->operands[*found];
            ctl->operands[(*found)++] = word;
        }
    }
    if (*found > before || !ctl->operand_count)
        rkv_ctl_named_item(ctl, name, text);
}

static enum rkv_status name_missing_stats(struct rkv_ctl *ctl, size_t found)
{
    char names[200];
    size_t used = 0;
    for (size_t i = found; i < ctl->operand_count; i++)
        used += rkv_format(names + used, sizeof names - used, "%s'%.60s'", used ? " or " : "",
                           ctl->operands[i].text);
    return rkv_fail(&ctl->error, RKV_NOT_FOUND, "there is no stat %s", names);
}

enum rkv_status rkv_ctl_stats(struct rkv_ctl *ctl)
{
    struct rkv_client_stats own = RKV_CLIENT_STATS_INIT;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_get_client_stats(ctl->client, &own));
    if (status != RKV_OK)
        return status;
    const struct {
        const char *name;
        uint64_t count;
    } counts[] = {
        {"own_reads", own.reads},
        {"own_one_sided", own.one_sided},
        {"own_warm", own.warm},
        {"own_retries", own.retries},
        {"own_requests", own.requests},
        {"own_round_trips", own.round_trips},
        {"own_rdma_reads", own.rdma_reads},
        {"own_doorbells", own.doorbells},
        {"own_direct_bytes", own.direct_bytes},
        {"own_reconnects", own.reconnects},
    };
    size_t found = 0;
    print_stat(ctl, "transport", own.transport, &found);
    print_stat(ctl, "transport_reason", own.reason ? own.reason : "", &found);
    for (size_t i = 0; i < RKV_COUNT(counts); i++)
        print_stat(ctl, counts[i].name, rkv_number_text(counts[i].count).text, &found);

    const char *stats = "";
    if (!ctl->options[RKV_CTL_OWN].given)
        status = rkv_ctl_check(ctl, rkv_server_stats(ctl->client, &stats));
    if (status != RKV_OK)
        return status;
    for (struct shown_stat line; take_stat(&stats, &line);)
        print_stat(ctl, line.name, line.text, &found);
    return found < ctl->operand_count ? name_missing_stats(ctl, found) : RKV_OK;
}

/* `shard` counts from 1, and is 0 for a client of one server. */
static struct shown_stat shard_stat(const char *stats, unsigned shard, const char *name)
{
    char full[64];
    rkv_format(full, sizeof full, "shard%u.%s", shard, name);
    return find_stat(stats, shard ? full : name);
}

static struct rkv_size_text size_stat(const char *stats, const char *name)
{
    uint64_t bytes;
    return rkv_size_text(rkv_parse_count(find_stat(stats, name).text, &bytes) ? bytes : 0);
}

/* Adds to *damaged the values that the backup could not read. */
static enum rkv_status await_backup(struct rkv_ctl *ctl, unsigned shard, const char *path,
                                    uint64_t *damaged)
{
    for (;;) {
        const char *stats;
        enum rkv_status status = rkv_ctl_check(ctl, rkv_server_stats(ctl->client, &stats));
        if (status != RKV_OK)
            return rkv_fail_within(&ctl->error, status, "waiting for the backup %s", path);
        if (strcmp(shard_stat(stats, shard, "backup_path").text, path) != 0)
            return rkv_fail(&ctl->error, RKV_OUTCOME_UNKNOWN,
                            "the server has restarted or begun another backup; this one is "
                            "complete if %s exists on the server's machine",
                            path);
        struct shown_stat state = shard_stat(stats, shard, "backup_state");
        if (strcmp(state.text, "done") == 0) {
            uint64_t count;
            if (rkv_parse_count(shard_stat(stats, shard, "backup_damaged_keys").text, &count))
                *damaged += count;
            return RKV_OK;
        }
        if (strcmp(state.text, "running") != 0)
            return rkv_fail(&ctl->error, RKV_IO, "the backup failed: %s",
                            shard_stat(stats, shard, "backup_error").text);
        rkv_progress("backup: %s of %s", size_stat(stats, "backup_bytes").text,
                     size_stat(stats, "backup_size_bytes").text);
        struct timespec pause = rkv_timespec(BACKUP_POLL_NS);
        (void)nanosleep(&pause, NULL);
    }
}

static void print_paths(struct rkv_ctl *ctl, char *paths)
{
    bool several = strchr(paths, '\n');
    for (char *path; (path = strtok_r(paths, "\n", &paths));) {
        if (!ctl->line_mode) {
            rkv_prose_print(stdout, path); /* unquoted, for --data-dir "$(kvctl backup)" */
            (void)putchar('\n');
        } else if (several) {
            rkv_ctl_item(ctl, &(struct rkv_bytes){path, strlen(path)}, 1);
        } else {
            rkv_ctl_text_result(ctl, path);
        }
    }
}

enum rkv_status rkv_ctl_backup(struct rkv_ctl *ctl)
{
    const char *borrowed;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_backup(ctl->client, &borrowed));
    if (status != RKV_OK)
        return status;
    char *paths = strdup(borrowed);
    if (!paths)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    unsigned shard = strchr(paths, '\n') ? 1 : 0;
    uint64_t damaged = 0;
    for (const char *rest = paths;
         status == RKV_OK && *rest && !ctl->options[RKV_CTL_NO_WAIT].given; shard++) {
        char path[PATH_MAX];
        size_t length = strcspn(rest, "\n");
        rkv_format(path, sizeof path, "%.*s", (int)length, rest);
        status = await_backup(ctl, shard, path, &damaged);
        rest += length + (rest[length] == '\n');
    }
    if (status == RKV_OK) {
        rkv_progress_clear();
        print_paths(ctl, paths);
    }
    free(paths);
    if (status != RKV_OK || damaged == 0)
        return status;
    return rkv_fail(
        &ctl->error, RKV_CORRUPT, "the backup is done, but %" PRIu64 " %s in the server's log",
        damaged,
        damaged == 1 ? "value was already damaged; it is marked so in the backup, and named"
                     : "values were already damaged; they are marked so in the backup, and named");
}
