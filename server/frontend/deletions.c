#include "server/frontend/deletions.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/engine/prefix.h"
#include "server/frontend/route.h"
#include "server/runtime/report.h"

struct deletion {
    struct rkv_list node; /* in `running` or `stopped` */
    uint64_t id;
    enum {
        RUNNING,
        ENDED,
        FAILED,     /* and no one has been told */
        UNFINISHED, /* new, or its failure has been told */
    } state;
    enum rkv_status failure;
    struct rkv_error error;
    uint64_t unreported; /* keys deleted */

    /* While it is running, these are the runner's, which needs no lock for them. */
    uint32_t epoch; /* of the map under which every round since the cursor's start has run */
    struct rkv_prefix_cursor cursor;

    size_t prefix_bytes;
    uint8_t prefix[];
};

struct rkv_deletions {
    pthread_mutex_t mutex;
    struct rkv_list running; /* the first has its turn */
    struct rkv_list stopped; /* oldest first */
    unsigned count, running_count;
    uint64_t deleted;

    /* The runner, which is on the worker that began a deletion when none was running. */
    struct rkv_worker_context *context; /* NULL while there is none */
    struct rkv_task task;
    struct rkv_prefix_round *round;
    struct deletion *current; /* whose round has begun */
};

static struct deletion *deletion_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct deletion, node);
}

static struct rkv_bytes prefix_of(const struct deletion *deletion)
{
    return (struct rkv_bytes){deletion->prefix, deletion->prefix_bytes};
}

/* ---- The runner */

static uint32_t epoch_of(const struct rkv_service *service)
{
    return service->member ? rkv_route_epoch(service) : 0;
}

static void notify(void *argument)
{
    struct rkv_deletions *deletions = argument;
    rkv_worker_post(deletions->context->worker, &deletions->task);
}

static bool is_foreign(void *argument, struct rkv_bytes key)
{
    const struct rkv_deletions *deletions = argument;
    return rkv_route_find(deletions->context->service, (int)rkv_slot_of(key), NULL) ==
           RKV_WRONG_SHARD;
}

static void take_turn_later(struct rkv_deletions *deletions)
{
    rkv_list_append(&deletions->context->woken, &deletions->task.node);
    rkv_worker_wake_within(deletions->context->worker, 0);
}

/* Returns whether there is one. If not, the runner has ended, and may already have a successor. */
static bool begin_round(struct rkv_deletions *deletions)
{
    rkv_lock(&deletions->mutex);
    bool goes_on = !rkv_list_empty(&deletions->running) &&
                   !deletions->context->service->draining[RKV_PORT_NATIVE];
    if (goes_on) {
        struct deletion *next = deletions->current = deletion_of(deletions->running.next);
        rkv_prefix_round_begin(deletions->round, prefix_of(next), &next->cursor);
    } else {
        rkv_prefix_round_close(deletions->round);
        deletions->round = NULL;
        deletions->context = NULL;
    }
    rkv_unlock(&deletions->mutex);
    return goes_on;
}

static void fail(const struct rkv_service *service, struct deletion *deletion,
                 const struct rkv_prefix_outcome *outcome)
{
    /* A client takes this status for a refusal, and asks again wherever the map then says. */
    bool lost_role = service->member &&
                     (outcome->status == RKV_WRONG_SHARD || outcome->status == RKV_OUTCOME_UNKNOWN);
    deletion->state = FAILED;
    deletion->failure = rkv_fail(&deletion->error, lost_role ? RKV_UNAVAILABLE : outcome->status,
                                 "a deletion by prefix has stopped: %s", outcome->error.text);
    rkv_report(RKV_WARNING, "%s", deletion->error.text);
}

static void finish_round(struct rkv_deletions *deletions)
{
    const struct rkv_service *service = deletions->context->service;
    struct deletion *deletion = deletions->current;
    struct rkv_prefix_outcome outcome;
    rkv_prefix_round_finish(deletions->round, &outcome);
    deletions->current = NULL;
    /* Slots that have come since may have keys before the cursor. */
    uint32_t epoch = epoch_of(service);
    bool begins_again = epoch != deletion->epoch;

    rkv_lock(&deletions->mutex);
    deletion->unreported += outcome.deleted;
    deletions->deleted += outcome.deleted;
    if (begins_again) {
        deletion->epoch = epoch;
        deletion->cursor.bytes = 0;
    } else if (outcome.was_last) {
        deletion->state = ENDED;
    } else if (outcome.status != RKV_OK && outcome.status != RKV_CANCELLED) {
        fail(service, deletion, &outcome);
    }
    bool runs = deletion->state == RUNNING;
    deletions->running_count -= !runs;
    rkv_list_remove(&deletion->node);
    rkv_list_append(runs ? &deletions->running : &deletions->stopped, &deletion->node);
    rkv_unlock(&deletions->mutex);
}

static void run(struct rkv_task *task)
{
    struct rkv_deletions *deletions = RKV_CONTAINER(task, struct rkv_deletions, task);
    if (!deletions->current && !begin_round(deletions))
        return;
    struct rkv_worker_context *context = deletions->context;
    enum rkv_step step = rkv_prefix_round_step(deletions->round);
    if (step == RKV_STEP_WAITING)
        return;
    if (step == RKV_STEP_BUSY && !context->service->draining[RKV_PORT_NATIVE]) {
        rkv_context_park(context, task);
        return;
    }
    finish_round(deletions);
    take_turn_later(deletions);
}

/* ---- Clients' questions. The mutex is held. */

static struct deletion *find_in(struct rkv_list *list, uint64_t id, struct rkv_bytes prefix)
{
    RKV_LIST_EACH (node, list) {
        struct deletion *deletion = deletion_of(node);
        if (deletion->id == id && rkv_bytes_equal(prefix_of(deletion), prefix))
            return deletion;
    }
    return NULL;
}

/* There is room for one more that runs. NULL if there is no memory. */
static struct deletion *add(struct rkv_deletions *deletions, uint64_t id, struct rkv_bytes prefix)
{
    struct deletion *made = calloc(1, sizeof *made + prefix.size);
    if (!made)
        return NULL;
    made->id = id;
    made->state = UNFINISHED;
    made->prefix_bytes = prefix.size;
    rkv_copy(made->prefix, prefix);
    if (deletions->count == RKV_DELETIONS_MAX)
        free(deletion_of(rkv_list_take(&deletions->stopped)));
    else
        deletions->count++;
    rkv_list_append(&deletions->stopped, &made->node);
    return made;
}

static enum rkv_status start(struct rkv_worker_context *context, struct deletion *deletion,
                             uint32_t epoch, struct rkv_error *error)
{
    struct rkv_deletions *deletions = context->service->deletions;
    if (!deletions->context) {
        deletions->round = rkv_prefix_round_open(&(struct rkv_prefix_terms){
            context->engine, context->lane, deletions, notify, is_foreign});
        if (!deletions->round)
            return rkv_fail_no_memory(error);
        deletions->context = context;
        take_turn_later(deletions);
    }
    deletion->state = RUNNING;
    deletion->epoch = epoch;
    deletion->cursor.bytes = 0;
    deletions->running_count++;
    rkv_list_remove(&deletion->node);
    rkv_list_append(&deletions->running, &deletion->node);
    return RKV_OK;
}

static enum rkv_status check_may_write(const struct rkv_service *service, struct rkv_error *error)
{
    enum rkv_status status = rkv_route_check_serving(service, (struct rkv_bytes){0}, error);
    return status == RKV_OK && service->member
               ? rkv_authority_check_copies(rkv_member_authority(service->member), error)
               : status;
}

static enum rkv_status ask(struct rkv_worker_context *context, uint64_t id, struct rkv_bytes prefix,
                           uint32_t epoch, struct rkv_deletion_report *report,
                           struct rkv_error *error)
{
    struct rkv_deletions *deletions = context->service->deletions;
    struct deletion *deletion = find_in(&deletions->running, id, prefix);
    if (!deletion)
        deletion = find_in(&deletions->stopped, id, prefix);
    if (deletion && deletion->state == FAILED) {
        deletion->state = UNFINISHED;
        return rkv_fail(error, deletion->failure, "%s", deletion->error.text);
    }
    if (!deletion || deletion->state == UNFINISHED ||
        (deletion->state == ENDED && deletion->epoch != epoch)) {
        enum rkv_status status = check_may_write(context->service, error);
        if (status != RKV_OK)
            return status;
        if (deletions->running_count == RKV_DELETIONS_MAX)
            return rkv_fail(error, RKV_NO_RESOURCES,
                            "the server is running its limit of %d deletions by prefix; wait for "
                            "some to end",
                            RKV_DELETIONS_MAX);
        if (!deletion && !(deletion = add(deletions, id, prefix)))
            return rkv_fail_no_memory(error);
        if ((status = start(context, deletion, epoch, error)) != RKV_OK)
            return status;
    }
    *report = (struct rkv_deletion_report){deletion->state == ENDED, deletion->unreported};
    deletion->unreported = 0;
    return RKV_OK;
}

enum rkv_status rkv_deletions_ask(struct rkv_worker_context *context, uint64_t id,
                                  struct rkv_bytes prefix, uint32_t epoch,
                                  struct rkv_deletion_report *report, struct rkv_error *error)
{
    struct rkv_deletions *deletions = context->service->deletions;
    rkv_lock(&deletions->mutex);
    enum rkv_status status = ask(context, id, prefix, epoch, report, error);
    rkv_unlock(&deletions->mutex);
    return status;
}

/* ---- The whole */

size_t rkv_deletions_stats(struct rkv_deletions *deletions, char *out, size_t capacity)
{
    rkv_lock(&deletions->mutex);
    size_t bytes =
        rkv_format(out, capacity, "prefix_deletions %u\nprefix_deleted_keys %" PRIu64 "\n",
                   deletions->running_count, deletions->deleted);
    rkv_unlock(&deletions->mutex);
    return bytes;
}

struct rkv_deletions *rkv_deletions_open(void)
{
    struct rkv_deletions *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    *made = (struct rkv_deletions){.mutex = PTHREAD_MUTEX_INITIALIZER, .task.run = run};
    rkv_list_init(&made->running);
    rkv_list_init(&made->stopped);
    return made;
}

unsigned rkv_deletions_await(struct rkv_deletions *deletions)
{
    while (deletions) {
        rkv_lock(&deletions->mutex);
        bool has_runner = deletions->context;
        unsigned left = deletions->running_count;
        rkv_unlock(&deletions->mutex);
        if (!has_runner)
            return left;
        rkv_nap();
    }
    return 0;
}

void rkv_deletions_close(struct rkv_deletions *deletions)
{
    if (!deletions)
        return;
    rkv_list_splice(&deletions->stopped, &deletions->running);
    RKV_LIST_EACH (node, &deletions->stopped) {
        free(deletion_of(node));
    }
    free(deletions);
}

/* ---- Across a take-over */

#define SECTION "prefix_deletions"

/* In an image, each is followed by its prefix and its cursor. */
struct saved_deletion {
    uint64_t id, unreported, ended, prefix_bytes, cursor_bytes;
};

static void save_list(struct rkv_list *list, struct rkv_image *image)
{
    RKV_LIST_EACH (node, list) {
        const struct deletion *deletion = deletion_of(node);
        if (deletion->state != RUNNING && deletion->state != ENDED)
            continue;
        struct saved_deletion saved = {deletion->id, deletion->unreported, deletion->state == ENDED,
                                       deletion->prefix_bytes, deletion->cursor.bytes};
        rkv_image_append(image, SECTION, &saved, sizeof saved);
        rkv_image_append(image, SECTION, deletion->prefix, deletion->prefix_bytes);
        rkv_image_append(image, SECTION, deletion->cursor.data, deletion->cursor.bytes);
    }
}

void rkv_deletions_save(struct rkv_deletions *deletions, struct rkv_image *image)
{
    save_list(&deletions->stopped, image);
    save_list(&deletions->running, image);
}

struct resumption {
    struct rkv_worker_context *context;
    struct rkv_bytes section;
};

static void resume(void *argument)
{
    struct resumption *call = argument;
    struct rkv_deletions *deletions = call->context->service->deletions;
    struct saved_deletion saved;
    struct rkv_bytes prefix, cursor;
    rkv_lock(&deletions->mutex);
    while (deletions->count < RKV_DELETIONS_MAX &&
           rkv_section_read(&call->section, &saved, sizeof saved) &&
           rkv_section_split(&call->section, saved.prefix_bytes, &prefix) &&
           rkv_section_split(&call->section, saved.cursor_bytes, &cursor)) {
        struct deletion *deletion = add(deletions, saved.id, prefix);
        if (!deletion || cursor.size > sizeof deletion->cursor.data ||
            (!saved.ended && start(call->context, deletion, 0, NULL) != RKV_OK)) {
            rkv_report(RKV_WARNING, "a deletion by prefix is left unfinished");
            continue;
        }
        deletion->state = saved.ended ? ENDED : RUNNING;
        deletion->unreported = saved.unreported;
        deletion->cursor.bytes = cursor.size;
        rkv_copy(deletion->cursor.data, cursor);
    }
    rkv_unlock(&deletions->mutex);
}

void rkv_deletions_resume(struct rkv_service *service, const struct rkv_image *image)
{
    rkv_worker_call(service->workers[0], resume,
                    &(struct resumption){service->contexts, rkv_image_find(image, SECTION)});
}
