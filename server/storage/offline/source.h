/* The keys of a directory that no server is using, of any format and however damaged. It changes no
 * file. A check, a repair and a migration all read through it. */
#ifndef RKV_SERVER_DISK_SOURCE_H
#define RKV_SERVER_DISK_SOURCE_H

#include "server/storage/builder.h"
#include "server/storage/offline/mapped.h"
#include "server/storage/resolve.h"

struct rkv_source;

struct rkv_source_tree {
    struct rkv_mapped_file file;
    bool usable;
    bool outdated;            /* any of its keys may have changed since */
    uint64_t entries, digest; /* as its state has them */
    bool whole;               /* those are what a walk finds */
};

/* What differs between formats. */
struct rkv_source_format {
    /* Opens the trees and reads the log. Damage is for rkv_source_note(), and is no failure. */
    enum rkv_status (*open)(struct rkv_source *source, struct rkv_error *error);
    void (*close)(struct rkv_source *source);
    size_t name_prefix_bytes; /* before a key, in its tree */
    /* Verifies an entry, and adds to its tree's digest. */
    bool (*decode)(struct rkv_bytes name, struct rkv_bytes data, struct rkv_stored *stored,
                   uint64_t *digest);
    /* Reads a value of RKV_FORM_EXTENT for rkv_source_deliver(), now or by the end of drain(). */
    enum rkv_status (*fetch)(struct rkv_source *source, const struct rkv_resolved *resolved,
                             bool doubtful, struct rkv_error *error);
    enum rkv_status (*drain)(struct rkv_source *source, struct rkv_error *error);
    rkv_long_source *read_long; /* its context is the source; for use within visit() */
};

/* It starts as all zeros, but for the first group. */
struct rkv_source {
    /* The caller's. A key is `doubtful` if damage may hide a later change of it. */
    struct rkv_directory *directory; /* open */
    enum rkv_status (*visit)(struct rkv_source *source, const struct rkv_disk_item *item,
                             bool doubtful, struct rkv_error *error);
    /* May be NULL: a tree has lost keys between these two, of which either may be empty. */
    void (*lose)(struct rkv_source *source, unsigned tree, struct rkv_bytes after,
                 struct rkv_bytes before);
    /* May be NULL: sees each key as its tree has it, during rkv_source_open(). */
    void (*inspect)(struct rkv_source *source, unsigned tree, struct rkv_bytes key,
                    const struct rkv_stored *stored);

    /* The format's to set. */
    void *own;
    struct rkv_manifest manifest; /* format 1 has only `salt`, `boot`, `version` and `trees` */
    struct rkv_source_tree trees[RKV_TREES_MAX];
    struct rkv_segment_set *segments; /* NULL for format 1 */
    struct rkv_memtable *log;         /* whole transactions that the trees may lack */
    uint64_t sure_from; /* 0, or one more than the offset in it at which changes are last missing */

    /* Known once it is open. */
    const struct rkv_source_format *format;
    struct rkv_view view;
    uint64_t charge; /* of the trees' keys and the log's puts */
    uint64_t faults;
    struct rkv_error first_fault;

    const struct rkv_resolved *visited; /* during visit() */
};

/* Reads the log, and all keys but not their values. Close it even after a failure. */
enum rkv_status rkv_source_open(struct rkv_source *source, const struct rkv_source_format *format,
                                struct rkv_error *error);
void rkv_source_close(struct rkv_source *source);

/* Visits each key once, expired or not, in no order. */
enum rkv_status rkv_source_each(struct rkv_source *source, struct rkv_error *error);

/* Counts and reports a fault. */
void rkv_source_note(struct rkv_source *source, const struct rkv_error *fault);

/* Gives RKV_CORRUPT and the first fault, if there has been any. */
enum rkv_status rkv_source_verdict(const struct rkv_source *source, struct rkv_error *error);

/* ---- For the formats */

/* Opens a tree's file, and notes what is wrong with its meta pages. */
enum rkv_status rkv_source_open_tree(struct rkv_source *source, struct rkv_source_tree *tree,
                                     const struct rkv_folder *folder, const char *name,
                                     struct rkv_error *error);

/* Adds a record to `log`, as rkv_logged_write() does. Unless it is continued, it ends a
 * transaction. Returns where the next goes. */
uint64_t rkv_source_log(struct rkv_source *source, uint64_t at, struct rkv_logged head,
                        struct rkv_bytes key, struct rkv_bytes value);

/* Visits a key whose short value is in resolved->stored.value, or is damaged as `why` says. */
enum rkv_status rkv_source_deliver(struct rkv_source *source, const struct rkv_resolved *resolved,
                                   bool doubtful, struct rkv_error *why, struct rkv_error *error);

#endif
