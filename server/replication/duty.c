#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "server/replication/chores.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/copies.h"

#define RETRY_MS 1
#define LOOK_MS 50

struct rkv_duty {
    struct rkv_duty_options options;
    struct rkv_thread thread;
    int wake_fd;
    atomic_bool listening; /* a chore runs, and may wait for the log */
    atomic_bool replaced;  /* `chore` is not the one that runs */
    atomic_bool aside;

    pthread_mutex_t mutex;
    pthread_cond_t assigned;
    struct rkv_chore chore;
    struct rkv_progress progress;
    bool closing;

    struct rkv_labour labour;
};

static _Thread_local bool on_duty;

static void wake(struct rkv_duty *duty)
{
    RKV_ASSERT(eventfd_write(duty->wake_fd, 1) == 0);
}

void rkv_duty_notice(struct rkv_duty *duty)
{
    if (duty->listening && !on_duty)
        wake(duty);
}

/* ---- Waiting */

static void sleep_on(struct rkv_duty *duty, int fd, uint64_t ms)
{
    struct pollfd fds[] = {{.fd = duty->wake_fd, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    eventfd_t count;
    /* Every caller looks again, so a failure or an interruption only makes that sooner. */
    if (poll(fds, RKV_COUNT(fds), (int)rkv_min(ms, LOOK_MS)) > 0 && fds[0].revents)
        RKV_ASSERT(eventfd_read(duty->wake_fd, &count) == 0);
}

enum rkv_status rkv_labour_wait(struct rkv_labour *labour, uint64_t ms, struct rkv_error *error)
{
    struct rkv_disk *disk = labour->options->disk;
    if (labour->duty->replaced)
        return rkv_fail(error, RKV_CANCELLED, "the shard has changed");
    bool idle = !rkv_disk_poll(disk, labour->options->engine->options.lanes - 1);
    enum rkv_status status = labour->tend ? labour->tend(labour->context, &idle, error) : RKV_OK;
    if (status != RKV_OK || !idle)
        return status;
    if (rkv_disk_has_failed(disk))
        return rkv_fail(error, RKV_IO, "the disk has failed");
    sleep_on(labour->duty, labour->tend ? labour->fd : -1, ms);
    return RKV_OK;
}

enum rkv_status rkv_labour_pause(struct rkv_labour *labour, uint64_t ms, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    uint64_t end_ms = rkv_now_ns() / RKV_NS_PER_MS + ms;
    for (uint64_t now_ms; status == RKV_OK && (now_ms = rkv_now_ns() / RKV_NS_PER_MS) < end_ms;)
        status = rkv_labour_wait(labour, end_ms - now_ms, error);
    return status;
}

enum rkv_status rkv_labour_settle(struct rkv_labour *labour, struct rkv_error *error)
{
    struct rkv_disk *disk = labour->options->disk;
    enum rkv_status status = RKV_OK;
    uint64_t end = rkv_disk_positions(disk).appended;
    while (status == RKV_OK && rkv_disk_positions(disk).committed < end)
        status = rkv_labour_wait(labour, LOOK_MS, error);
    return status;
}

enum rkv_status rkv_labour_append(struct rkv_labour *labour, const struct rkv_change *changes,
                                  size_t count, uint64_t *end, struct rkv_error *error)
{
    for (;;) {
        enum rkv_status status =
            rkv_engine_apply(labour->options->engine, changes, count, end, error);
        if (status != RKV_BUSY || (status = rkv_labour_wait(labour, RETRY_MS, error)) != RKV_OK)
            return status;
    }
}

static void end_job(struct rkv_disk_job *base, enum rkv_status status, const char *cause)
{
    struct rkv_labour_job *job = RKV_CONTAINER(base, struct rkv_labour_job, job);
    struct rkv_duty *duty = job->duty;
    job->status = rkv_fail(&job->error, status, "%s", cause);
    /* Under the lock, which the thread takes before it ends and the descriptor is closed. */
    rkv_lock(&duty->mutex);
    job->ended = true;
    wake(duty);
    rkv_unlock(&duty->mutex);
}

enum rkv_status rkv_labour_run(struct rkv_labour *labour, struct rkv_labour_job *job,
                               struct rkv_error *error)
{
    job->duty = labour->duty;
    job->ended = false;
    job->job.done = end_job;
    rkv_disk_start(labour->options->disk, &job->job);
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && !job->ended)
        status = rkv_labour_wait(labour, LOOK_MS, error);
    while (!job->ended)
        sleep_on(labour->duty, -1, LOOK_MS);
    if (status != RKV_OK || job->status == RKV_OK)
        return status;
    return rkv_fail(error, job->status, "%s", job->error.text);
}

/* ---- The thread */

void rkv_labour_report(struct rkv_labour *labour)
{
    struct rkv_duty *duty = labour->duty;
    const struct rkv_progress *now = &labour->progress;
    rkv_lock(&duty->mutex);
    bool differs = now->ended != duty->progress.ended || now->copying != duty->progress.copying;
    duty->progress = *now;
    rkv_unlock(&duty->mutex);
    if (differs)
        duty->options.alert(duty->options.context);
}

void rkv_labour_step_aside(struct rkv_labour *labour, bool aside)
{
    labour->duty->aside = aside;
}

/* The counts stay. */
static struct rkv_progress afresh(const struct rkv_progress *old)
{
    return (struct rkv_progress){
        .snapshots = old->snapshots, .log_catchups = old->log_catchups, .dials = old->dials};
}

/* False once it is closing. */
static bool take_chore(struct rkv_duty *duty)
{
    rkv_lock(&duty->mutex);
    while (!duty->replaced && !duty->closing)
        rkv_wait(&duty->assigned, &duty->mutex);
    duty->labour.chore = duty->chore;
    duty->progress = duty->labour.progress = afresh(&duty->labour.progress);
    duty->replaced = false;
    bool closing = duty->closing;
    rkv_unlock(&duty->mutex);
    return !closing;
}

static void *work(void *argument)
{
    static enum rkv_status (*const chores[])(struct rkv_labour *, struct rkv_error *) = {
        [RKV_CHORE_FOLLOW] = rkv_chore_follow,
        [RKV_CHORE_IMPORT] = rkv_chore_import,
        [RKV_CHORE_PURGE] = rkv_chore_purge,
    };
    struct rkv_duty *duty = argument;
    struct rkv_labour *labour = &duty->labour;
    on_duty = true;
    while (take_chore(duty)) {
        struct rkv_error error;
        enum rkv_chore_kind kind = labour->chore.kind;
        duty->listening = true;
        enum rkv_status status = chores[kind] ? chores[kind](labour, &error) : RKV_OK;
        duty->listening = false;
        rkv_disk_signal(duty->options.disk); /* a worker finishes what it has appended */
        labour->progress.ended = true;
        labour->progress.fault.text[0] = '\0';
        if (status != RKV_OK)
            labour->progress.fault = error;
        rkv_labour_report(labour);
    }
    return NULL;
}

enum rkv_status rkv_duty_open(const struct rkv_duty_options *options, struct rkv_duty **duty,
                              struct rkv_error *error)
{
    struct rkv_duty *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for replication");
    made->options = *options;
    made->progress.ended = true;
    made->labour.duty = made;
    made->labour.options = &made->options;
    rkv_mutex_init(&made->mutex);
    rkv_condition_init(&made->assigned);
    made->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    enum rkv_status status = made->wake_fd < 0
                                 ? rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "open an eventfd")
                                 : rkv_thread_start(&made->thread, "rkv-duty", work, made, error);
    if (status == RKV_OK)
        *duty = made;
    else
        rkv_duty_close(made);
    return status;
}

void rkv_duty_stop(struct rkv_duty *duty)
{
    rkv_lock(&duty->mutex);
    duty->closing = true;
    duty->replaced = true;
    rkv_wake_one(&duty->assigned);
    rkv_unlock(&duty->mutex);
    rkv_thread_join(&duty->thread);
}

void rkv_duty_close(struct rkv_duty *duty)
{
    if (!duty)
        return;
    rkv_duty_stop(duty);
    if (duty->wake_fd >= 0)
        close(duty->wake_fd);
    free(duty);
}

void rkv_duty_assign(struct rkv_duty *duty, const struct rkv_chore *chore)
{
    static const struct rkv_chore none;
    chore = chore ? chore : &none;
    rkv_lock(&duty->mutex);
    if (!rkv_bytes_equal((struct rkv_bytes){chore, sizeof *chore},
                         (struct rkv_bytes){&duty->chore, sizeof *chore})) {
        duty->chore = *chore;
        duty->replaced = true;
        rkv_wake_one(&duty->assigned);
        wake(duty);
    }
    rkv_unlock(&duty->mutex);
}

struct rkv_progress rkv_duty_progress(struct rkv_duty *duty)
{
    rkv_lock(&duty->mutex);
    struct rkv_progress progress = duty->replaced ? afresh(&duty->progress) : duty->progress;
    progress.ended |= duty->chore.kind == RKV_CHORE_NONE && duty->aside;
    rkv_unlock(&duty->mutex);
    return progress;
}
