/* Keys that the user must hear of, counted by the reason, with the first few of each by name. */
#ifndef RKV_KVCTL_IMPORT_TALLY_H
#define RKV_KVCTL_IMPORT_TALLY_H

#include "client/tools/kvctl/import/keys.h"

#define RKV_IMPORT_REASONS_MAX 16
#define RKV_IMPORT_NAMED_MAX 10

/* Zeroed, it is empty. */
struct rkv_import_tally {
    uint64_t count;
    struct rkv_import_keys seen; /* digests, so that a key that keeps changing counts once */
    struct rkv_import_reason {
        const char *text;
        uint64_t count;
        struct rkv_import_named_key {
            uint64_t database;
            size_t size;
            char start[100];
        } named[RKV_IMPORT_NAMED_MAX];
    } reasons[RKV_IMPORT_REASONS_MAX];
};

/* `reason` is not copied. */
void rkv_import_tally_add(struct rkv_import_tally *tally, uint64_t database, struct rkv_bytes key,
                          const char *reason);

/* On standard error. */
void rkv_import_tally_print(const struct rkv_import_tally *tally, const char *heading);

void rkv_import_tally_clear(struct rkv_import_tally *tally);

#endif
