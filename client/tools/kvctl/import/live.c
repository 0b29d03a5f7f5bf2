#include "client/tools/kvctl/import/live.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "client/tools/kvctl/import/mirror.h"
#include "client/tools/kvctl/import/notices.h"
#include "client/tools/kvctl/import/report.h"
#include "common/base/clock.h"

#define ALL_GAPS (RKV_NOTICED_REMOVALS | RKV_NOTICED_WRITES)
#define ROUND_PAUSE_MS 20
#define QUIET_PAUSE_MS 200
#define PASS_PAUSE_MS 1000   /* between passes, where the source gives no notices */
#define QUIET_MS 1000        /* with no write, after which its writers are taken to have stopped */
#define CHECK_PERIOD_MS 1000 /* of the target */
#define RETRY_LEAST_MS 100
#define RETRY_MOST_MS 5000
#define RETRIES_MAX 8 /* without --follow, which never gives up */

struct live_import {
    const struct rkv_redis_address *address;
    bool follows;
    bool deletes;  /* whatever keys the target has at the start */
    bool surveyed; /* and so may have begun to write */
    bool told_of_passes;
    uint64_t retry_ms;
    struct rkv_import_keys histories; /* of the servers that the target's keys came from */

    uint64_t changed_ns; /* when a notice last led to a put */
    uint64_t checked_ns; /* when the target last was */
    struct rkv_import_mirror mirror;
};

static volatile sig_atomic_t stop_asked;

static void ask_to_stop(int signal)
{
    (void)signal;
    stop_asked = 1;
}

static uint64_t ms_since(uint64_t then_ns)
{
    return (rkv_now_ns() - then_ns) / RKV_NS_PER_MS;
}

/* A signal cuts it short. */
static void pause_for(uint64_t ms)
{
    struct timespec pause = rkv_timespec(ms * RKV_NS_PER_MS);
    (void)nanosleep(&pause, NULL);
}

static struct rkv_error *error_of(const struct live_import *live)
{
    return &live->mirror.target->ctl->error;
}

/* ---- Before the first write */

static enum rkv_status open_notices(struct live_import *live)
{
    struct rkv_redis_source *source = &live->mirror.source;
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < source->count; i++)
        status = rkv_notices_open(&source->servers[i], live->address);
    live->mirror.has_notices = status == RKV_OK;
    if (status != RKV_UNSUPPORTED)
        return status;
    for (size_t i = 0; i < source->count; i++)
        rkv_redis_close(&source->servers[i].notices);
    if (!live->told_of_passes)
        rkv_import_say("%s. So it is followed by copying all of it again and again, and the lag is "
                       "as long as that takes.",
                       error_of(live)->text);
    live->told_of_passes = true;
    return RKV_OK;
}

static void tell_of_unwanted(const struct live_import *live)
{
    const struct rkv_redis_source *source = &live->mirror.source;
    uint64_t keys = 0;
    for (const struct rkv_redis_server *server = source->servers;
         server < source->servers + source->count; server++)
        for (size_t i = 0; i < server->database_count; i++)
            if (!rkv_import_wants(live->mirror.target, server->databases[i].number))
                keys += server->databases[i].keys;
    if (keys)
        rkv_import_say("keys of other databases, which are left out: %" PRIu64, keys);
}

/* Whether every server that the target's keys came from is still there, with all that it had. */
static bool has_same_histories(const struct live_import *live)
{
    const struct rkv_redis_source *source = &live->mirror.source;
    size_t found = 0;
    for (size_t i = 0; i < live->histories.count; i++) {
        size_t n = 0;
        while (n < source->count && !rkv_bytes_equal(rkv_import_keys_at(&live->histories, i),
                                                     rkv_text_bytes(source->servers[n].history)))
            n++;
        found += n < source->count;
    }
    return found == live->histories.count;
}

static enum rkv_status refuse_strays(struct live_import *live, const char *cause)
{
    struct rkv_import_tally *strays = calloc(1, sizeof *strays);
    if (!strays)
        return rkv_import_no_memory(error_of(live));
    enum rkv_status status = rkv_mirror_prune(&live->mirror, strays);
    if (status == RKV_OK && strays->count) {
        rkv_import_tally_print(strays, "the source lacks these keys:");
        status = rkv_fail(error_of(live), RKV_INVALID,
                          "%s, and --follow would delete the keys above; if they may go, run it "
                          "again with --delete",
                          cause);
    }
    rkv_import_tally_clear(strays);
    free(strays);
    return status;
}

/* Following deletes what the source lacks. That may hit keys which were there before only with
 * --delete, and never those that the source has lost while the import ran. */
static enum rkv_status guard_target(struct live_import *live)
{
    static const char lost[] = "a server of the source has restarted or been replaced, so it may "
                               "have lost keys";
    enum rkv_status status = RKV_OK;
    if (!has_same_histories(live))
        status = live->follows ? refuse_strays(live, lost)
                               : rkv_fail(error_of(live), RKV_INVALID, "%s; import again", lost);
    else if (!live->histories.count && live->follows && !live->deletes)
        status = refuse_strays(live, "rdmakv has keys of its own, or of an earlier import");
    if (status != RKV_OK)
        return status;
    const struct rkv_redis_source *source = &live->mirror.source;
    rkv_import_keys_clear(&live->histories);
    for (size_t i = 0; i < source->count; i++)
        if (!rkv_import_keys_append(&live->histories, rkv_text_bytes(source->servers[i].history)))
            return rkv_import_no_memory(error_of(live));
    return RKV_OK;
}

static enum rkv_status prepare(struct live_import *live)
{
    struct rkv_import_mirror *mirror = &live->mirror;
    mirror->has_notices = false;
    enum rkv_status status = rkv_redis_source_open(&mirror->source, live->address, error_of(live));
    if (status == RKV_OK && live->follows)
        status = open_notices(live);
    for (size_t i = 0; status == RKV_OK && i < mirror->source.count; i++)
        status = rkv_redis_refresh(&mirror->source, &mirror->source.servers[i]);
    if (status == RKV_OK && !live->surveyed) {
        tell_of_unwanted(live);
        if (!mirror->target->skips)
            status = rkv_mirror_survey(mirror);
        live->surveyed = status == RKV_OK;
    }
    if (status == RKV_OK && !rkv_import_must_stop(mirror->target))
        status = guard_target(live);
    mirror->gaps = ALL_GAPS;
    return status;
}

/* ---- Rounds */

static enum rkv_status check_target(struct live_import *live, bool *restarted)
{
    live->checked_ns = rkv_now_ns();
    enum rkv_status status = rkv_import_target_check(live->mirror.target, restarted);
    if (status == RKV_OK && *restarted) {
        rkv_import_say("the connection to rdmakv was lost, so all is copied again");
        live->mirror.gaps = ALL_GAPS;
    }
    return status;
}

static enum rkv_status fill_gaps(struct rkv_import_mirror *mirror, unsigned gaps)
{
    enum rkv_status status = RKV_OK;
    if (gaps & RKV_NOTICED_REMOVALS && mirror->target->mirrors)
        status = rkv_mirror_prune(mirror, NULL);
    return status == RKV_OK && gaps & RKV_NOTICED_WRITES ? rkv_mirror_copy(mirror) : status;
}

/* Copies every write that the source had acknowledged before the call. */
static enum rkv_status play_round(struct live_import *live, bool last)
{
    struct rkv_import_mirror *mirror = &live->mirror;
    uint64_t began_ns = rkv_now_ns(), changes = mirror->changes;
    enum rkv_status status = RKV_OK;
    for (unsigned tries = 1, again = true; status == RKV_OK && again; tries++) {
        bool restarted = false;
        if ((status = rkv_mirror_catch_up(mirror)) != RKV_OK)
            break;
        unsigned gaps = mirror->has_notices ? mirror->gaps : ALL_GAPS;
        mirror->gaps = 0;
        status = fill_gaps(mirror, gaps);
        if (gaps || mirror->changes != changes)
            live->changed_ns = rkv_now_ns();
        if (status == RKV_OK && (last || gaps || ms_since(live->checked_ns) >= CHECK_PERIOD_MS))
            status = check_target(live, &restarted);
        /* A flush or a swap in the middle of a pass has spoilt it, and no round is left. */
        bool spoilt = last && gaps && mirror->gaps && !restarted;
        if (status == RKV_OK && spoilt && (!mirror->target->mirrors || tries >= RETRIES_MAX))
            status = rkv_fail(error_of(live), RKV_INVALID,
                              "the source's databases were swapped or flushed while they were "
                              "copied; import again with --delete");
        again = restarted || spoilt;
    }
    if (status == RKV_OK) {
        mirror->level_ns = began_ns;
        live->retry_ms = 0;
    }
    return status;
}

static void show_lag(const struct live_import *live)
{
    uint64_t lag_ms = ms_since(live->mirror.level_ns), quiet_ms = ms_since(live->changed_ns);
    if (!live->mirror.has_notices)
        rkv_import_progress("following: lag %" PRIu64 " ms", lag_ms);
    else if (quiet_ms < QUIET_MS)
        rkv_import_progress("following: lag %" PRIu64 " ms, %" PRIu64 " changes copied", lag_ms,
                            live->mirror.changes);
    else
        rkv_import_progress("following: lag %" PRIu64 " ms, no write for %" PRIu64 " s", lag_ms,
                            quiet_ms / 1000);
}

/* The user says that the writers have stopped. With notices, that can be checked. */
static enum rkv_status finish(struct live_import *live)
{
    struct rkv_import_mirror *mirror = &live->mirror;
    const struct rkv_redis_server *first = mirror->source.servers;
    mirror->cancelled = NULL;
    uint64_t offset = first->replica_offset; /* a round covers all that was known before it */
    enum rkv_status status = play_round(live, true);
    uint64_t changes = mirror->changes;
    if (status == RKV_OK && mirror->has_notices && ms_since(live->changed_ns) < QUIET_MS) {
        pause_for(QUIET_MS);
        offset = first->replica_offset;
        status = play_round(live, true);
    }
    if (status == RKV_OK && mirror->changes != changes)
        return rkv_fail(error_of(live), RKV_CONDITION_FAILED,
                        "the source is still being written, so it is not safe to switch; stop its "
                        "writers, and import again with --delete");
    if (status != RKV_OK || rkv_import_must_stop(mirror->target))
        return status;
    if (first->is_replica)
        rkv_import_say("the source is a replica, and has been copied up to its offset %" PRIu64
                       ". Switch only if its primary's master_repl_offset was no higher when the "
                       "writers had stopped.",
                       offset);
    else
        rkv_import_say("every write so far has been copied; with the writers stopped, it is safe "
                       "to switch");
    return RKV_OK;
}

static enum rkv_status follow(struct live_import *live)
{
    struct rkv_import_mirror *mirror = &live->mirror;
    enum rkv_status status = play_round(live, false);
    if (status == RKV_OK && !rkv_import_must_stop(mirror->target))
        rkv_import_say("caught up, lag %" PRIu64 " ms. To switch, stop the source's writers and "
                       "then press Ctrl-C.",
                       ms_since(mirror->level_ns));
    while (status == RKV_OK && !stop_asked && !rkv_import_must_stop(mirror->target)) {
        show_lag(live);
        bool quiet = ms_since(live->changed_ns) >= QUIET_MS;
        pause_for(!mirror->has_notices ? PASS_PAUSE_MS : quiet ? QUIET_PAUSE_MS : ROUND_PAUSE_MS);
        /* A pass that fills a gap must end. One that is only repeated may give way to the last. */
        mirror->cancelled = mirror->has_notices ? NULL : &stop_asked;
        status = play_round(live, false);
        if (status == RKV_CANCELLED && stop_asked)
            status = RKV_OK;
    }
    return status == RKV_OK && !rkv_import_must_stop(mirror->target) ? finish(live) : status;
}

/* ---- Connections */

static enum rkv_status run_connected(struct live_import *live)
{
    live->mirror.cancelled = &stop_asked;
    enum rkv_status status = prepare(live);
    if (status == RKV_OK && !rkv_import_must_stop(live->mirror.target))
        status = live->follows ? follow(live) : play_round(live, true);
    rkv_redis_source_close(&live->mirror.source);
    return status;
}

static bool may_pass(enum rkv_status status)
{
    return status == RKV_UNAVAILABLE || status == RKV_TIMEOUT || status == RKV_BUSY ||
           status == RKV_OUTCOME_UNKNOWN;
}

/* After a break nothing is known of what was missed, so it all begins again. */
static enum rkv_status run_with_retries(struct live_import *live)
{
    for (unsigned retries = 0;; retries++) {
        enum rkv_status status = run_connected(live);
        if (may_pass(status) && live->surveyed && !stop_asked &&
            (live->follows || retries < RETRIES_MAX)) {
            live->retry_ms = rkv_next_backoff(live->retry_ms, RETRY_LEAST_MS, RETRY_MOST_MS);
            rkv_import_say("%s; starting over", error_of(live)->text);
            pause_for(live->retry_ms);
            if (!stop_asked)
                continue;
        }
        if (stop_asked && status == RKV_CANCELLED)
            return rkv_fail(error_of(live), status,
                            "stopped before it had caught up, so the copy is incomplete");
        if (stop_asked && may_pass(status))
            return rkv_fail_within(error_of(live), status, "the copy is incomplete");
        return status;
    }
}

/* A second signal of the kind ends the process at once. */
static bool catch_signals(void)
{
    struct sigaction action = {.sa_handler = ask_to_stop,
                               .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    return sigaction(SIGINT, &action, NULL) == 0 && sigaction(SIGTERM, &action, NULL) == 0;
}

enum rkv_status rkv_import_live(struct rkv_import_target *target,
                                const struct rkv_redis_address *address)
{
    struct rkv_ctl *ctl = target->ctl;
    bool follows = ctl->options[RKV_CTL_FOLLOW].given;
    if (follows && !catch_signals())
        return rkv_fail_errno(&ctl->error, RKV_IO, errno, "catch signals");
    struct live_import *live = calloc(1, sizeof *live);
    if (!live)
        return rkv_import_no_memory(&ctl->error);
    live->address = address;
    live->follows = follows;
    live->deletes = ctl->options[RKV_CTL_DELETE].given;
    live->mirror.target = target;
    enum rkv_status status = run_with_retries(live);
    target->updated = live->mirror.changes;
    rkv_import_keys_clear(&live->histories);
    rkv_import_fetch_free(&live->mirror.fetch);
    free(live);
    return status;
}
