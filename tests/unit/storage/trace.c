#include "tests/unit/storage/trace.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "tests/unit/storage/rig.h"

#define SECTOR_BYTES 512
#define PHYSICAL_SECTOR_BYTES 4096

size_t rkv_trace_add_node(struct rkv_sim_trace *trace, struct rkv_sim_node node)
{
    struct rkv_sim_node *nodes = reallocarray(trace->nodes, trace->node_count + 1, sizeof node);
    RKV_ASSERT(nodes);
    trace->nodes = nodes;
    nodes[trace->node_count] = node;
    return trace->node_count++;
}

void rkv_trace_name(struct rkv_sim_trace *trace, size_t node, size_t folder, const char *name)
{
    rkv_format(trace->nodes[node].path, sizeof trace->nodes->path, "%s/%s",
               strrchr(trace->nodes[folder].path, '/') + 1, name);
}

size_t rkv_trace_add(struct rkv_sim_trace *trace, struct rkv_file_event event)
{
    if (trace->event_count == trace->capacity) {
        trace->capacity = rkv_max(256, 2 * trace->capacity);
        struct rkv_file_event *events = realloc(trace->events, trace->capacity * sizeof event);
        RKV_ASSERT(events);
        trace->events = events;
    }
    trace->events[trace->event_count] = event;
    return trace->event_count++;
}

void rkv_trace_free(struct rkv_sim_trace *trace)
{
    if (!trace)
        return;
    for (size_t i = 0; i < trace->event_count; i++)
        if (trace->events[i].owns_data)
            free(trace->events[i].data);
    free(trace->events);
    free(trace->nodes);
    free(trace);
}

static void tear(struct rkv_sim_trace *trace, struct rkv_file_event write, uint64_t *random)
{
    uint64_t end = write.offset + write.bytes;
    uint64_t keep_one_in = 2 + rkv_random(random) % 30;
    bool mostly_kept = rkv_random(random) % 2;
    for (uint64_t at = write.offset; at < end;) {
        struct rkv_file_event sector = write;
        sector.offset = at;
        sector.data += at - write.offset;
        sector.bytes = rkv_min(end, rkv_round_up(at + 1, SECTOR_BYTES)) - at;
        if ((rkv_random(random) % keep_one_in == 0) != mostly_kept)
            rkv_trace_add(trace, sector);
        at += sector.bytes;
    }
    /* LMDB needs a sector to be written whole or not at all. Our own files must not. */
    if (strstr(trace->nodes[write.node].path, ".mdb") || rkv_random(random) % 2)
        return;
    write.offset += rkv_random(random) % write.bytes;
    write.offset -= write.offset % PHYSICAL_SECTOR_BYTES;
    write.bytes = PHYSICAL_SECTOR_BYTES;
    write.data = malloc(write.bytes);
    write.owns_data = true;
    RKV_ASSERT(write.data);
    rkv_fill(write.data, write.bytes, rkv_random(random));
    rkv_trace_add(trace, write);
}

void rkv_trace_crash(struct rkv_sim_trace *trace, const struct rkv_sim_trace *from, uint64_t step,
                     enum rkv_crash crash, uint64_t seed)
{
    for (size_t i = trace->node_count; i < from->node_count; i++)
        rkv_trace_add_node(trace, from->nodes[i]);
    for (size_t i = 0; i < from->event_count && from->events[i].step <= step; i++) {
        struct rkv_file_event event = from->events[i];
        bool durable = event.durable_step <= step;
        event.owns_data = false;
        event.step = 0;
        event.durable_step = !durable && crash == RKV_KILL ? RKV_NEVER : 0;
        uint64_t fate = rkv_random(&seed) % 3;
        if (durable || crash == RKV_KILL || (crash == RKV_POWER_CUT && fate == 0))
            rkv_trace_add(trace, event);
        else if (crash == RKV_POWER_CUT && fate == 1 && event.kind == RKV_FILE_EVENT_WRITE)
            tear(trace, event, &seed);
    }
}

static void build_file(const struct rkv_sim_trace *trace, size_t node, const char *path)
{
    uint64_t capacity = 1;
    for (size_t i = 0; i < trace->event_count; i++)
        if (trace->events[i].node == node)
            capacity = rkv_max(capacity, trace->events[i].offset + trace->events[i].bytes);
    char *bytes = calloc(1, capacity);
    RKV_ASSERT(bytes);
    uint64_t size = 0;
    uint64_t written = 0;
    for (size_t i = 0; i < trace->event_count; i++) {
        const struct rkv_file_event *event = &trace->events[i];
        uint64_t end = event->offset + event->bytes;
        if (event->node != node)
            continue;
        if (event->kind == RKV_FILE_EVENT_WRITE) {
            memcpy(bytes + event->offset, event->data, event->bytes);
            written = rkv_max(written, end);
        } else if (event->kind == RKV_FILE_EVENT_TRUNCATE && end < written) {
            memset(bytes + end, 0, written - end);
            written = end;
        }
        size = event->kind == RKV_FILE_EVENT_TRUNCATE ? end : rkv_max(size, end);
    }
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    RKV_ASSERT(fd >= 0 && write(fd, bytes, written) == (ssize_t)written);
    RKV_ASSERT(ftruncate(fd, (off_t)size) == 0 && close(fd) == 0);
    free(bytes);
}

/* The entries of a folder in the end, as links. The caller frees them. */
static struct rkv_file_event *list_folder(const struct rkv_sim_trace *trace, size_t node,
                                          size_t *count)
{
    struct rkv_file_event *links = malloc((trace->event_count + 1) * sizeof *links);
    RKV_ASSERT(links);
    *count = 0;
    for (size_t i = 0; i < trace->event_count; i++) {
        if (trace->events[i].node != node)
            continue;
        /* An event names its file, so a rename holds even if the link before it was dropped. */
        struct rkv_file_event event = trace->events[i];
        if (event.kind == RKV_FILE_EVENT_RENAME)
            memcpy(event.name, event.new_name, sizeof event.name);
        for (size_t j = *count; j-- > 0;)
            if (links[j].child == event.child || strcmp(links[j].name, event.name) == 0)
                links[j] = links[--*count];
        if (event.kind != RKV_FILE_EVENT_UNLINK)
            links[(*count)++] = event;
    }
    return links;
}

static void build(struct rkv_sim_trace *trace, size_t node, const char *path)
{
    if (trace->nodes[node].is_folder)
        RKV_ASSERT(mkdir(path, 0700) == 0);
    else
        build_file(trace, node, path);
    struct stat facts;
    RKV_ASSERT(stat(path, &facts) == 0);
    trace->device = facts.st_dev;
    trace->nodes[node].inode = facts.st_ino;
    if (!trace->nodes[node].is_folder)
        return;
    size_t count;
    struct rkv_file_event *links = list_folder(trace, node, &count);
    for (size_t i = 0; i < count; i++) {
        rkv_trace_name(trace, links[i].child, node, links[i].name);
        build(trace, links[i].child, rkv_join(path, links[i].name).text);
    }
    free(links);
}

void rkv_trace_build(struct rkv_sim_trace *trace, const char *root)
{
    for (size_t i = 0; i < trace->node_count; i++)
        trace->nodes[i].inode = 0;
    rkv_remove_tree(root);
    build(trace, 0, root);
}
