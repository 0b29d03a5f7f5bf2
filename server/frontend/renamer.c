#include "server/frontend/renamer.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "server/frontend/deletions.h"
#include "server/frontend/route.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"

#define EMPTYING_MS 50   /* between looks at the deletions of dropped namespaces */
#define RETRY_MS 1000    /* after one has failed, or on a member that is no primary */
#define STORE_TRIES 1000 /* a millisecond apart; the names serve no one meanwhile */

/* For which the Redis port waits for its commands to end, before a database changes. */
#define PAUSE_NS_MAX (3 * RKV_NS_PER_S)

struct rkv_renamer {
    struct rkv_service *service;
    struct rkv_sleeper sleeper;
    _Atomic uint64_t reads_until_ns;
    _Atomic uint32_t emptied_ids[RKV_NAMESPACE_NUMBERS];

    pthread_mutex_t mutex;
    bool changing;
    enum rkv_status failure; /* of the change to `next` */
    uint64_t changes_ended, last_failed_change;
    enum rkv_status last_failure;
    struct rkv_error error;  /* of the last failure */
    struct rkv_catalog next; /* the thread's own while it is changing */

    /* The thread's own. */
    struct rkv_catalog current;
    struct rkv_catalog_bytes encoded;
    struct rkv_request request;
    atomic_bool notified;
    uint64_t pause_ms;
};

/* ---- A change */

static void notify(struct rkv_request *request)
{
    RKV_CONTAINER(request, struct rkv_renamer, request)->notified = true;
}

/* Sets *logged if the log has it, even if no replica does. */
static enum rkv_status store(struct rkv_renamer *renamer, bool *logged, struct rkv_error *error)
{
    struct rkv_service *service = renamer->service;
    struct rkv_request *request = &renamer->request;
    rkv_request_begin(request, service->engine, RKV_REQUEST_PUT, rkv_catalog_key());
    request->value = rkv_catalog_encode(&renamer->next, &renamer->encoded);
    request->lane = service->worker_count;
    request->notify = notify;
    enum rkv_step step = RKV_STEP_BUSY;
    for (unsigned tries = 0; step != RKV_STEP_DONE && tries < STORE_TRIES;) {
        renamer->notified = false;
        step = rkv_request_step(request);
        *logged |= step == RKV_STEP_ORDERED || (step == RKV_STEP_DONE && request->status == RKV_OK);
        tries += step == RKV_STEP_BUSY;
        if (step == RKV_STEP_BUSY)
            rkv_nap();
        while (step != RKV_STEP_BUSY && step != RKV_STEP_DONE && !renamer->notified)
            if (!rkv_disk_poll(service->disk, request->lane))
                rkv_nap();
    }
    enum rkv_status status = step == RKV_STEP_DONE ? request->status : RKV_BUSY;
    rkv_fail(error, status, "%s", request->error.text);
    rkv_request_finish(request);
    return status;
}

/* A flush that went on after a swap would delete what is then written to another database. */
static void await_flushes(const struct rkv_service *service)
{
    while (service->gradual_flushes)
        rkv_nap();
}

/* After RKV_OK, no Redis command that the change could affect is under way. */
static enum rkv_status pause_redis_port(struct rkv_service *service, unsigned databases,
                                        struct rkv_error *error)
{
    for (;; await_flushes(service)) {
        service->changing_databases = databases;
        if (!rkv_contexts_await_renamed(service, RKV_PORT_RESP, rkv_now_ns() + PAUSE_NS_MAX))
            return rkv_fail(error, RKV_BUSY,
                            "the databases are unchanged, since a command on the Redis port did "
                            "not end in time; try again");
        if (!service->gradual_flushes)
            return RKV_OK;
        service->changing_databases = 0;
    }
}

static void change(struct rkv_renamer *renamer)
{
    struct rkv_service *service = renamer->service;
    unsigned databases = rkv_namespaces_changed_databases(service->engine, &renamer->next);
    if (databases)
        await_flushes(service);
    rkv_namespaces_announce(service->engine, &renamer->next);
    rkv_contexts_await_renamed(service, RKV_PORT_NATIVE, UINT64_MAX);
    while (rkv_now_ns() < renamer->reads_until_ns)
        rkv_nap();
    rkv_namespaces_revoke(service->engine);

    /* Last, so that Redis clients never wait for native ones. */
    struct rkv_error error = {""};
    enum rkv_status status = databases ? pause_redis_port(service, databases, &error) : RKV_OK;
    bool logged = status == RKV_OK && !service->disk;
    if (status == RKV_OK && service->disk)
        status = store(renamer, &logged, &error);
    rkv_namespaces_copy(service->engine, &renamer->current);
    for (unsigned number = 1; logged && number <= RKV_NAMESPACES_MAX; number++)
        if (rkv_catalog_entry_at(&renamer->next, number).id !=
            rkv_catalog_entry_at(&renamer->current, number).id)
            rkv_namespace_reads_forget(service, number);

    rkv_lock(&renamer->mutex);
    rkv_namespaces_conclude(service->engine, logged);
    service->changing_databases = 0;
    renamer->changing = false;
    renamer->changes_ended++;
    renamer->failure = status;
    if (status != RKV_OK) {
        renamer->last_failed_change = renamer->changes_ended;
        renamer->last_failure = status;
        renamer->error = error;
    }
    rkv_unlock(&renamer->mutex);
    if (status != RKV_OK)
        rkv_report(RKV_WARNING, "changing the namespaces: %s", error.text);
}

/* ---- Dropped namespaces */

/* On the first worker. Asking about a deletion begins it, if this server has not. */
static void empty_dropped(void *argument)
{
    struct rkv_renamer *renamer = argument;
    struct rkv_service *service = renamer->service;
    uint32_t epoch = rkv_route_epoch(service);
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++) {
        const struct rkv_catalog_entry *entry = &renamer->current.entries[number];
        /* Slots that come to a member may bring such keys. */
        if (entry->state != RKV_CATALOG_DROPPED ||
            (!service->member && renamer->emptied_ids[number] == entry->id))
            continue;
        struct rkv_stored_key prefix;
        struct rkv_deletion_report report = {0};
        struct rkv_error error;
        enum rkv_status status = rkv_deletions_ask(
            service->contexts, 0, rkv_key_store(entry->id, (struct rkv_bytes){0}, &prefix), epoch,
            &report, &error);
        renamer->emptied_ids[number] = report.ended ? entry->id : 0;
        renamer->pause_ms =
            rkv_min(renamer->pause_ms, status == RKV_OK && !report.ended ? EMPTYING_MS : RETRY_MS);
    }
}

static void *run(void *argument)
{
    struct rkv_renamer *renamer = argument;
    struct rkv_service *service = renamer->service;
    do {
        rkv_lock(&renamer->mutex);
        bool changing = renamer->changing;
        rkv_unlock(&renamer->mutex);
        if (changing)
            change(renamer);
        /* A member's catalog also changes with its primary's. */
        renamer->pause_ms = service->member ? RETRY_MS : RKV_UNTIL_WOKEN;
        rkv_namespaces_copy(service->engine, &renamer->current);
        if (rkv_catalog_has(&renamer->current, RKV_CATALOG_DROPPED))
            rkv_worker_call(service->workers[0], empty_dropped, renamer);
    } while (rkv_sleeper_sleep(&renamer->sleeper, renamer->pause_ms));
    return NULL;
}

/* ---- Other threads */

/* The mutex is held, and `next` is set. */
static void begin_change(struct rkv_renamer *renamer)
{
    renamer->changing = true;
    renamer->failure = RKV_OK;
    rkv_sleeper_wake(&renamer->sleeper);
}

enum rkv_status rkv_renamer_offer(struct rkv_renamer *renamer, const struct rkv_catalog *catalog,
                                  struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    rkv_lock(&renamer->mutex);
    if (renamer->failure != RKV_OK && renamer->next.generation == catalog->generation) {
        status = rkv_fail(error, renamer->failure, "%s", renamer->error.text);
        renamer->failure = RKV_OK;
    } else if (!renamer->changing && !renamer->sleeper.stopping &&
               catalog->generation > rkv_namespaces_generation(renamer->service->engine)) {
        renamer->next = *catalog;
        begin_change(renamer);
    }
    rkv_unlock(&renamer->mutex);
    return status;
}

static enum rkv_status plan_swap(struct rkv_renamer *renamer, unsigned first, unsigned second,
                                 struct rkv_error *error)
{
    const struct rkv_namespace_name names[] = {rkv_database_name(first), rkv_database_name(second)};
    enum rkv_status status = RKV_OK;
    renamer->failure = RKV_OK; /* which was about the `next` before this one */
    rkv_namespaces_copy(renamer->service->engine, &renamer->next);
    renamer->next.generation++;
    struct rkv_catalog_entry *one = rkv_catalog_edit(&renamer->next, &names[0], &status, error);
    struct rkv_catalog_entry *other =
        one ? rkv_catalog_edit(&renamer->next, &names[1], &status, error) : NULL;
    if (!other)
        return status;
    one->name = names[1];
    other->name = names[0];
    return RKV_OK;
}

enum rkv_status rkv_renamer_swap(struct rkv_renamer *renamer, unsigned first, unsigned second,
                                 uint64_t *change, struct rkv_error *error)
{
    rkv_lock(&renamer->mutex);
    enum rkv_status status = renamer->changing || renamer->sleeper.stopping
                                 ? rkv_fail(error, RKV_BUSY, "the namespaces are being changed")
                                 : plan_swap(renamer, first, second, error);
    if (status == RKV_OK) {
        *change = renamer->changes_ended + 1;
        begin_change(renamer);
    }
    rkv_unlock(&renamer->mutex);
    return status;
}

bool rkv_renamer_has_ended(struct rkv_renamer *renamer, uint64_t change, enum rkv_status *status,
                           struct rkv_error *error)
{
    rkv_lock(&renamer->mutex);
    bool ended = change <= renamer->changes_ended;
    /* Only the last failure is remembered. */
    if (ended && change <= renamer->last_failed_change)
        *status = rkv_fail(error,
                           change == renamer->last_failed_change ? renamer->last_failure
                                                                 : RKV_OUTCOME_UNKNOWN,
                           "%s", renamer->error.text);
    else if (ended)
        *status = RKV_OK;
    rkv_unlock(&renamer->mutex);
    return ended;
}

void rkv_renamer_await(struct rkv_renamer *renamer)
{
    for (;; rkv_nap()) {
        rkv_lock(&renamer->mutex);
        bool changing = renamer->changing && !renamer->sleeper.stopping;
        rkv_unlock(&renamer->mutex);
        if (!changing)
            return;
    }
}

bool rkv_renamer_has_emptied(struct rkv_renamer *renamer, uint32_t id)
{
    return renamer->emptied_ids[rkv_namespace_number(id)] == id;
}

void rkv_renamer_allow_for_reads(struct rkv_renamer *renamer, uint64_t ms)
{
    renamer->reads_until_ns = rkv_now_ns() + ms * RKV_NS_PER_MS;
}

enum rkv_status rkv_renamer_open(struct rkv_service *service, struct rkv_error *error)
{
    struct rkv_renamer *made = service->renamer = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail_no_memory(error);
    made->service = service;
    rkv_mutex_init(&made->mutex);
    rkv_sleeper_init(&made->sleeper);
    return rkv_thread_start(&made->sleeper.thread, "namespaces", run, made, error);
}

void rkv_renamer_stop(struct rkv_renamer *renamer)
{
    if (renamer)
        rkv_sleeper_stop(&renamer->sleeper);
}

void rkv_renamer_close(struct rkv_renamer *renamer)
{
    free(renamer);
}
