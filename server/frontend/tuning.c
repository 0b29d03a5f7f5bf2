#include "server/frontend/tuning.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/config/settings.h"
#include "server/frontend/context.h"
#include "server/net/rdma/listener.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"

/* Each is a number or a choice, and apply() passes it on. */
static const char *const live_names[] = {
    "log-level",        "slowlog-us",        "slowlog-entries", "max-connections",
    "stall-timeout-ms", "poll-us",           "disk-budget",     "when-disk-full",
    "pin-percent",      "script-timeout-ms", "script-memory",
};

struct rkv_tuning {
    struct rkv_service *service;
    pthread_mutex_t mutex;
    struct rkv_config config, trial;
};

static void apply(struct rkv_service *service, const struct rkv_config *config)
{
    rkv_report_from((enum rkv_level)config->log_level);
    rkv_slowlog_resize(service->slowlog, config->slowlog_entries);
    service->connections_max = (unsigned)config->max_connections;
    if (service->rdma)
        rkv_rdma_listener_set_limit(service->rdma, (unsigned)config->max_connections);
    service->stall_ticks = (unsigned)((config->stall_timeout_ms + RKV_TICK_MS - 1) / RKV_TICK_MS);
    service->script_ms_max = config->script_timeout_ms;
    service->script_bytes_max = config->script_memory;
    for (unsigned i = 0; i < service->worker_count; i++) {
        rkv_meter_set_threshold(&service->contexts[i].meter, config->slowlog_us * RKV_NS_PER_US);
        rkv_worker_set_poll_ns(service->workers[i], config->poll_us * RKV_NS_PER_US);
    }
}

/* The one step that can fail, so it comes first. */
static enum rkv_status apply_budget(struct rkv_service *service, const struct rkv_config *old,
                                    const struct rkv_config *next, struct rkv_error *error)
{
    bool evicts = next->when_disk_full == RKV_WHEN_FULL_EVICT;
    bool same =
        next->disk_budget == old->disk_budget && next->when_disk_full == old->when_disk_full;
    if (same && next->pin_percent == old->pin_percent)
        return RKV_OK;
    if (!service->disk && !same)
        return rkv_fail(error, RKV_INVALID,
                        "a server with --durability none has no disk budget; --memory bounds it");
    if (service->disk && evicts && !next->disk_budget)
        return rkv_fail(error, RKV_INVALID, "when-disk-full evict needs a disk-budget");
    return rkv_engine_set_budget(service->engine, service->disk ? next->disk_budget : 0,
                                 service->disk && evicts, (unsigned)next->pin_percent, error);
}

enum rkv_status rkv_tuning_open(struct rkv_service *service, const struct rkv_config *config,
                                struct rkv_error *error)
{
    struct rkv_tuning *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail_no_memory(error);
    made->service = service;
    made->config = *config;
    rkv_mutex_init(&made->mutex);
    apply(service, config);
    service->tuning = made;
    return RKV_OK;
}

void rkv_tuning_close(struct rkv_tuning *tuning)
{
    free(tuning);
}

void rkv_tuning_copy(struct rkv_tuning *tuning, struct rkv_config *config)
{
    rkv_lock(&tuning->mutex);
    for (size_t i = 0; i < RKV_COUNT(live_names); i++) {
        size_t offset = rkv_setting_find(live_names[i], NULL)->offset;
        memcpy((char *)config + offset, (const char *)&tuning->config + offset, sizeof(uint64_t));
    }
    rkv_unlock(&tuning->mutex);
}

static struct rkv_tuned describe(const struct rkv_config *config, size_t index)
{
    const struct rkv_setting *setting = rkv_setting_find(live_names[index], NULL);
    struct rkv_tuned tuned = {.name = setting->name,
                              .is_number = setting->type != RKV_SETTING_CHOICE};
    memcpy(&tuned.number, (const char *)config + setting->offset, sizeof tuned.number);
    rkv_setting_format(setting, tuned.number, tuned.text, sizeof tuned.text);
    return tuned;
}

bool rkv_tuning_get(struct rkv_tuning *tuning, size_t index, struct rkv_tuned *setting)
{
    if (index >= RKV_COUNT(live_names))
        return false;
    rkv_lock(&tuning->mutex);
    *setting = describe(&tuning->config, index);
    rkv_unlock(&tuning->mutex);
    return true;
}

static enum rkv_status find_live(const char *name, size_t *index, struct rkv_error *error)
{
    const struct rkv_setting *setting = rkv_setting_find(name, error);
    if (!setting)
        return RKV_NOT_FOUND;
    for (*index = 0; *index < RKV_COUNT(live_names); ++*index)
        if (strcmp(setting->name, live_names[*index]) == 0)
            return RKV_OK;
    return rkv_fail(error, RKV_UNSUPPORTED,
                    "%s changes only with a restart; `kvctl config get` lists those that need none",
                    setting->name);
}

enum rkv_status rkv_tuning_find(struct rkv_tuning *tuning, const char *name,
                                struct rkv_tuned *setting, struct rkv_error *error)
{
    size_t index;
    enum rkv_status status = find_live(name, &index, error);
    if (status == RKV_OK)
        RKV_ASSERT(rkv_tuning_get(tuning, index, setting));
    return status;
}

static bool copy_text(struct rkv_bytes word, char *out, size_t capacity)
{
    if (word.size >= capacity || !rkv_is_text(word))
        return false;
    rkv_copy(out, word);
    out[word.size] = '\0';
    return true;
}

enum rkv_status rkv_tuning_change_of(struct rkv_bytes name, struct rkv_bytes value,
                                     struct rkv_tuning_change *change, struct rkv_error *error)
{
    if (copy_text(name, change->name, sizeof change->name) &&
        copy_text(value, change->value, sizeof change->value))
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID, "a setting's name and value are text of up to %zu bytes",
                    sizeof change->name - 1);
}

/* The mutex is held. */
static enum rkv_status try_changes(struct rkv_tuning *tuning,
                                   const struct rkv_tuning_change *changes, size_t count,
                                   struct rkv_error *error)
{
    bool seen[RKV_COUNT(live_names)] = {0};
    tuning->trial = tuning->config;
    for (const struct rkv_tuning_change *change = changes; change < changes + count; change++) {
        size_t index;
        enum rkv_status status = find_live(change->name, &index, error);
        if (status == RKV_OK && seen[index])
            status = rkv_fail(error, RKV_INVALID, "%s is given twice", live_names[index]);
        if (status == RKV_OK)
            status = rkv_setting_apply(rkv_setting_find(change->name, NULL), change->value, false,
                                       &tuning->trial, error);
        if (status != RKV_OK)
            return status;
        seen[index] = true;
    }
    return RKV_OK;
}

/* A warning, since the server now differs from its flags and its file. */
static void report_changes(const struct rkv_tuning *tuning, const char *peer)
{
    for (size_t i = 0; i < RKV_COUNT(live_names); i++) {
        struct rkv_tuned old = describe(&tuning->config, i), next = describe(&tuning->trial, i);
        if (old.number != next.number)
            rkv_report(RKV_WARNING, "%s has changed %s from %s to %s, until the next start", peer,
                       old.name, old.text, next.text);
    }
}

enum rkv_status rkv_tuning_set(struct rkv_tuning *tuning, const struct rkv_tuning_change *changes,
                               size_t count, const char *peer, struct rkv_error *error)
{
    rkv_lock(&tuning->mutex);
    enum rkv_status status = try_changes(tuning, changes, count, error);
    if (status == RKV_OK)
        status = apply_budget(tuning->service, &tuning->config, &tuning->trial, error);
    if (status == RKV_OK) {
        rkv_report_from((enum rkv_level)rkv_min(tuning->config.log_level, tuning->trial.log_level));
        report_changes(tuning, peer);
        tuning->config = tuning->trial;
        apply(tuning->service, &tuning->config);
    }
    rkv_unlock(&tuning->mutex);
    return status;
}
