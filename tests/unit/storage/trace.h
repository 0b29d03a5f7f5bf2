/* The simulator's record of a run. */
#ifndef RKV_TESTS_DISK_TRACE_H
#define RKV_TESTS_DISK_TRACE_H

#include <sys/types.h>

#include "common/base/util.h"
#include "tests/unit/storage/simulator.h"

#define RKV_NEVER UINT64_MAX
#define RKV_NAME_BYTES 48

enum rkv_file_event_kind {
    RKV_FILE_EVENT_WRITE,
    RKV_FILE_EVENT_EXTEND,
    RKV_FILE_EVENT_TRUNCATE,
    RKV_FILE_EVENT_LINK,
    RKV_FILE_EVENT_UNLINK,
    RKV_FILE_EVENT_RENAME,
};

struct rkv_file_event {
    enum rkv_file_event_kind kind;
    size_t node; /* the file or folder that changes */
    uint64_t step, durable_step;
    uint64_t offset, bytes;
    char *data;
    bool owns_data;
    size_t child;
    char name[RKV_NAME_BYTES], new_name[RKV_NAME_BYTES];
};

struct rkv_sim_node {
    ino_t inode; /* 0 once no real file stands for it */
    bool is_folder;
    char path[2 * RKV_NAME_BYTES]; /* as last named: "FOLDER/NAME" */
};

/* Node 0 is the root. */
struct rkv_sim_trace {
    dev_t device;
    uint64_t step;
    struct rkv_sim_node *nodes;
    size_t node_count;
    struct rkv_file_event *events;
    size_t event_count, capacity;
};

/* Each returns its index. */
size_t rkv_trace_add_node(struct rkv_sim_trace *trace, struct rkv_sim_node node);
size_t rkv_trace_add(struct rkv_sim_trace *trace, struct rkv_file_event event);

void rkv_trace_name(struct rkv_sim_trace *trace, size_t node, size_t folder, const char *name);

/* The events of `from` that a crash at `step` leaves. */
void rkv_trace_crash(struct rkv_sim_trace *trace, const struct rkv_sim_trace *from, uint64_t step,
                     enum rkv_crash crash, uint64_t seed);

/* Makes real files under `root` of all its events, and notes their inodes. */
void rkv_trace_build(struct rkv_sim_trace *trace, const char *root);

#endif
