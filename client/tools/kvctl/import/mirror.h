/* The steps that bring the target level with a live source: passes over all keys, and copying
 * those that the source says have changed. */
#ifndef RKV_KVCTL_IMPORT_MIRROR_H
#define RKV_KVCTL_IMPORT_MIRROR_H

#include <signal.h>

#include "client/tools/kvctl/import/fetch.h"

struct rkv_import_mirror {
    struct rkv_import_target *target;
    struct rkv_redis_source source;
    bool has_notices;
    const volatile sig_atomic_t *cancelled; /* ends a pass with RKV_CANCELLED, unless NULL */

    unsigned gaps;         /* enum rkv_notice_gap: what only a pass can make up for */
    uint64_t changes;      /* keys that were stored upon a notice */
    uint64_t turn_ends_ns; /* when a pass next makes way for them, or for a refresh */
    uint64_t level_ns;     /* the target has all that was written before this; 0 if unknown */

    struct rkv_import_fetch fetch;
};

/* Asks every server what it holds now, and copies the keys that have changed. What that cannot
 * cover is added to `gaps`. */
enum rkv_status rkv_mirror_catch_up(struct rkv_import_mirror *mirror);

/* ---- Passes. With notices, those that write catch up between its pages. */

/* Has the target count the keys that it would refuse. */
enum rkv_status rkv_mirror_survey(struct rkv_import_mirror *mirror);

/* Copies every key. It ends early once rkv_import_must_stop(). */
enum rkv_status rkv_mirror_copy(struct rkv_import_mirror *mirror);

/* Deletes the target's keys that the source lacks. With `strays`, it only lists them there, and
 * writes nothing. */
enum rkv_status rkv_mirror_prune(struct rkv_import_mirror *mirror, struct rkv_import_tally *strays);

#endif
