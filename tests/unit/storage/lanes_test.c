/* Many threads that append at once, each calling the tickets of its own lane. */
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "server/runtime/thread.h"
#include "server/storage/copies.h"
#include "server/storage/record.h"
#include "tests/unit/storage/rig.h"

#define THREADS_MAX 16
#define KEYS 24
#define WRITES_IN_FLIGHT 8
#define ROUNDS 60

/* What a server keeps of a key: writes of it are published in the order of the log. */
struct ordered_key {
    pthread_mutex_t mutex;
    struct rkv_path name;
    struct rkv_ticket_place last; /* of its newest write */
    uint64_t last_version, last_bytes;
    _Atomic uint64_t published_end, published_version;
};

struct ordered_write {
    struct rkv_ticket ticket;
    struct ordered_key *key;
    struct rkv_ticket_place earlier; /* the write of that key before it */
    bool deferred;
    enum rkv_status status;
    _Atomic bool done;
};

struct crowd;

struct crowd_member {
    struct crowd *crowd;
    struct rkv_thread thread;
    unsigned lane;
    int watcher;
    uint64_t random;
};

struct crowd {
    struct rkv_rig *rig;
    unsigned count;
    uint64_t rounds;
    struct crowd_member members[THREADS_MAX];
    struct ordered_key keys[KEYS];
    _Atomic uint64_t changes;
    _Atomic unsigned running;
    _Atomic bool paused, stopping;
};

static struct rkv_ticket_place publish(struct rkv_ticket *ticket, enum rkv_status status,
                                       const char *cause)
{
    (void)cause;
    struct ordered_write *write = RKV_CONTAINER(ticket, struct ordered_write, ticket);
    struct ordered_key *key = write->key;
    if (ticket->version % 16 == 0) /* so that others find this lane in the middle of a call */
        sched_yield();
    rkv_lock(&key->mutex);
    struct rkv_ticket_place earlier = write->earlier;
    if (key->published_end == earlier.end) {
        RKV_ASSERT(ticket->version > key->published_version);
        key->published_end = ticket->end;
        key->published_version = ticket->version;
        earlier = (struct rkv_ticket_place){0};
    } else {
        RKV_ASSERT(!write->deferred); /* no thread may call it again before the earlier write */
        write->deferred = true;
    }
    rkv_unlock(&key->mutex);
    if (!earlier.end) {
        write->status = status;
        write->done = true;
    }
    return earlier;
}

/* With `padded`, as a transaction whose second change is a mark. */
static enum rkv_status append(struct crowd *crowd, struct ordered_write *write,
                              struct ordered_key *key, unsigned lane, uint64_t bytes, bool padded)
{
    char value[RKV_INLINE_BYTES_MAX];
    rkv_fill(value, bytes, bytes);
    const struct rkv_change changes[] = {
        {RKV_CHANGE_PUT, rkv_text(key->name.text), .value = {value, bytes}},
        {.kind = RKV_CHANGE_MARK}};
    rkv_lock(&key->mutex);
    *write =
        (struct ordered_write){{.lane = lane, .committed = publish}, key, .earlier = key->last};
    enum rkv_status status =
        rkv_disk_append_all(crowd->rig->disk, changes, 1U + padded, &write->ticket, NULL);
    if (status == RKV_OK) {
        RKV_ASSERT(write->ticket.end > key->last.end && write->ticket.version > key->last_version);
        key->last = (struct rkv_ticket_place){lane, write->ticket.end};
        key->last_version = write->ticket.version;
        key->last_bytes = bytes;
        crowd->changes += 1U + padded;
    }
    rkv_unlock(&key->mutex);
    if (status == RKV_OK && !crowd->rig->options.sync)
        write->done = true;
    return status;
}

/* As a worker does, but only for a millisecond, since nothing here signals that a job has ended. */
static void poll_or_sleep(struct crowd_member *member)
{
    struct epoll_event event;
    if (!rkv_disk_poll(member->crowd->rig->disk, member->lane))
        (void)epoll_wait(member->watcher, &event, 1, 1);
}

static bool note_version(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    RKV_ASSERT(rkv_checksum(item->value.data, item->value.size, 0) ==
               rkv_fill_sum(item->value_bytes, item->value_bytes));
    *(uint64_t *)RKV_CONTAINER(job, struct rkv_test_job, job)->context = item->version;
    return false;
}

/* A get sees every write that was published, and none that is not. */
static void check_get(struct crowd_member *member, const struct ordered_write *own)
{
    struct rkv_rig *rig = member->crowd->rig;
    struct ordered_key *key = own->key;
    uint64_t version = 0, least = rkv_max(key->published_version, own->ticket.version);
    struct rkv_test_job get = {
        .job = {.kind = RKV_JOB_GET, .key = rkv_text(key->name.text), .visit = note_version},
        .context = &version};
    rkv_job_start(rig->disk, &get);
    while (!get.done)
        poll_or_sleep(member);
    RKV_ASSERT(get.status == RKV_OK && version >= least);
    RKV_ASSERT(!rig->options.sync || version <= key->published_version);
}

static void *write_rounds(void *argument)
{
    struct crowd_member *member = argument;
    struct crowd *crowd = member->crowd;
    struct ordered_write writes[WRITES_IN_FLIGHT];
    for (uint64_t round = 0; round < crowd->rounds && !crowd->stopping; round++) {
        for (size_t i = 0; i < WRITES_IN_FLIGHT; i++) {
            uint64_t random = rkv_random(&member->random);
            uint64_t bytes = (random >> 32) % (random % 61 == 0 ? 60000 : 200);
            enum rkv_status status;
            while ((status = append(crowd, &writes[i], &crowd->keys[random % KEYS], member->lane,
                                    bytes, random % 7 == 0)) == RKV_BUSY)
                poll_or_sleep(member);
            RKV_ASSERT(status == RKV_OK);
        }
        for (size_t i = 0; i < WRITES_IN_FLIGHT; i++) {
            while (!writes[i].done)
                poll_or_sleep(member);
            RKV_ASSERT(writes[i].status == RKV_OK);
        }
        if (round % 4 == 0)
            check_get(member, &writes[0]);
    }
    crowd->running--;
    return NULL;
}

static enum rkv_status screen(void *context, struct rkv_bytes key, struct rkv_error *error)
{
    (void)key;
    if (((struct crowd *)context)->paused)
        return rkv_fail(error, RKV_BUSY, "paused");
    sched_yield(); /* so that a pause often comes between the screen and the claim */
    return RKV_OK;
}

static void ignore(void *context)
{
    (void)context;
}

/* The last lane is left to the test's own thread. */
static struct crowd *open_crowd(struct rkv_rig *rig, unsigned count, bool shared)
{
    struct crowd *crowd = calloc(1, sizeof *crowd);
    assert_non_null(crowd);
    crowd->rig = rig;
    crowd->running = crowd->count = count;
    crowd->rounds = ROUNDS * rkv_test_rounds(1);
    for (uint64_t i = 0; i < KEYS; i++) {
        rkv_mutex_init(&crowd->keys[i].mutex);
        crowd->keys[i].name = rkv_numbered(i);
    }
    rig->options.lanes = count + 1;
    rig->options.log_bytes_max = RKV_MIB; /* so that checkpoints come often */
    if (shared)
        rig->options.sharing = (struct rkv_disk_sharing){RKV_BACKLOG_BYTES_MIN, crowd,
                                                         .screen = screen, .moved = ignore};
    RKV_DO(rig, rkv_rig_open(rig));
    for (unsigned i = 0; i < count; i++) {
        struct crowd_member *member = &crowd->members[i];
        *member = (struct crowd_member){crowd, .lane = i, .watcher = epoll_create1(EPOLL_CLOEXEC),
                                        .random = rkv_test_seed() * THREADS_MAX + i};
        struct epoll_event event = {.events = EPOLLIN | EPOLLET};
        assert_int_equal(
            epoll_ctl(member->watcher, EPOLL_CTL_ADD, rkv_disk_descriptor(rig->disk, i), &event),
            0);
    }
    return crowd;
}

static void start_crowd(struct crowd *crowd)
{
    for (unsigned i = 0; i < crowd->count; i++)
        RKV_DO(crowd->rig, rkv_thread_start(&crowd->members[i].thread, "append", write_rounds,
                                            &crowd->members[i], NULL));
}

static void free_crowd(struct crowd *crowd)
{
    for (unsigned i = 0; i < crowd->count; i++) {
        rkv_thread_join(&crowd->members[i].thread);
        assert_int_equal(close(crowd->members[i].watcher), 0);
    }
    free(crowd);
}

static void write_together(struct rkv_rig *rig, unsigned count, bool sync)
{
    rig->options.sync = sync;
    struct crowd *crowd = open_crowd(rig, count, false);
    start_crowd(crowd);
    RKV_AWAIT(rig, !crowd->running && rkv_rig_stat(rig, "log_unsynced_bytes") == 0);
    assert_int_equal(rkv_rig_stat(rig, "log_changes"), crowd->changes);
    assert_true(rkv_rig_stat(rig, "checkpoints") > 0);

    rkv_rig_crash(rig, RKV_POWER_CUT_KEEPING_NOTHING);
    RKV_DO(rig, rkv_rig_open(rig));
    for (const struct ordered_key *key = crowd->keys; key < crowd->keys + KEYS; key++) {
        struct rkv_found found;
        RKV_DO(rig, rkv_rig_get(rig, rkv_text(key->name.text), &found));
        assert_int_equal(found.version, key->last_version);
        assert_int_equal(found.sum, rkv_fill_sum(key->last_bytes, key->last_bytes));
    }
    free_crowd(crowd);
}

static void writes_of_8_threads_are_published_in_order_and_survive_a_power_cut(void **state)
{
    write_together(*state, 8, true);
}

static void so_are_those_of_16(void **state)
{
    write_together(*state, 16, true);
}

static void without_sync_a_get_sees_what_16_threads_have_appended(void **state)
{
    write_together(*state, 16, false);
}

/* Reads the backlog on from `from`, and checks that its versions follow on. */
static void read_backlog(struct rkv_rig *rig, struct rkv_positions *from, uint64_t until)
{
    struct rkv_cut cut = {.from = from->appended, .until = until, .bytes_wanted = SIZE_MAX};
    RKV_DO(rig, rkv_disk_cut(rig->disk, &cut, &rig->error));
    assert_int_equal(cut.end, until);
    for (uint64_t at = 0; at < cut.end - cut.from;) {
        const struct rkv_logged *record = (const void *)(cut.memory + at);
        assert_true(rkv_logged_is_whole(record, cut.end - cut.from - at));
        assert_int_equal(record->version, ++from->version);
        at += rkv_logged_bytes(record);
    }
    from->appended = until;
    free(cut.memory);
}

static void no_write_appears_past_the_positions_read_in_a_pause(void **state)
{
    struct rkv_rig *rig = *state;
    struct crowd *crowd = open_crowd(rig, 16, true);
    struct rkv_positions read = rkv_disk_positions(rig->disk);
    crowd->rounds = UINT64_MAX;
    start_crowd(crowd);
    for (unsigned pause = 0; pause < 40; pause++) {
        uint64_t changes = crowd->changes;
        RKV_AWAIT(rig, crowd->changes > changes + 50);
        crowd->paused = true;
        struct rkv_positions paused = rkv_disk_positions(rig->disk);
        read_backlog(rig, &read, paused.appended);
        assert_int_equal(read.version, paused.version);
        RKV_AWAIT(rig, rkv_disk_positions(rig->disk).committed >= paused.appended);
        assert_int_equal(rkv_disk_positions(rig->disk).appended, paused.appended);
        crowd->paused = false;
    }
    crowd->stopping = true;
    RKV_AWAIT(rig, !crowd->running);
    free_crowd(crowd);
}

static bool is_signalled(const struct crowd *crowd, unsigned lane)
{
    struct epoll_event event;
    return epoll_wait(crowd->members[lane].watcher, &event, 1, 0) == 1;
}

/* Polls as that lane's worker, until all that is appended is durable. */
static void sync_as(struct rkv_rig *rig, unsigned lane)
{
    uint64_t end = rkv_disk_positions(rig->disk).appended;
    while (rkv_disk_poll(rig->disk, lane) || rkv_disk_positions(rig->disk).synced < end)
        sched_yield();
}

static void a_lane_is_signalled_for_its_own_tickets_and_lane_0_serves_the_last(void **state)
{
    struct rkv_rig *rig = *state;
    struct crowd *crowd = open_crowd(rig, 4, false);
    struct ordered_write writes[5];
    RKV_DO(rig, append(crowd, &writes[1], &crowd->keys[1], 1, 10, false));
    RKV_DO(rig, append(crowd, &writes[2], &crowd->keys[2], 2, 10, false));
    RKV_DO(rig, append(crowd, &writes[4], &crowd->keys[4], 4, 10, false));
    sync_as(rig, 1);
    assert_true(writes[1].done && !writes[2].done && !writes[4].done);
    assert_true(!is_signalled(crowd, 1) && is_signalled(crowd, 2) && !is_signalled(crowd, 3));
    assert_true(rkv_disk_poll(rig->disk, 0) && writes[4].done && !writes[2].done);
    assert_true(rkv_disk_poll(rig->disk, 2) && writes[2].done);
    free_crowd(crowd);
}

static void an_earlier_write_is_called_first_though_nobody_polls_its_lane(void **state)
{
    struct rkv_rig *rig = *state;
    struct crowd *crowd = open_crowd(rig, 4, false);
    struct ordered_write writes[3], later;
    for (unsigned i = 0; i < 3; i++)
        RKV_DO(rig, append(crowd, &writes[i], crowd->keys, 3 - i, 10, false));
    RKV_DO(rig, append(crowd, &later, &crowd->keys[1], 3, 10, false));
    sync_as(rig, 1);
    assert_true(writes[0].done && writes[1].done && writes[2].done && !later.done);
    assert_true(rkv_disk_poll(rig->disk, 3) && later.done);
    free_crowd(crowd);
}

static void abandoning_keeps_that_order_and_spares_what_is_committed(void **state)
{
    struct rkv_rig *rig = *state;
    struct crowd *crowd = open_crowd(rig, 4, true);
    struct ordered_write writes[4];
    rkv_disk_set_watermark(rig->disk, 0);
    for (unsigned i = 0; i < 4; i++)
        RKV_DO(rig, append(crowd, &writes[i], crowd->keys, 4 - i, 10, false));
    rkv_disk_set_watermark(rig->disk, writes[0].ticket.end);
    sync_as(rig, 1);
    rkv_disk_unconfirm(rig->disk, "too few copies");
    rkv_disk_abandon(rig->disk, "deposed");
    for (unsigned i = 0; i < 4; i++) {
        assert_true(writes[i].done);
        assert_int_equal(writes[i].status, i ? RKV_OUTCOME_UNKNOWN : RKV_OK);
        assert_int_equal(writes[i].ticket.unconfirmed != NULL, i > 0);
    }
    free_crowd(crowd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_SIMULATED(writes_of_8_threads_are_published_in_order_and_survive_a_power_cut),
        RKV_SIMULATED(so_are_those_of_16),
        RKV_SIMULATED(without_sync_a_get_sees_what_16_threads_have_appended),
        RKV_IN_MEMORY(no_write_appears_past_the_positions_read_in_a_pause),
        RKV_IN_MEMORY(a_lane_is_signalled_for_its_own_tickets_and_lane_0_serves_the_last),
        RKV_IN_MEMORY(an_earlier_write_is_called_first_though_nobody_polls_its_lane),
        RKV_IN_MEMORY(abandoning_keeps_that_order_and_spares_what_is_committed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
