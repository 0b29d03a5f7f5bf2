#include "server/net/rdma/listener.h"

#include <errno.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "server/net/rdma/admit.h"
#include "server/net/rdma/changes.h"
#include "server/net/rdma/end.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"

#define LOOK_NS (2 * RKV_NS_PER_S)
#define CLOSING_MS 5 /* between looks at a device that is closing */
/* A device's node and its addresses appear a little after the device. So a change is followed by
 * surveys at doubling intervals: up to the first of these, or while they fail, to the second. */
#define SURVEY_NS_MIN (250 * RKV_NS_PER_MS)
#define SETTLED_NS (4 * RKV_NS_PER_S)
#define SURVEY_NS_MAX (16 * RKV_NS_PER_S)
/* Closing waits this long for last messages to arrive. */
#define CLOSE_ROUNDS 50
#define CLOSE_ROUND_NS (2 * RKV_NS_PER_MS)

struct rkv_rdma_listener {
    struct rkv_survey survey;
    struct rkv_rdma_admission admission;
    struct rkv_changes changes;
    _Atomic uint16_t *iwarp_port;
    struct rkv_thread thread;
    int stop_fd;
    uint64_t look_ns, survey_ns, survey_gap_ns; /* the second is UINT64_MAX if none is due */
    struct rkv_error failure;                   /* of the last survey; empty if it had none */

    /* Any thread may read these; the last under the mutex. */
    _Atomic enum rkv_rdma_service service;
    _Atomic uint64_t devices, async_events;
    pthread_mutex_t mutex;
    struct rkv_error loss;

    struct rkv_rdma_worker workers[];
};

/* ---- Surveys */

static void publish(struct rkv_rdma_listener *self)
{
    const struct rkv_survey *survey = &self->survey;
    bool serves = false;
    uint64_t devices = 0;
    for (unsigned i = 0; i < survey->address_count; i++)
        serves |= survey->addresses[i].present;
    for (unsigned i = 0; i < survey->device_count; i++)
        devices += !survey->devices[i]->closing;
    rkv_lock(&self->mutex);
    self->loss = *self->failure.text ? self->failure : survey->loss;
    rkv_unlock(&self->mutex);
    *self->iwarp_port = survey->iwarp_port;
    self->devices = devices;
    self->service = serves ? RKV_RDMA_SERVED : self->service ? RKV_RDMA_LOST : RKV_RDMA_NOT_SERVED;
}

static void survey_soon(struct rkv_rdma_listener *self)
{
    self->survey_ns = 0;
    self->survey_gap_ns = SURVEY_NS_MIN;
}

static void survey_again(struct rkv_rdma_listener *self)
{
    struct rkv_error error;
    bool failed = rkv_survey_run(&self->survey, false, &error) != RKV_OK;
    if (failed && strcmp(error.text, self->failure.text) != 0)
        rkv_report(RKV_WARNING, "%s; trying again", error.text);
    self->failure = failed ? error : (struct rkv_error){""};
    self->survey_ns = failed || self->survey_gap_ns <= SETTLED_NS
                          ? rkv_now_ns() + self->survey_gap_ns
                          : UINT64_MAX;
    self->survey_gap_ns = rkv_min(2 * self->survey_gap_ns, SURVEY_NS_MAX);
}

/* ---- Events */

/* Why the event ends its connection, or NULL if it does not. */
static const char *loss_reason(enum rdma_cm_event_type type)
{
    switch (type) {
    case RDMA_CM_EVENT_DISCONNECTED:
        return "the peer closed the connection";
    case RDMA_CM_EVENT_REJECTED:
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
        return "the peer did not finish connecting";
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        return "the RDMA device was removed";
    default:
        return NULL;
    }
}

static void handle_event(struct rkv_rdma_listener *self, struct rdma_cm_event *event)
{
    enum rdma_cm_event_type type = event->event;
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
        rkv_rdma_admit(&self->admission, &self->survey, event);
        return;
    }
    struct rkv_served_address *served = rkv_survey_find(&self->survey, event->id);
    if (event->id->context && loss_reason(type))
        rkv_end_lose(event->id->context, loss_reason(type));
    (void)rdma_ack_cm_event(event); /* destroying an id waits for this */
    if (served && type == RDMA_CM_EVENT_DEVICE_REMOVAL)
        rkv_survey_drop_device(&self->survey, served->device, true);
    else if (served)
        survey_soon(self);
}

static void take_connection_events(struct rkv_rdma_listener *self)
{
    struct rdma_cm_event *event;
    struct rkv_error error;
    enum rkv_status status;
    while ((status = rkv_cm_next_event(self->survey.events, &event, &error)) == RKV_OK)
        handle_event(self, event);
    if (status != RKV_NOT_FOUND) {
        rkv_report(RKV_WARNING, "%s", error.text);
        rkv_nap();
    }
}

/* Waits for events, and handles them. False once the listener is closing. */
static bool take_turn(struct rkv_rdma_listener *self)
{
    enum {
        STOP,
        CHANGES,
        CONNECTIONS,
        DEVICES
    };
    struct rkv_survey *survey = &self->survey;
    bool closing = rkv_survey_reap(survey);
    struct pollfd waited[DEVICES + RKV_SERVED_DEVICES_MAX] = {
        [STOP] = {self->stop_fd, POLLIN, 0},
        [CHANGES] = {self->changes.fd, POLLIN, 0},
        [CONNECTIONS] = {survey->events ? survey->events->fd : -1, POLLIN, 0}};
    unsigned devices = survey->device_count;
    for (unsigned i = 0; i < devices; i++) {
        const struct rkv_device *device = survey->devices[i];
        waited[DEVICES + i] =
            (struct pollfd){device->failed ? -1 : device->domain->context->async_fd, POLLIN, 0};
    }
    uint64_t now_ns = rkv_now_ns(), wake_ns = rkv_min(self->look_ns, self->survey_ns);
    uint64_t wait_ms = (wake_ns - rkv_min(now_ns, wake_ns)) / RKV_NS_PER_MS + 1;
    if (poll(waited, DEVICES + devices, closing ? CLOSING_MS : (int)wait_ms) < 0)
        rkv_nap(); /* out of memory, for now */

    if (waited[CONNECTIONS].revents)
        take_connection_events(self);
    for (unsigned i = 0; i < devices; i++) {
        if (!waited[DEVICES + i].revents)
            continue;
        self->async_events += rkv_device_take_events(survey->devices[i]);
        if (survey->devices[i]->failed)
            survey_soon(self);
    }
    now_ns = rkv_now_ns();
    if (waited[CHANGES].revents || now_ns >= self->look_ns) {
        self->look_ns = now_ns + LOOK_NS;
        if (rkv_changes_look(&self->changes))
            survey_soon(self);
    }
    if (now_ns >= self->survey_ns)
        survey_again(self);
    publish(self);
    return !waited[STOP].revents;
}

static void *listen_for_events(void *context)
{
    while (take_turn(context))
        continue;
    return NULL;
}

/* ---- Opening and closing */

static enum rkv_status begin_serving(struct rkv_rdma_listener *self, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    bool may_serve = false;
    for (unsigned i = 0; i < self->survey.wanted_count; i++)
        may_serve |= !rkv_cm_is_loopback((const struct sockaddr *)&self->survey.wanted[i]);
    if (may_serve && (self->stop_fd = eventfd(0, EFD_CLOEXEC)) < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create an eventfd");
    if (may_serve)
        status = rkv_changes_open(&self->changes, error);
    if (status == RKV_OK && may_serve && rkv_authenticator_required(self->admission.authenticator))
        status = rkv_challenges_open(&self->admission.challenges, error);
    if (status == RKV_OK && self->survey.wanted_count)
        status = rkv_survey_run(&self->survey, true, error);
    publish(self);
    return status;
}

enum rkv_status rkv_rdma_listener_open(const struct rkv_rdma_options *options,
                                       struct rkv_rdma_listener **listener, struct rkv_error *error)
{
    size_t bytes =
        sizeof(struct rkv_rdma_listener) + options->worker_count * sizeof(struct rkv_rdma_worker);
    struct rkv_rdma_listener *self = aligned_alloc(_Alignof(struct rkv_rdma_listener), bytes);
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for the RDMA listener");
    memset(self, 0, bytes);
    for (unsigned i = 0; i < options->worker_count; i++) {
        self->workers[i].worker = options->workers[i];
        /* So that a rail meant for another server, or an earlier run, finds no connection. */
        self->workers[i].serial = randombytes_random();
        rkv_list_init(&self->workers[i].rail_sets);
    }
    struct rkv_survey *survey = &self->survey;
    survey->wanted = options->addresses;
    survey->wanted_count = options->address_count;
    survey->device_options =
        (struct rkv_device_options){self->workers, options->worker_count, options->arena,
                                    options->geometry, options->traffic_class};
    survey->has_secret = options->authenticator;
    survey->iwarp_port = options->iwarp_port;
    survey->may_expose = options->may_expose;
    survey->context = options->context;
    self->admission = (struct rkv_rdma_admission){
        .frontend = options->frontend,
        .authenticator = options->authenticator,
        .connections_max = options->connections_max,
        .heartbeat_ticks = (unsigned)rkv_max(options->heartbeat_ticks, 1),
    };
    self->iwarp_port = &options->frontend->iwarp_port;
    self->stop_fd = self->changes.fd = -1;
    self->survey_ns = UINT64_MAX;
    rkv_mutex_init(&self->mutex);
    enum rkv_status status = begin_serving(self, error);
    if (status != RKV_OK) {
        rkv_rdma_listener_close(self);
        return status;
    }
    *listener = self;
    return RKV_OK;
}

enum rkv_status rkv_rdma_listener_start(struct rkv_rdma_listener *listener, struct rkv_error *error)
{
    if (listener->stop_fd < 0)
        return RKV_OK;
    return rkv_thread_start(&listener->thread, "rkv-rdma", listen_for_events, listener, error);
}

void rkv_rdma_listener_set_limit(struct rkv_rdma_listener *listener, unsigned connections_max)
{
    listener->admission.connections_max = connections_max;
}

static void pause_a_round(void)
{
    struct timespec pause = rkv_timespec(CLOSE_ROUND_NS);
    (void)nanosleep(&pause, NULL);
}

void rkv_rdma_listener_close(struct rkv_rdma_listener *listener)
{
    if (!listener)
        return;
    struct rkv_survey *survey = &listener->survey;
    if (listener->stop_fd >= 0) {
        RKV_ASSERT(eventfd_write(listener->stop_fd, 1) == 0);
        rkv_thread_join(&listener->thread);
        close(listener->stop_fd);
    }
    for (unsigned round = 0; listener->admission.connections > 0 && round < CLOSE_ROUNDS; round++)
        pause_a_round();
    for (unsigned i = 0; i < survey->device_count; i++)
        rkv_device_begin_closing(survey->devices[i], "the server is stopping");
    while (rkv_survey_reap(survey))
        pause_a_round();
    rkv_survey_close(survey);
    rkv_changes_close(&listener->changes);
    free(listener->admission.challenges);
    free(listener);
}

/* ---- For other threads */

enum rkv_rdma_service rkv_rdma_listener_service(const struct rkv_rdma_listener *listener)
{
    return listener ? listener->service : RKV_RDMA_NOT_SERVED;
}

enum rkv_status rkv_rdma_listener_check(struct rkv_rdma_listener *listener, struct rkv_error *why)
{
    if (rkv_rdma_listener_service(listener) != RKV_RDMA_LOST)
        return RKV_OK;
    rkv_lock(&listener->mutex);
    rkv_fail(why, RKV_UNAVAILABLE, RKV_RDMA_IS_DOWN ": %s", listener->loss.text);
    rkv_unlock(&listener->mutex);
    return RKV_UNAVAILABLE;
}

size_t rkv_rdma_listener_stats(const struct rkv_rdma_listener *listener, char *out, size_t capacity)
{
    static const struct {
        const char *name;
        size_t offset; /* of a counter that each worker has */
    } counters[] = {
        {"queue_pairs", offsetof(struct rkv_rdma_worker, queue_pairs)},
        {"rails", offsetof(struct rkv_rdma_worker, rails)},
        {"rail_bytes_in", offsetof(struct rkv_rdma_worker, rail_bytes)},
        {"messages_in", offsetof(struct rkv_rdma_worker, counters.messages_in)},
        {"messages_out", offsetof(struct rkv_rdma_worker, counters.messages_out)},
        {"doorbells", offsetof(struct rkv_rdma_worker, counters.doorbells)},
        {"inline_sends", offsetof(struct rkv_rdma_worker, counters.inline_sends)},
        {"signalled_sends", offsetof(struct rkv_rdma_worker, counters.signalled_sends)},
        {"heartbeats", offsetof(struct rkv_rdma_worker, counters.heartbeats)},
        {"completion_errors", offsetof(struct rkv_rdma_worker, counters.completion_errors)},
    };
    unsigned workers = listener ? listener->survey.device_options.worker_count : 0;
    size_t used =
        rkv_format(out, capacity, "rdma_devices %" PRIu64 "\n", listener ? listener->devices : 0);
    for (size_t i = 0; i < RKV_COUNT(counters); i++) {
        uint64_t sum = 0;
        for (unsigned worker = 0; worker < workers; worker++) {
            const char *own = (const char *)&listener->workers[worker];
            sum += *(const _Atomic uint64_t *)(const void *)(own + counters[i].offset);
        }
        used +=
            rkv_format(out + used, capacity - used, "rdma_%s %" PRIu64 "\n", counters[i].name, sum);
    }
    return used + rkv_format(out + used, capacity - used, "rdma_async_events %" PRIu64 "\n",
                             listener ? listener->async_events : 0);
}
