/* Many jobs at a time, parts of long values, and reads while the collector moves what they read. */
#include <stdlib.h>
#include <sys/resource.h>

#include "tests/unit/storage/rig.h"

#define KEYS 600
#define VALUE_BYTES 9000
#define BLOBS 40

struct keyed_job {
    struct rkv_test_job test;
    struct rkv_path key;
    struct iovec value;
    uint64_t sum;
};

static bool note_sum(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    RKV_CONTAINER(job, struct keyed_job, test.job)->sum =
        rkv_checksum(item->value.data, item->value.size, 0);
    return true;
}

static void put_keys(struct rkv_rig *rig)
{
    rig->options.sync = false;
    rig->options.log_bytes_max = RKV_MIB;
    rig->options.trees = 2;
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < KEYS; i++) {
        uint64_t number = i * 37 % KEYS; /* so that neighbours lie in different segments */
        RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(number).text, VALUE_BYTES, number, 0));
    }
    RKV_DO(rig, rkv_rig_checkpoint(rig));
}

struct checked_scan {
    struct rkv_test_job test;
    uint64_t next, stride;
    uint64_t pause_at;
    _Atomic bool paused, wrong;
};

/* Keys between the multiples of `stride` may come or not. */
static bool check_item(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct checked_scan *scan = RKV_CONTAINER(job, struct checked_scan, test.job);
    while (scan->next % scan->stride &&
           !rkv_bytes_equal(item->key, rkv_text(rkv_numbered(scan->next).text)))
        scan->next++;
    if (!rkv_bytes_equal(item->key, rkv_text(rkv_numbered(scan->next).text)) ||
        rkv_checksum(item->value.data, item->value.size, 0) !=
            rkv_fill_sum(VALUE_BYTES, scan->next))
        scan->wrong = true;
    for (scan->paused = ++scan->next == scan->pause_at; scan->paused;)
        rkv_nap();
    return !scan->wrong;
}

static void start_scan(struct rkv_rig *rig, struct checked_scan *scan, uint64_t stride,
                       uint64_t pause_at)
{
    *scan = (struct checked_scan){
        {.job = {.kind = RKV_JOB_SCAN, .with_values = true, .visit = check_item}},
        .stride = stride,
        .pause_at = pause_at};
    rkv_job_start(rig->disk, &scan->test);
}

static void finish_scan(struct rkv_rig *rig, struct checked_scan *scan)
{
    RKV_DO(rig, rkv_rig_finish(rig, &scan->test));
    assert_false(scan->wrong);
    assert_in_range(scan->next, KEYS - scan->stride + 1, KEYS);
}

static void gets_and_scans_overlap_with_fewer_descriptors_than_segments(void **state)
{
    struct rkv_rig *rig = *state;
    static struct keyed_job gets[KEYS];
    static struct checked_scan scans[6];
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, usual.rlim_max}), 0);
    put_keys(rig);
    for (int io_uring = 0; io_uring < 2; io_uring++) {
        rig->options.try_io_uring = io_uring;
        rkv_rig_reopen(rig);
        for (uint64_t i = 0; i < KEYS; i++) {
            gets[i].key = rkv_numbered(i);
            gets[i].test.job = (struct rkv_disk_job){
                .kind = RKV_JOB_GET, .key = rkv_text(gets[i].key.text), .visit = note_sum};
            rkv_job_start(rig->disk, &gets[i].test);
            if (i % (KEYS / RKV_COUNT(scans)) == 50)
                start_scan(rig, &scans[i / (KEYS / RKV_COUNT(scans))], 1, 0);
        }
        for (uint64_t i = 0; i < KEYS; i++) {
            RKV_DO(rig, rkv_rig_finish(rig, &gets[i].test));
            assert_int_equal(gets[i].sum, rkv_fill_sum(VALUE_BYTES, i));
        }
        for (size_t i = 0; i < RKV_COUNT(scans); i++)
            finish_scan(rig, &scans[i]);
    }
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
}

/* Deletes three keys of four, and waits until the collector has emptied their segments. */
static void thin_out(struct rkv_rig *rig, uint64_t keys, uint64_t live_bytes)
{
    for (uint64_t i = 0; i < keys; i++)
        if (i % 4)
            RKV_DO(rig, rkv_rig_delete(rig, rkv_numbered(i).text));
    RKV_AWAIT(rig, rkv_rig_checkpoint(rig) == RKV_OK &&
                       rkv_rig_stat(rig, "collector_moved_bytes") > live_bytes / 2);
    RKV_DO(rig, rkv_rig_checkpoint(rig));
}

static void a_scan_goes_on_when_the_segments_of_its_snapshot_have_gone(void **state)
{
    struct rkv_rig *rig = *state;
    static struct checked_scan scan;
    put_keys(rig);
    start_scan(rig, &scan, 4, 10);
    RKV_AWAIT(rig, scan.paused);
    thin_out(rig, KEYS, KEYS / 4 * VALUE_BYTES);
    scan.paused = false;
    finish_scan(rig, &scan);
}

static uint64_t blob_bytes(uint64_t number)
{
    return number == 5 ? 9 * RKV_MIB : RKV_INLINE_BYTES_MAX + 1 + number * 1000;
}

static void start_read(struct rkv_rig *rig, struct keyed_job *read, const struct rkv_found *found,
                       uint64_t offset, uint64_t bytes)
{
    read->value.iov_len = bytes;
    read->test.job = (struct rkv_disk_job){.kind = RKV_JOB_READ_BLOB,
                                           .key = rkv_text(read->key.text),
                                           .reference = found->reference,
                                           .offset = offset,
                                           .pieces = &read->value,
                                           .piece_count = 1};
    rkv_job_start(rig->disk, &read->test);
}

static void long_values_are_written_together_and_found_again_after_they_have_moved(void **state)
{
    struct rkv_rig *rig = *state;
    static struct keyed_job jobs[BLOBS];
    static struct rkv_found found[BLOBS];
    rig->options.log_bytes_max = 64 * RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < BLOBS; i++) {
        jobs[i] = (struct keyed_job){.key = rkv_numbered(i),
                                     .value = {malloc(blob_bytes(i)), blob_bytes(i)}};
        rkv_fill(jobs[i].value.iov_base, blob_bytes(i), i);
        jobs[i].test.job = (struct rkv_disk_job){.kind = RKV_JOB_WRITE_BLOB,
                                                 .key = rkv_text(jobs[i].key.text),
                                                 .pieces = &jobs[i].value,
                                                 .piece_count = 1};
    }
    for (uint64_t i = 0; i < BLOBS; i++)
        rkv_job_start(rig->disk, &jobs[i].test);
    for (uint64_t i = 0; i < BLOBS; i++) {
        const struct rkv_disk_job *job = &jobs[i].test.job;
        RKV_DO(rig, rkv_rig_finish(rig, &jobs[i].test));
        RKV_DO(rig, rkv_rig_change(
                        rig, &(struct rkv_change){RKV_CHANGE_PUT, job->key, .blob = job->blob}));
        rkv_blob_release(job->blob);
        RKV_DO(rig, rkv_rig_get(rig, job->key, &found[i]));
        memset(jobs[i].value.iov_base, 0, blob_bytes(i));
    }
    /* So small a log leaves the collector little garbage to put up with. */
    rig->options.log_bytes_max = RKV_SMALL_LOG;
    rkv_rig_reopen(rig);
    thin_out(rig, BLOBS, BLOBS / 4 * RKV_INLINE_BYTES_MAX);
    for (uint64_t i = 0; i < BLOBS; i += 4)
        start_read(rig, &jobs[i], &found[i], 0, blob_bytes(i));
    for (uint64_t i = 0; i < BLOBS; i++) {
        if (i % 4 == 0) {
            RKV_DO(rig, rkv_rig_finish(rig, &jobs[i].test));
            assert_int_equal(rkv_checksum(jobs[i].value.iov_base, blob_bytes(i), 0),
                             rkv_fill_sum(blob_bytes(i), i));
        }
        free(jobs[i].value.iov_base);
    }
}

static void any_part_of_a_long_value_can_be_read_and_costs_little_more(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t written = 3 * RKV_MIB + 5, indexed = written + 100000, bytes = indexed + 100000;
    static struct keyed_job read = {.key = {"long"}};
    char *value = malloc(bytes), *part = read.value.iov_base = malloc(bytes);
    RKV_ASSERT(value && part);
    rkv_fill(value, bytes, 1);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "long", written, 1, 0));
    RKV_DO(rig, rkv_rig_extend(rig, "long", written, indexed, 1));
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    RKV_DO(rig, rkv_rig_extend(rig, "long", indexed, indexed + 7, 1));
    RKV_DO(rig, rkv_rig_extend(rig, "long", indexed + 7, bytes, 1));
    struct rkv_found found;
    RKV_DO(rig, rkv_rig_get(rig, rkv_text("long"), &found));

    const uint64_t edges[] = {1,
                              RKV_BLOCK_VALUE_BYTES,
                              16 * RKV_BLOCK_VALUE_BYTES,
                              written,
                              written + RKV_PIECE_BYTES,
                              indexed,
                              indexed + 7,
                              bytes - 1};
    for (size_t from = 0; from < 3 * RKV_COUNT(edges); from++) {
        for (size_t until = from; until < 3 * RKV_COUNT(edges); until++) {
            uint64_t offset = edges[from / 3] + from % 3 - 1;
            uint64_t size = edges[until / 3] + until % 3 - 1 - offset;
            uint64_t read_bytes = rkv_rig_stat(rig, "disk_read_bytes");
            memset(part, 0, size);
            start_read(rig, &read, &found, offset, size);
            RKV_DO(rig, rkv_rig_finish(rig, &read.test));
            assert_true(memcmp(part, value + offset, size) == 0);
            assert_in_range(rkv_rig_stat(rig, "disk_read_bytes") - read_bytes, 0,
                            size + size / 32 + 3 * RKV_BLOCK_BYTES);
        }
    }
    free(value);
    free(part);
}

static void appends_to_a_long_value_write_only_what_they_add(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t first = RKV_MIB, count = 20000, step = 100, bytes = first + count * step;
    char *value = malloc(bytes);
    assert_non_null(value);
    rkv_fill(value, bytes, 1);
    rig->options.sync = false;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "long", first, 1, 0));
    for (uint64_t at = first; at < bytes; at += step)
        RKV_DO(rig, rkv_rig_change(rig, &(struct rkv_change){RKV_CHANGE_APPEND,
                                                             rkv_text("long"),
                                                             {value + at, step},
                                                             .offset = at}));
    free(value);
    assert_int_equal(rkv_rig_stat(rig, "disk_read_bytes"), 0);
    RKV_DO(rig, rkv_rig_verify(rig, "long", bytes, 1));
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    RKV_DO(rig, rkv_rig_verify(rig, "long", bytes, 1));
    assert_in_range(rkv_rig_stat(rig, "log_written_bytes"), 1, 3 * count * step);
    assert_in_range(rkv_rig_stat(rig, "disk_lmdb_bytes"), 1, count * step * 9 / 8);
    RKV_DO(rig, rkv_rig_delete(rig, "long"));
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    assert_in_range(rkv_rig_stat(rig, "disk_lmdb_bytes"), 1, 64 * RKV_KIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_REAL(gets_and_scans_overlap_with_fewer_descriptors_than_segments),
        RKV_IN_MEMORY(a_scan_goes_on_when_the_segments_of_its_snapshot_have_gone),
        RKV_REAL(long_values_are_written_together_and_found_again_after_they_have_moved),
        RKV_REAL(any_part_of_a_long_value_can_be_read_and_costs_little_more),
        RKV_IN_MEMORY(appends_to_a_long_value_write_only_what_they_add),
    };
    rkv_test_filter();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
