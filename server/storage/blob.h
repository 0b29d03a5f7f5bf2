/* Long values, each in a file that is written once and named by its id. */
#ifndef RKV_SERVER_DISK_BLOB_H
#define RKV_SERVER_DISK_BLOB_H

#include "server/storage/tree.h"

struct rkv_blob {
    struct rkv_list node; /* while it waits to be freed */
    struct rkv_reference reference;
    bool unclaimed; /* no change refers to it, so its file goes when it does */
};

/* Makes the file and its name durable. After a failure there is no file. RKV_OUTCOME_UNKNOWN means
 * that a sync failed. */
enum rkv_status rkv_blob_write(const struct rkv_folder *folder, uint64_t id,
                               const struct iovec *pieces, size_t count, struct rkv_blob **blob,
                               struct rkv_error *error);

/* Fills `pieces`, whose sizes add up to the value's. RKV_NOT_FOUND, described as damage, if there
 * is no such file. */
enum rkv_status rkv_blob_read(const struct rkv_folder *folder, uint64_t id,
                              const struct iovec *pieces, size_t count, struct rkv_error *error);

/* Waits, if that removes a file. Accepts NULL. */
void rkv_blob_free(const struct rkv_folder *folder, struct rkv_blob *blob);

/* Verifies a whole file. With `copy_to`, also copies it there and syncs the copy. */
enum rkv_status rkv_blob_verify(const struct rkv_folder *folder, struct rkv_reference reference,
                                const struct rkv_folder *copy_to, struct rkv_error *error);

enum rkv_status rkv_blob_remove(const struct rkv_folder *folder, uint64_t id,
                                struct rkv_error *error);

/* RKV_OK if LMDB lists it as in use, and otherwise RKV_NOT_FOUND. */
enum rkv_status rkv_blob_is_kept(struct rkv_txn *txn, uint64_t id, struct rkv_error *error);

/* Removes the files that LMDB does not list. LMDB must hold all of the log, and no blob being
 * written. */
enum rkv_status rkv_blob_sweep(const struct rkv_folder *folder, struct rkv_tree *tree,
                               struct rkv_error *error);

#endif
