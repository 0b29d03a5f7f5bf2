/* Reads back the part of the log that the index lacks. It changes no file. */
#ifndef RKV_SERVER_DISK_REPLAY_H
#define RKV_SERVER_DISK_REPLAY_H

#include "server/storage/memtable.h"
#include "server/storage/segment.h"

struct rkv_log_file {
    const struct rkv_folder *folder;
    struct rkv_segment_name name;
    uint64_t id, seed;
};

struct rkv_log_search {
    const struct rkv_log_file *files;
    size_t file_count;
    uint64_t from;                 /* a position */
    struct rkv_sync_marker marker; /* of this boot, or zeros */
    bool salvages;                 /* takes whatever it can, in place of failing */

    /* The groups' payloads from there, joined. It has their placements, and has counted nothing. */
    struct rkv_memtable *found;
    uint64_t bytes;
    bool damaged;         /* with `salvages`; `error` then says how */
    uint64_t sound_bytes; /* before the first damage, if `damaged` */
    uint64_t gap_end;     /* where among those bytes something was last missing, if `has_gap` */
    bool has_gap;
};

/* Zeros if it is missing or damaged. */
struct rkv_sync_marker rkv_read_marker(const struct rkv_folder *folder, const char *name);

/* A torn tail is left out. RKV_CORRUPT if anything that is known to have been synced is damaged or
 * missing. Release `found` even after a failure. */
enum rkv_status rkv_log_search(struct rkv_log_search *search, struct rkv_error *error);

/* The same for a directory of the present format. The caller sets only `salvages`. */
enum rkv_status rkv_log_search_in(const struct rkv_directory *directory,
                                  const struct rkv_manifest *manifest,
                                  struct rkv_segment_set *segments, struct rkv_log_search *search,
                                  struct rkv_error *error);

/* Gives a memtable of the whole transactions there. */
enum rkv_status rkv_replay(const struct rkv_directory *directory,
                           const struct rkv_manifest *manifest, struct rkv_segment_set *segments,
                           struct rkv_memtable **memtable, struct rkv_error *error);

#endif
