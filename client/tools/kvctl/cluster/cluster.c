/* kvctl cluster. A member parses the command and carries it out; this waits for the outcome. */
#include <stdlib.h>
#include <unistd.h>

#include "client/tools/kvctl/cluster/backup.h"
#include "client/tools/kvctl/cluster/probe.h"
#include "client/tools/kvctl/cluster/report.h"
#include "client/tools/shared/progress.h"
#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/cluster/map.h"

#define COMMAND_BYTES_MAX 4000
#define POLL_NS (100 * RKV_NS_PER_MS)
#define PATIENCE_MS 60000 /* and three leases, which a failover may take */
#define LOG_EVERY_NS (5 * RKV_NS_PER_S)

const char rkv_ctl_cluster_help[] =
    "  create [ADDR...]          make the cluster, of these servers or of all spares; each "
    "shard's\n"
    "                            primary is followed by its --replicas (default 1)\n"
    "  status                    show every shard and server\n"
    "  add ADDR...               add a shard with no slots; the first server is its primary\n"
    "  add --to SHARD ADDR       add a replica\n"
    "  remove ADDR               make a server a spare; a primary hands over first\n"
    "  remove --shard SHARD      move a shard's slots away, and make its servers spares\n"
    "  rebalance                 even out the slots\n"
    "  rebalance --slots A-B --to SHARD\n"
    "                            move these slots\n"
    "  rebalance --cancel        leave every slot with its present owner\n"
    "  failover ADDR             make this replica its shard's primary\n"
    "  backup DIR                write every namespace's keys to a new folder on this machine\n"
    "  restore DIR               load such a folder into an empty cluster of any shape\n"
    "\nremove and rebalance refuse to leave keys with fewer replicas, unless --replicas accepts "
    "it.\n"
    "A change waits until the cluster has settled, and goes on by itself if kvctl is ended.\n"
    "Exit status: 0 done, 1 ordered but not settled, 2 refused or an error.\n\n";

struct cluster_run {
    struct rkv_ctl *ctl;
    char command[COMMAND_BYTES_MAX + 2];
    json_t *report; /* the latest answer */
    struct rkv_holdup holdup;
    uint64_t moved_ns, logged_ns;
};

static enum rkv_status join_words(struct cluster_run *run)
{
    static const enum rkv_ctl_option passed_on[] = {
        RKV_CTL_REPLICAS, RKV_CTL_LEASE_MS, RKV_CTL_TO,    RKV_CTL_SHARD,
        RKV_CTL_SLOTS,    RKV_CTL_CANCEL,   RKV_CTL_FORCE,
    };
    struct rkv_ctl *ctl = run->ctl;
    char *out = run->command;
    size_t used = 0, capacity = sizeof run->command;
    for (size_t i = 0; i < ctl->operand_count + RKV_COUNT(passed_on); i++) {
        struct rkv_word word;
        if (i < ctl->operand_count) {
            word = ctl->operands[i];
        } else {
            enum rkv_ctl_option which = passed_on[i - ctl->operand_count];
            const struct rkv_option *option = rkv_ctl_option(which);
            if (!ctl->options[which].given)
                continue;
            used += rkv_format(out + used, capacity - used, " %s", option->name);
            if (!option->placeholder)
                continue;
            word = ctl->options[which].word;
        }
        if (!word.size || strcspn(word.text, " \t\r\n") != word.size)
            return rkv_fail(&ctl->error, RKV_INVALID, "'%.60s' is not one word", word.text);
        used += rkv_format(out + used, capacity - used, "%s%s", used ? " " : "", word.text);
    }
    if (used > COMMAND_BYTES_MAX)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "the command is over %d bytes; name fewer servers, and `add` the rest",
                        COMMAND_BYTES_MAX);
    return RKV_OK;
}

static enum rkv_status ask(struct cluster_run *run, const char *command)
{
    const char *text;
    enum rkv_status status = rkv_ctl_check(run->ctl, rkv_cluster(run->ctl->client, command, &text));
    if (status != RKV_OK)
        return status;
    json_t *report = json_loads(text, 0, NULL);
    if (!json_is_array(json_object_get(report, "shards"))) {
        json_decref(report);
        return rkv_fail(&run->ctl->error, RKV_PROTOCOL, "the server's answer is no status");
    }
    if (!run->ctl->options[RKV_CTL_NO_WAIT].given || run->ctl->options[RKV_CTL_JSON].given ||
        strcmp(command, "status") == 0)
        rkv_probe_absent(report, run->ctl->url, &run->ctl->connection);
    json_decref(run->report);
    run->report = report;
    return RKV_OK;
}

static void tell(struct cluster_run *run)
{
    const char *message = rkv_report_text(run->report, "message");
    if (*message && !run->ctl->options[RKV_CTL_JSON].given)
        rkv_report_line(run->ctl, "%s", message);
    (void)fflush(stdout); /* checked when the answer is finished */
}

static void tell_of_refusals(struct cluster_run *run)
{
    const json_t *shards = json_object_get(run->report, "shards");
    for (size_t i = 0; i < json_array_size(shards); i++) {
        struct rkv_holdup lack = rkv_report_lack(json_array_get(shards, i));
        if (*lack.text)
            rkv_report_line(run->ctl, "%s", lack.text);
    }
}

static void show_progress(struct cluster_run *run, uint64_t now_ns)
{
    char line[sizeof run->holdup.text];
    size_t size = rkv_format(line, sizeof line, "%s", run->holdup.text);
    for (size_t i = 0; i < size; i++)
        if (line[i] < ' ' || line[i] > '~')
            line[i] = '?';
    rkv_progress("%.78s", line);
    if (isatty(STDERR_FILENO) || now_ns - run->logged_ns < LOG_EVERY_NS)
        return;
    run->logged_ns = now_ns;
    (void)fprintf(stderr, "kvctl: waiting: %s\n", line);
}

/* Sleeps a moment. RKV_CONDITION_FAILED once nothing has advanced for too long. */
static enum rkv_status await_progress(struct cluster_run *run, enum rkv_status last)
{
    struct rkv_ctl *ctl = run->ctl;
    uint64_t now_ns = rkv_now_ns();
    struct rkv_holdup holdup = rkv_report_holdup(run->report);
    if (last != RKV_OK)
        rkv_format(holdup.text, sizeof holdup.text, "%s", ctl->error.text);
    /* Only counts tell of progress: a message may change while nothing else does. */
    if (holdup.work != run->holdup.work)
        run->moved_ns = now_ns;
    run->holdup = holdup;
    uint64_t patience_ms = ctl->options[RKV_CTL_WAIT].given
                               ? ctl->options[RKV_CTL_WAIT].number
                               : PATIENCE_MS + 3 * rkv_report_number(run->report, "lease_ms");
    if ((now_ns - run->moved_ns) / RKV_NS_PER_MS >= patience_ms)
        return rkv_fail(&ctl->error, RKV_CONDITION_FAILED,
                        "the cluster %s, and nothing has advanced for %.1f s: %s",
                        rkv_report_flag(run->report, "settled") ? "is degraded" : "has not settled",
                        (double)patience_ms / 1000, holdup.text);
    show_progress(run, now_ns);
    struct timespec pause = rkv_timespec(POLL_NS);
    (void)nanosleep(&pause, NULL);
    return RKV_OK;
}

/* A member or etcd may be lost for a while, and the cluster settle all the same. */
static bool may_pass(enum rkv_status status)
{
    return status == RKV_UNAVAILABLE || status == RKV_TIMEOUT || status == RKV_BUSY;
}

/* Repeats a command until the answer's `flag` is as wanted. */
static enum rkv_status repeat_until(struct cluster_run *run, const char *command, const char *flag,
                                    bool wanted)
{
    for (enum rkv_status last = RKV_OK; rkv_report_flag(run->report, flag) != wanted;) {
        enum rkv_status status = await_progress(run, last);
        if (status != RKV_OK)
            return status;
        last = ask(run, command);
        if (last != RKV_OK && !may_pass(last))
            return last;
    }
    return RKV_OK;
}

/* A cluster also settles when a handover is given up. */
static enum rkv_status confirm_failover(struct cluster_run *run)
{
    struct rkv_ctl *ctl = run->ctl;
    struct rkv_shard server;
    if (!rkv_word_is(ctl->operands[0], "failover") || ctl->operand_count != 2 ||
        rkv_shard_parse(ctl->operands[1].text, &server, NULL) != RKV_OK ||
        rkv_report_leads(run->report, server.name))
        return RKV_OK;
    return rkv_fail(&ctl->error, RKV_CONDITION_FAILED,
                    "%s did not become the primary; see `kvctl cluster status`", server.name);
}

static enum rkv_status print_json(struct cluster_run *run)
{
    struct rkv_ctl *ctl = run->ctl;
    char *text = json_dumps(run->report,
                            JSON_ENSURE_ASCII | (ctl->line_mode ? JSON_COMPACT : JSON_INDENT(2)));
    if (!text)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    rkv_progress_clear();
    if (ctl->line_mode)
        rkv_ctl_item(ctl, &(struct rkv_bytes){text, strlen(text)}, 1);
    else
        (void)puts(text);
    free(text);
    return RKV_OK;
}

static enum rkv_status carry_out(struct cluster_run *run)
{
    struct rkv_ctl *ctl = run->ctl;
    bool only_looks = rkv_word_is(ctl->operands[0], "status");
    bool waits = !only_looks || ctl->options[RKV_CTL_WAIT].given;
    enum rkv_status status = join_words(run);
    if (status == RKV_OK)
        status = ask(run, run->command);
    if (status != RKV_OK)
        return status;
    tell(run);
    run->moved_ns = run->logged_ns = rkv_now_ns();
    if (rkv_report_flag(run->report, "again")) {
        status = repeat_until(run, run->command, "again", false);
        if (status != RKV_OK)
            return rkv_fail_within(&ctl->error, status, "run this command again to finish it");
        tell(run);
    }
    if (waits && !ctl->options[RKV_CTL_NO_WAIT].given) {
        /* A change is done though a server that it does not need is down. */
        status = repeat_until(run, "status", only_looks ? "healthy" : "settled", true);
        if (status == RKV_OK)
            status = confirm_failover(run);
        if (status == RKV_OK && !ctl->options[RKV_CTL_JSON].given)
            tell_of_refusals(run);
    }
    if (rkv_ctl_is_error(status))
        return rkv_fail_within(&ctl->error, status, "waiting for the cluster to settle");
    if (ctl->options[RKV_CTL_JSON].given && print_json(run) != RKV_OK)
        return RKV_NO_RESOURCES;
    if (only_looks && !ctl->options[RKV_CTL_JSON].given)
        rkv_report_print(ctl, run->report);
    return status;
}

enum rkv_status rkv_ctl_cluster(struct rkv_ctl *ctl)
{
    if (rkv_word_is(ctl->operands[0], "backup"))
        return rkv_ctl_cluster_backup(ctl);
    if (rkv_word_is(ctl->operands[0], "restore"))
        return rkv_ctl_cluster_restore(ctl);
    struct cluster_run run = {.ctl = ctl};
    enum rkv_status status = carry_out(&run);
    json_decref(run.report);
    return status;
}
