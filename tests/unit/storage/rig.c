#include "tests/unit/storage/rig.h"

#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/runtime/report.h"
#include "server/storage/copies.h"
#include "server/storage/files.h"
#include "server/storage/replay.h"

#define DEADLINE_NS (120 * RKV_NS_PER_S)

_Atomic uint64_t rkv_test_ms;

static uint64_t test_ms(void)
{
    return rkv_test_ms;
}

static struct rkv_rig *make_rig(const char *parent)
{
    struct rkv_rig *rig = calloc(1, sizeof *rig);
    RKV_ASSERT(rig);
    rig->root = rkv_join(parent, "rdmakv-disk-XXXXXX");
    RKV_ASSERT(mkdtemp(rig->root.text));
    rig->data = rkv_join(rig->root.text, "data");
    rig->backups = rkv_join(rig->data.text, "backups");
    rig->options = (struct rkv_disk_options){.directory = rig->data.text,
                                             .backup_directory = rig->backups.text,
                                             .sync = true,
                                             .try_io_uring = true,
                                             .log_bytes_max = 4 * RKV_MIB,
                                             .now_ms = test_ms};
    /* Or else each recovery would have calloc() clear buffers that it hardly uses. */
    (void)mallopt(M_MMAP_THRESHOLD, 1000 * 1000);
    (void)mallopt(M_TRIM_THRESHOLD, 64 * 1000 * 1000);
    rkv_test_ms = 1000;
    rkv_sim_stop_time(true);
    rkv_report_from(RKV_ERROR);
    return rig;
}

int rkv_rig_setup(void **state)
{
    const char *parent = getenv("TMPDIR");
    *state = make_rig(parent ? parent : "/tmp");
    return 0;
}

int rkv_rig_setup_in_memory(void **state)
{
    *state = make_rig(access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
    return 0;
}

int rkv_rig_setup_simulated(void **state)
{
    rkv_rig_setup_in_memory(state);
    rkv_sim_start(((struct rkv_rig *)*state)->root.text);
    return 0;
}

int rkv_rig_teardown(void **state)
{
    struct rkv_rig *rig = *state;
    rkv_sim_hold(NULL);
    enum rkv_status status = rig->disk ? rkv_rig_close(rig) : RKV_OK;
    if (status != RKV_OK)
        print_error("close: %s\n", rig->error.text);
    rkv_trace_free(rkv_sim_stop());
    while (rig->trace_count)
        rkv_trace_free(rig->traces[--rig->trace_count]);
    rkv_sim_shift_calendar(0);
    rkv_remove_tree(rig->root.text);
    free(rig);
    return status == RKV_OK ? 0 : -1;
}

void rkv_rig_pause(struct rkv_rig *rig, uint64_t since_ns, const char *awaited)
{
    uint64_t waited_ns = rkv_clock_ns(CLOCK_MONOTONIC) - since_ns;
    if (waited_ns > DEADLINE_NS) {
        /* Not fail(): a job or ticket on this stack may still be out. */
        char stats[8192] = "";
        if (rig->disk)
            rkv_disk_stats(rig->disk, stats, sizeof stats);
        fprintf(stderr, "gave up waiting for %s; the last error was: %s\n%s", awaited,
                rig->error.text, stats);
        abort();
    }
    if (rig->disk && rkv_disk_poll(rig->disk, 0))
        return;
    struct timespec nap = rkv_timespec(rkv_min(waited_ns / 4, RKV_NS_PER_MS));
    (void)nanosleep(&nap, NULL);
}

void rkv_rig_expect(const struct rkv_rig *rig, enum rkv_status got, enum rkv_status expected,
                    const char *file, int line)
{
    if (got == expected)
        return;
    print_error("expected \"%s\" and got \"%s\"; the last error was: %s\n",
                rkv_status_text(expected), rkv_status_text(got), rig->error.text);
    _fail(file, line);
}

void rkv_expect_text(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("\"%s\" lacks \"%s\"", text, part);
}

enum rkv_status rkv_rig_open(struct rkv_rig *rig)
{
    return rkv_disk_open(&rig->options, &rig->disk, &rig->error);
}

enum rkv_status rkv_rig_close(struct rkv_rig *rig)
{
    struct rkv_disk *disk = rig->disk;
    rig->disk = NULL;
    return rkv_disk_close(disk, &rig->error);
}

void rkv_rig_reopen(struct rkv_rig *rig)
{
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_DO(rig, rkv_rig_open(rig));
}

enum rkv_status rkv_rig_check(struct rkv_rig *rig)
{
    return rkv_disk_check(&rig->options, &rig->error);
}

void rkv_rig_use_drives(struct rkv_rig *rig, unsigned count)
{
    RKV_ASSERT(count >= 1 && count <= RKV_TEST_DRIVES_MAX);
    for (unsigned i = 0; i + 1 < count; i++) {
        rkv_format(rig->drives[i].text, sizeof rig->drives[i].text, "%s/drive-%u", rig->root.text,
                   i + 1);
        rig->drive_paths[i] = rig->drives[i].text;
    }
    rig->drive_paths[count - 1] = NULL;
    rig->options.more_directories = rig->drive_paths;
}

bool rkv_rig_empties(struct rkv_rig *rig)
{
    RKV_DO(rig, rkv_rig_change(rig, &(struct rkv_change){.kind = RKV_CHANGE_FLUSH}));
    rkv_rig_reopen(rig);
    /* The log and the pool may be adding a file just now. */
    for (unsigned ms = 0; ms < 5000; ms++, rkv_nap()) {
        uint64_t bytes = rkv_survey(rkv_join(rig->options.directory, "segments").text).bytes;
        for (const char *const *drive = rig->options.more_directories; drive && *drive; drive++)
            bytes += rkv_survey(rkv_join(*drive, "segments").text).bytes;
        if (bytes == rkv_rig_stat(rig, "log_file_bytes"))
            return rkv_disk_used_bytes(rig->disk) == 0;
    }
    return false;
}

void rkv_rig_crash(struct rkv_rig *rig, enum rkv_crash crash)
{
    uint64_t step = rkv_sim_step();
    rkv_sim_hold(NULL);
    if (rig->disk)
        (void)rkv_rig_close(rig); /* after the crash, as far as the files will know */
    RKV_ASSERT(rig->trace_count < RKV_CRASHES_MAX);
    struct rkv_sim_trace *trace = rig->traces[rig->trace_count++] = rkv_sim_stop();
    rkv_sim_resume(rig->root.text, trace, step, crash, step);
}

void rkv_rig_kill_marked(struct rkv_rig *rig)
{
    struct rkv_folder root;
    RKV_DO(rig, rkv_folder_open(&root, rig->options.directory, false, &rig->error));
    uint64_t end = rkv_disk_positions(rig->disk).appended;
    RKV_AWAIT(rig, rkv_read_marker(&root, RKV_SYNC_MARKER_FILE).position == end);
    rkv_folder_close(&root);
    rkv_rig_crash(rig, RKV_KILL);
}

/* ---- Changes */

enum rkv_status rkv_rig_append(struct rkv_rig *rig, const struct rkv_change *change,
                               struct rkv_ticket *ticket)
{
    enum rkv_status status;
    RKV_AWAIT(rig, (status = rkv_disk_append(rig->disk, change, ticket, &rig->error)) != RKV_BUSY);
    if (status == RKV_OK)
        rig->version = ticket->version;
    return status;
}

struct awaited_ticket {
    struct rkv_ticket ticket;
    struct rkv_error *error;
    enum rkv_status status;
    _Atomic bool called;
};

static struct rkv_ticket_place on_committed(struct rkv_ticket *ticket, enum rkv_status status,
                                            const char *cause)
{
    struct awaited_ticket *awaited = RKV_CONTAINER(ticket, struct awaited_ticket, ticket);
    awaited->status = status;
    if (status != RKV_OK)
        rkv_fail(awaited->error, status, "%s", cause);
    awaited->called = true;
    return (struct rkv_ticket_place){0};
}

enum rkv_status rkv_rig_change(struct rkv_rig *rig, const struct rkv_change *change)
{
    struct awaited_ticket awaited = {.ticket.committed = on_committed, .error = &rig->error};
    enum rkv_status status = rkv_rig_append(rig, change, &awaited.ticket);
    if (status != RKV_OK || !rig->options.sync)
        return status;
    RKV_AWAIT(rig, awaited.called);
    return awaited.status;
}

/* Uneven, and one of them empty. */
static void split(char *value, uint64_t bytes, struct iovec pieces[4])
{
    pieces[0] = (struct iovec){value, 1};
    pieces[1] = (struct iovec){value + 1, 0};
    pieces[2] = (struct iovec){value + 1, bytes / 3};
    pieces[3] = (struct iovec){value + 1 + bytes / 3, bytes - 1 - bytes / 3};
}

static char *filled(uint64_t bytes, uint64_t seed)
{
    char *value = malloc(bytes + 1);
    RKV_ASSERT(value);
    rkv_fill(value, bytes, seed);
    return value;
}

enum rkv_status rkv_rig_write_blob(struct rkv_rig *rig, struct rkv_bytes key, uint64_t bytes,
                                   uint64_t seed, struct rkv_blob **blob)
{
    char *value = filled(bytes, seed);
    struct iovec pieces[4];
    split(value, bytes, pieces);
    struct rkv_test_job job = {
        .job = {.kind = RKV_JOB_WRITE_BLOB, .key = key, .pieces = pieces, .piece_count = 4}};
    enum rkv_status status;
    RKV_AWAIT(rig, (status = rkv_rig_run(rig, &job)) != RKV_BUSY);
    *blob = job.job.blob;
    free(value);
    return status;
}

enum rkv_status rkv_rig_put(struct rkv_rig *rig, const char *key, uint64_t bytes, uint64_t seed,
                            uint64_t expiry_ms)
{
    struct rkv_change change = {
        .kind = RKV_CHANGE_PUT, .key = rkv_text(key), .expiry_ms = expiry_ms};
    enum rkv_status status = RKV_OK;
    char *value = NULL;
    if (bytes > RKV_INLINE_BYTES_MAX)
        status = rkv_rig_write_blob(rig, change.key, bytes, seed, &change.blob);
    else
        change.value = (struct rkv_bytes){value = filled(bytes, seed), bytes};
    if (status == RKV_OK)
        status = rkv_rig_change(rig, &change);
    rkv_blob_release(change.blob);
    free(value);
    return status;
}

enum rkv_status rkv_rig_extend(struct rkv_rig *rig, const char *key, uint64_t offset,
                               uint64_t bytes, uint64_t seed)
{
    char *value = filled(bytes, seed);
    struct rkv_change change = {RKV_CHANGE_APPEND, rkv_text(key),
                                .value = {value + offset, bytes - offset}, .offset = offset};
    enum rkv_status status = rkv_rig_change(rig, &change);
    free(value);
    return status;
}

enum rkv_status rkv_rig_delete(struct rkv_rig *rig, const char *key)
{
    return rkv_rig_change(rig,
                          &(struct rkv_change){.kind = RKV_CHANGE_DELETE, .key = rkv_text(key)});
}

/* ---- Jobs */

static void on_done(struct rkv_disk_job *inner, enum rkv_status status, const char *cause)
{
    struct rkv_test_job *job = RKV_CONTAINER(inner, struct rkv_test_job, job);
    job->status = rkv_fail(&job->cause, status, "%s", cause);
    job->done = true;
}

void rkv_job_start(struct rkv_disk *disk, struct rkv_test_job *job)
{
    job->job.done = on_done;
    job->done = false;
    rkv_disk_start(disk, &job->job);
}

enum rkv_status rkv_rig_finish(struct rkv_rig *rig, struct rkv_test_job *job)
{
    RKV_AWAIT(rig, job->done);
    if (job->status != RKV_OK)
        rig->error = job->cause;
    return job->status;
}

enum rkv_status rkv_rig_run(struct rkv_rig *rig, struct rkv_test_job *job)
{
    rkv_job_start(rig->disk, job);
    return rkv_rig_finish(rig, job);
}

enum rkv_status rkv_rig_checkpoint(struct rkv_rig *rig)
{
    return rkv_rig_run(rig, &(struct rkv_test_job){.job.kind = RKV_JOB_CHECKPOINT});
}

enum rkv_status rkv_rig_read_blob(struct rkv_rig *rig, struct rkv_bytes key,
                                  struct rkv_found *found)
{
    char *value = calloc(1, found->bytes);
    RKV_ASSERT(value);
    struct iovec pieces[4];
    split(value, found->bytes, pieces);
    struct rkv_test_job job = {.job = {.kind = RKV_JOB_READ_BLOB,
                                       .key = key,
                                       .reference = found->reference,
                                       .pieces = pieces,
                                       .piece_count = 4}};
    enum rkv_status status = rkv_rig_run(rig, &job);
    found->sum = rkv_checksum(value, found->bytes, 0);
    free(value);
    return status;
}

static bool note_found(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct rkv_found *found = RKV_CONTAINER(job, struct rkv_test_job, job)->context;
    RKV_ASSERT(rkv_bytes_equal(item->key, job->key));
    *found =
        (struct rkv_found){item->version, item->expiry_ms, item->value_bytes,
                           rkv_checksum(item->value.data, item->value.size, 0), item->reference};
    return true;
}

enum rkv_status rkv_rig_get(struct rkv_rig *rig, struct rkv_bytes key, struct rkv_found *found)
{
    enum rkv_status status;
    do {
        *found = (struct rkv_found){0};
        struct rkv_test_job job = {.job = {.kind = RKV_JOB_GET, .key = key, .visit = note_found},
                                   .context = found};
        status = rkv_rig_run(rig, &job);
        if (status != RKV_OK || found->bytes <= RKV_INLINE_BYTES_MAX)
            return status;
        status = rkv_rig_read_blob(rig, key, found);
    } while (status == RKV_NOT_FOUND);
    return status;
}

enum rkv_status rkv_rig_verify(struct rkv_rig *rig, const char *key, uint64_t bytes, uint64_t seed)
{
    struct rkv_found found;
    enum rkv_status status = rkv_rig_get(rig, rkv_text(key), &found);
    if (status == RKV_OK && (found.bytes != bytes || found.sum != rkv_fill_sum(bytes, seed)))
        fail_msg("%s has a wrong value, of %lu bytes", key, found.bytes);
    return status;
}

struct rkv_path rkv_rig_stat_text(struct rkv_rig *rig, const char *name)
{
    char lines[8192] = "\n";
    char start[64];
    rkv_disk_stats(rig->disk, lines + 1, sizeof lines - 1);
    size_t length = rkv_format(start, sizeof start, "\n%s ", name);
    const char *line = strstr(lines, start);
    RKV_ASSERT(line);
    struct rkv_path value;
    rkv_format(value.text, sizeof value.text, "%.*s", (int)strcspn(line + length, "\n"),
               line + length);
    return value;
}

uint64_t rkv_rig_stat(struct rkv_rig *rig, const char *name)
{
    uint64_t number = 0;
    assert_true(rkv_parse_count(rkv_rig_stat_text(rig, name).text, &number));
    return number;
}

/* ---- Values and files */

struct rkv_path rkv_numbered(uint64_t number)
{
    struct rkv_path key;
    rkv_format(key.text, sizeof key.text, "key:%08lu", number);
    return key;
}

/* SplitMix64. */
uint64_t rkv_random(uint64_t *state)
{
    uint64_t mixed = *state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

void rkv_fill(void *out, size_t bytes, uint64_t seed)
{
    for (size_t at = 0; at < bytes; at += sizeof seed) {
        uint64_t word = rkv_random(&seed);
        if (bytes - at >= sizeof word)
            memcpy((char *)out + at, &word, sizeof word);
        else
            memcpy((char *)out + at, &word, bytes - at);
    }
}

uint64_t rkv_fill_sum(uint64_t bytes, uint64_t seed)
{
    char *value = filled(bytes, seed);
    uint64_t sum = rkv_checksum(value, bytes, 0);
    free(value);
    return sum;
}

static uint64_t from_environment(const char *name, uint64_t usual)
{
    const char *text = getenv(name);
    if (text && !rkv_parse_count(text, &usual))
        fail_msg("%s must be a number", name);
    return usual;
}

uint64_t rkv_test_seed(void)
{
    uint64_t seed = from_environment("RKV_SEED", 1);
    print_message("RKV_SEED=%lu\n", seed);
    return seed;
}

uint64_t rkv_test_rounds(uint64_t usual)
{
    return from_environment("RKV_ROUNDS", usual);
}

void rkv_test_filter(void)
{
    const char *pattern = getenv("RKV_ONLY");
    if (pattern)
        cmocka_set_test_filter(pattern);
}

struct rkv_path rkv_join(const char *folder, const char *name)
{
    struct rkv_path path;
    rkv_format(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static int remove_one(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

void rkv_remove_tree(const char *path)
{
    RKV_ASSERT(access(path, F_OK) != 0 || nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

struct tree_copy {
    struct rkv_folder from, to;
};

static bool copy_entry(void *context, const char *name)
{
    const struct tree_copy *copy = context;
    struct rkv_path from = rkv_join(copy->from.path, name);
    struct stat facts;
    RKV_ASSERT(stat(from.text, &facts) == 0);
    if (S_ISDIR(facts.st_mode)) {
        rkv_copy_tree(from.text, rkv_join(copy->to.path, name).text);
        return true;
    }
    size_t bytes = 0;
    char *contents = rkv_read_file(from.text, &bytes);
    RKV_ASSERT(rkv_file_replace(&copy->to, name, (struct rkv_bytes){contents, bytes}) == 0);
    free(contents);
    return true;
}

void rkv_copy_tree(const char *from, const char *to)
{
    struct tree_copy copy;
    RKV_ASSERT(rkv_folder_open(&copy.from, from, false, NULL) == RKV_OK);
    RKV_ASSERT(rkv_folder_open(&copy.to, to, true, NULL) == RKV_OK);
    RKV_ASSERT(rkv_folder_each(&copy.from, copy_entry, &copy) == 0);
    rkv_folder_close(&copy.from);
    rkv_folder_close(&copy.to);
}

char *rkv_read_file(const char *path, size_t *bytes)
{
    struct stat facts;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    RKV_ASSERT(fstat(fd, &facts) == 0);
    char *contents = calloc(1, (size_t)facts.st_size + 1);
    RKV_ASSERT(contents);
    ssize_t count = read(fd, contents, (size_t)facts.st_size);
    RKV_ASSERT(count >= 0 && close(fd) == 0);
    *bytes = (size_t)count;
    return contents;
}

void rkv_write_file(const char *path, uint64_t offset, struct rkv_bytes bytes)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    RKV_ASSERT(fd >= 0 && lseek(fd, (off_t)offset, SEEK_SET) >= 0);
    RKV_ASSERT(write(fd, bytes.data, bytes.size) == (ssize_t)bytes.size && close(fd) == 0);
}

void rkv_flip_bit(const char *path, uint64_t offset, unsigned bit)
{
    unsigned char byte = 0;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    RKV_ASSERT(fd >= 0 && pread(fd, &byte, 1, (off_t)offset) == 1 && close(fd) == 0);
    byte ^= (unsigned char)(1 << bit);
    rkv_write_file(path, offset, (struct rkv_bytes){&byte, 1});
}

/* A split leaves dead copies of what it moved in the free middle of an LMDB page. */
static bool is_free_in_page(const char *contents, uint64_t offset)
{
    uint64_t within = offset % (uint64_t)sysconf(_SC_PAGESIZE);
    uint16_t upper; /* where the page's items start */
    memcpy(&upper, contents + offset - within + 14, sizeof upper);
    return within < upper;
}

/* 0 if it is not there. */
static uint64_t find_in_file(const char *path, const char start[8])
{
    size_t bytes = 0;
    char *contents = rkv_read_file(path, &bytes);
    uint64_t offset = 0;
    do {
        const char *found =
            bytes ? memmem(contents + offset + 1, bytes - offset - 1, start, 8) : NULL;
        offset = found ? (uint64_t)(found - contents) : 0;
    } while (offset && strstr(path, ".mdb") && is_free_in_page(contents, offset));
    free(contents);
    return offset;
}

struct rkv_file_place rkv_find_value(const char *pattern, uint64_t seed)
{
    char start[8];
    rkv_fill(start, sizeof start, seed);
    struct rkv_file_place place = {0};
    glob_t found;
    RKV_ASSERT(glob(pattern, 0, NULL, &found) == 0);
    for (size_t i = 0; i < found.gl_pathc && !place.offset; i++) {
        rkv_format(place.path.text, sizeof place.path.text, "%s", found.gl_pathv[i]);
        place.offset = find_in_file(place.path.text, start);
    }
    globfree(&found);
    RKV_ASSERT(place.offset);
    return place;
}

static struct rkv_tree_facts surveyed;

static int survey_one(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)place;
    size_t bytes = 0;
    char *contents = kind == FTW_F ? rkv_read_file(path, &bytes) : NULL;
    uint64_t sum = rkv_checksum(&facts->st_mtim, sizeof facts->st_mtim, 0);
    surveyed.digest += rkv_checksum(path, strlen(path), rkv_checksum(contents, bytes, sum));
    surveyed.files += contents != NULL;
    surveyed.bytes += bytes;
    free(contents);
    return 0;
}

struct rkv_tree_facts rkv_survey(const char *path)
{
    surveyed = (struct rkv_tree_facts){0};
    RKV_ASSERT(nftw(path, survey_one, 8, FTW_PHYS) == 0);
    return surveyed;
}
