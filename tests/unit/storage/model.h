/* Random changes to a disk, and a plain array that says what it should hold after each. */
#ifndef RKV_TESTS_DISK_MODEL_H
#define RKV_TESTS_DISK_MODEL_H

#include "tests/unit/storage/rig.h"

#define RKV_MODEL_KEYS_MAX 1024

struct rkv_model_key {
    char bytes[RKV_KEY_BYTES_MAX];
    size_t size;
};

struct rkv_model_change {
    struct rkv_ticket ticket;
    struct rkv_model *model;
    size_t key;             /* SIZE_MAX for a flush */
    struct rkv_found after; /* version 0: the key is gone */
    /* The simulator's steps before it was appended, and when it was first promised to anyone. */
    uint64_t issued_step, promised_step;
};

struct rkv_model {
    struct rkv_rig *rig;
    uint64_t random;
    size_t key_count;
    struct rkv_model_key keys[RKV_MODEL_KEYS_MAX]; /* in order */
    struct rkv_found now[RKV_MODEL_KEYS_MAX];
    uint64_t seeds[RKV_MODEL_KEYS_MAX]; /* of those values */
    struct rkv_model_change *changes;
    size_t count, capacity, committed;
    uint64_t flush_one_in, blob_one_in;
    uint64_t appends; /* how many of the changes were */
};

struct rkv_model *rkv_model_create(struct rkv_rig *rig, uint64_t seed, size_t keys, size_t changes);
void rkv_model_destroy(struct rkv_model *model);

/* Makes a put, append, delete, change of expiry or flush, and may move the clock. */
void rkv_model_change(struct rkv_model *model);

/* Waits for every ticket. */
void rkv_model_settle(struct rkv_model *model);

/* Notes that the first `count` changes must survive a crash from now on. */
void rkv_model_promise(struct rkv_model *model, size_t count);

struct rkv_bytes rkv_model_key(const struct rkv_model *model, size_t key);
bool rkv_model_is_live(const struct rkv_found *found);

/* Sets digests[n], for n up to model->count, to that of the keys which are live now, had only the
 * first n changes been made. The caller frees it. */
uint64_t *rkv_model_digests(const struct rkv_model *model);

/* The same digest, of what a scan of the rig finds. RKV_CORRUPT if a value is damaged. */
enum rkv_status rkv_rig_digest(struct rkv_rig *rig, uint64_t *digest);

#endif
