/* A disk in a temporary folder, and calls on it that wait. Misuse fails the running test. */
#ifndef RKV_TESTS_DISK_RIG_H
#define RKV_TESTS_DISK_RIG_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/storage/format.h"
#include "tests/unit/storage/simulator.h"

#define RKV_SMALL_LOG (256 * RKV_KIB)
#define RKV_TEST_DRIVES_MAX 3
#define RKV_CRASHES_MAX 4 /* in one test */

struct rkv_path {
    char text[512];
};

struct rkv_rig {
    struct rkv_path root, data, backups;             /* each is within the one before */
    struct rkv_path drives[RKV_TEST_DRIVES_MAX - 1]; /* the further ones, within `root` */
    const char *drive_paths[RKV_TEST_DRIVES_MAX];
    struct rkv_disk_options options;
    struct rkv_disk *disk;
    struct rkv_error error; /* of the last call that failed */
    uint64_t version;       /* of the last change */
    struct rkv_sim_trace *traces[RKV_CRASHES_MAX];
    size_t trace_count;
};

/* What a get found. Values come from rkv_fill(), so a checksum stands for one. */
struct rkv_found {
    uint64_t version, expiry_ms, bytes, sum;
    struct rkv_reference reference; /* which no model can predict */
};

#define RKV_FOUND_PREDICTED_BYTES offsetof(struct rkv_found, reference)

/* The clock of expiry times, which only tests move. */
extern _Atomic uint64_t rkv_test_ms;

/* For cmocka: *state is a struct rkv_rig, not yet open. Time is stopped (see simulator.h). The
 * second is for tests to which syncs would add only time, and the third is on the simulator. */
int rkv_rig_setup(void **state);
int rkv_rig_setup_in_memory(void **state);
int rkv_rig_setup_simulated(void **state);
int rkv_rig_teardown(void **state);

#define RKV_REAL(test) cmocka_unit_test_setup_teardown(test, rkv_rig_setup, rkv_rig_teardown)
#define RKV_IN_MEMORY(test)                                                                        \
    cmocka_unit_test_setup_teardown(test, rkv_rig_setup_in_memory, rkv_rig_teardown)
#define RKV_SIMULATED(test)                                                                        \
    cmocka_unit_test_setup_teardown(test, rkv_rig_setup_simulated, rkv_rig_teardown)

/* Polls the rig's disk, if open, until the condition holds. */
#define RKV_AWAIT(rig, condition)                                                                  \
    for (uint64_t since_ns = rkv_clock_ns(CLOCK_MONOTONIC); !(condition);)                         \
    rkv_rig_pause(rig, since_ns, #condition)

void rkv_rig_pause(struct rkv_rig *rig, uint64_t since_ns, const char *awaited);

/* Fails the test with the rig's error unless the status is as expected. */
#define RKV_EXPECT(rig, call, status) rkv_rig_expect(rig, call, status, __FILE__, __LINE__)
#define RKV_DO(rig, call) RKV_EXPECT(rig, call, RKV_OK)
void rkv_rig_expect(const struct rkv_rig *rig, enum rkv_status got, enum rkv_status expected,
                    const char *file, int line);
void rkv_expect_text(const char *text, const char *part);

enum rkv_status rkv_rig_open(struct rkv_rig *rig);
enum rkv_status rkv_rig_close(struct rkv_rig *rig);
void rkv_rig_reopen(struct rkv_rig *rig);
enum rkv_status rkv_rig_check(struct rkv_rig *rig);

/* For the next open. The data directory counts as one. */
void rkv_rig_use_drives(struct rkv_rig *rig, unsigned count);

/* Deletes every key and reopens. Returns whether only the log's segments and the pool are left. */
bool rkv_rig_empties(struct rkv_rig *rig);

/* On the simulator: leaves the rig closed, and its files as a crash now would. */
void rkv_rig_crash(struct rkv_rig *rig, enum rkv_crash crash);

/* Tries again while the disk is busy. Does not wait for the ticket. */
enum rkv_status rkv_rig_append(struct rkv_rig *rig, const struct rkv_change *change,
                               struct rkv_ticket *ticket);
enum rkv_status rkv_rig_change(struct rkv_rig *rig, const struct rkv_change *change);
enum rkv_status rkv_rig_write_blob(struct rkv_rig *rig, struct rkv_bytes key, uint64_t bytes,
                                   uint64_t seed, struct rkv_blob **blob);

/* The value is rkv_fill() of `seed`, in a blob if it is long. */
enum rkv_status rkv_rig_put(struct rkv_rig *rig, const char *key, uint64_t bytes, uint64_t seed,
                            uint64_t expiry_ms);
/* Lengthens the long value of rkv_rig_put() from `offset` to `bytes`. */
enum rkv_status rkv_rig_extend(struct rkv_rig *rig, const char *key, uint64_t offset,
                               uint64_t bytes, uint64_t seed);
enum rkv_status rkv_rig_delete(struct rkv_rig *rig, const char *key);
enum rkv_status rkv_rig_checkpoint(struct rkv_rig *rig);
enum rkv_status rkv_rig_get(struct rkv_rig *rig, struct rkv_bytes key, struct rkv_found *found);
enum rkv_status rkv_rig_read_blob(struct rkv_rig *rig, struct rkv_bytes key,
                                  struct rkv_found *found);

/* Fails the test if the key has another value. */
enum rkv_status rkv_rig_verify(struct rkv_rig *rig, const char *key, uint64_t bytes, uint64_t seed);

struct rkv_test_job {
    struct rkv_disk_job job;
    void *context;
    _Atomic bool done;
    enum rkv_status status;
    struct rkv_error cause;
};

void rkv_job_start(struct rkv_disk *disk, struct rkv_test_job *job);
enum rkv_status rkv_rig_finish(struct rkv_rig *rig, struct rkv_test_job *job);
enum rkv_status rkv_rig_run(struct rkv_rig *rig, struct rkv_test_job *job);

uint64_t rkv_rig_stat(struct rkv_rig *rig, const char *name);
struct rkv_path rkv_rig_stat_text(struct rkv_rig *rig, const char *name);

/* ---- Values and files */

static inline struct rkv_bytes rkv_text(const char *text)
{
    return (struct rkv_bytes){text, strlen(text)};
}

struct rkv_path rkv_numbered(uint64_t number); /* a key */
uint64_t rkv_random(uint64_t *state);
void rkv_fill(void *out, size_t bytes, uint64_t seed);
uint64_t rkv_fill_sum(uint64_t bytes, uint64_t seed);

/* RKV_SEED, or 1; it is printed. RKV_ROUNDS, or `usual`. */
uint64_t rkv_test_seed(void);
uint64_t rkv_test_rounds(uint64_t usual);

/* Has cmocka run only the tests that match RKV_ONLY, if that is set. */
void rkv_test_filter(void);

struct rkv_path rkv_join(const char *folder, const char *name);
void rkv_remove_tree(const char *path);

/* Durably, and so that the simulator sees it. */
void rkv_copy_tree(const char *from, const char *to);

struct rkv_tree_facts {
    uint64_t files, bytes, digest; /* the digest covers names, contents and times of change */
};

struct rkv_tree_facts rkv_survey(const char *path);
void rkv_write_file(const char *path, uint64_t offset, struct rkv_bytes bytes);

void rkv_flip_bit(const char *path, uint64_t offset, unsigned bit);

struct rkv_file_place {
    struct rkv_path path;
    uint64_t offset;
};

/* Where a file that matches `pattern` has the start of rkv_fill() of `seed`. */
struct rkv_file_place rkv_find_value(const char *pattern, uint64_t seed);

/* Waits until the sync marker covers the whole log, and then crashes as RKV_KILL. */
void rkv_rig_kill_marked(struct rkv_rig *rig);

/* The caller frees it. */
char *rkv_read_file(const char *path, size_t *bytes);

#endif
