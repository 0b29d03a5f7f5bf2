/* An LMDB file that no server is using, read without LMDB so that damage is passed and not trusted.
 */
#ifndef RKV_SERVER_DISK_MAPPED_H
#define RKV_SERVER_DISK_MAPPED_H

#include "server/storage/files.h"
#include "server/storage/pages.h"

/* The same in both formats. It starts with a checksum of the rest. */
#define RKV_STATE_BYTES 72

/* No item of either format is longer. */
#define RKV_ITEM_BYTES_MAX 4096

struct rkv_mapped_file {
    const struct rkv_folder *folder;
    char name[16];
    uint64_t bytes;
    struct rkv_pages pages;
    /* What each of the two meta pages leads to. */
    struct {
        bool sound;
        struct rkv_meta meta;
        uint64_t state[RKV_STATE_BYTES / sizeof(uint64_t)];
    } versions[2];
    unsigned newest; /* the one that LMDB would use */
    unsigned chosen; /* at first the newest that is sound; the caller may choose the other */
};

/* RKV_CORRUPT if neither version is sound. It starts as all zeros; close it even after a failure.
 */
enum rkv_status rkv_mapped_open(struct rkv_mapped_file *file, const struct rkv_folder *folder,
                                const char *name, struct rkv_error *error);
void rkv_mapped_close(struct rkv_mapped_file *file);

/* Gives RKV_CORRUPT. */
enum rkv_status rkv_mapped_damaged(const struct rkv_mapped_file *file, uint64_t offset,
                                   const char *what, struct rkv_error *error);

/* Copies an item's data if it fits, and sets the size to its length. */
bool rkv_mapped_get(const struct rkv_mapped_file *file, const char *database, struct rkv_bytes name,
                    struct rkv_buffer *data);

/* Goes through the items of one database that start with `prefix`. Its callbacks run outside any
 * guard, and get copies. */
struct rkv_mapped_walk {
    const struct rkv_mapped_file *file;
    const char *database;
    struct rkv_bytes prefix;
    bool strict; /* leaves out what a malformed page shows beyond the keys that it should have */
    enum rkv_status (*item)(struct rkv_mapped_walk *walk, struct rkv_bytes name,
                            struct rkv_bytes data);
    void (*damage)(struct rkv_mapped_walk *walk, const char *what);

    /* For the callbacks. */
    uint64_t offset;
    bool suspect; /* a malformed page has led to this item, so it may be an outdated one */

    struct rkv_page_walk pages;
    enum rkv_status status;
};

/* Ends at the first status of item() that is not RKV_OK, and gives that. */
enum rkv_status rkv_mapped_walk(struct rkv_mapped_walk *walk);

#endif
