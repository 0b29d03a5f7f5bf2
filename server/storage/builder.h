/* Fills a directory with keys, packed and with no log: a new one, a backup, a repair or a
 * migration. For one thread, and every call waits for the disk. */
#ifndef RKV_SERVER_DISK_BUILDER_H
#define RKV_SERVER_DISK_BUILDER_H

#include "server/storage/directory.h"

struct rkv_builder;

struct rkv_build_plan {
    unsigned trees;
    uint64_t log_bytes; /* of the server that is to open it; segments are sized by that */
    bool try_io_uring;
    uint64_t boot, version; /* as in the manifest */
    /* If not 0, it goes on with what an unfinished build of the same origin has left. */
    uint64_t origin;
    bool drops_damaged; /* leaves out a key whose value is damaged, in place of marking it */
};

/* The directory is open, and does not have the present format yet. */
enum rkv_status rkv_builder_open(struct rkv_directory *directory, struct rkv_build_plan plan,
                                 struct rkv_builder **builder, struct rkv_error *error);

/* Accepts NULL. */
void rkv_builder_close(struct rkv_builder *builder);

/* What the keys that an earlier build has left are charged. */
uint64_t rkv_builder_found_bytes(const struct rkv_builder *builder);

/* RKV_OK if this key has been committed, by this build or an earlier one, and otherwise
 * RKV_NOT_FOUND. */
enum rkv_status rkv_builder_find(struct rkv_builder *builder, struct rkv_bytes key,
                                 struct rkv_error *error);

/* Fills `into` from `offset` of the item's long value. It is called for one part after another. */
typedef enum rkv_status rkv_long_source(void *context, const struct rkv_disk_item *item,
                                        uint64_t offset, struct rkv_buffer into,
                                        struct rkv_error *error);

/* If the item is damaged, or `source` gives RKV_CORRUPT, it marks the key as damaged, sets
 * *damaged, and says why in `error`. */
enum rkv_status rkv_builder_add(struct rkv_builder *builder, const struct rkv_disk_item *item,
                                rkv_long_source *source, void *context, bool *damaged,
                                struct rkv_error *error);

/* Both make all of it durable. The second also gives the directory the present format. */
enum rkv_status rkv_builder_commit(struct rkv_builder *builder, struct rkv_error *error);
enum rkv_status rkv_builder_finish(struct rkv_builder *builder, struct rkv_error *error);

#endif
