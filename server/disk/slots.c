#include "server/disk/slots.h"

#include <errno.h>
#include <semaphore.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/disk/files.h"

#define RECORD "SLOTS" /* one line of ranges; a server with every slot keeps none */
#define ALL_SLOTS "0-16383"
#define WAY_ON                                                                                     \
    "Start it as before. To move keys, kvctl dump them, and load them into servers with empty "    \
    "directories"

struct search {
    struct rkv_disk_job job;
    const struct rkv_membership *cluster; /* keys that it owns are passed over; NULL finds any */
    bool found;
    unsigned slot;
    sem_t ended;
    enum rkv_status status;
    struct rkv_error *error;
};

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct search *search = RKV_CONTAINER(job, struct search, job);
    const struct rkv_membership *cluster = search->cluster;
    search->slot = rkv_slot_of(item->key);
    search->found = !cluster || cluster->map.owners[search->slot] != cluster->self;
    return !search->found;
}

static void done(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct search *search = RKV_CONTAINER(job, struct search, job);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        search->status = rkv_fail(search->error, status, "%s", cause);
    RKV_ASSERT(sem_post(&search->ended) == 0);
}

static enum rkv_status find_key(struct rkv_disk *disk, struct search *search)
{
    search->job = (struct rkv_disk_job){.kind = RKV_JOB_SCAN, .visit = visit, .done = done};
    RKV_ASSERT(sem_init(&search->ended, 0, 0) == 0);
    rkv_disk_start(disk, &search->job);
    while (sem_wait(&search->ended) != 0)
        RKV_ASSERT(errno == EINTR);
    RKV_ASSERT(sem_destroy(&search->ended) == 0);
    return search->status;
}

static int read_record(const struct rkv_folder *root, char slots[RKV_MAP_TEXT_BYTES])
{
    int fd = -1;
    uint64_t bytes = 0;
    int code = rkv_file_open(root, RECORD, O_RDONLY | O_NONBLOCK, &fd);
    if (!code)
        code = rkv_file_size(fd, &bytes);
    if (!code)
        code = rkv_file_read(fd, slots, rkv_min(bytes, RKV_MAP_TEXT_BYTES - 1), 0);
    rkv_file_close(&fd);
    slots[strspn(slots, "0123456789- ")] = '\0';
    return code;
}

static enum rkv_status claim(struct rkv_disk *disk, const struct rkv_folder *root,
                             const struct rkv_membership *cluster, struct rkv_error *error)
{
    char had[RKV_MAP_TEXT_BYTES] = "", has[RKV_MAP_TEXT_BYTES] = ALL_SLOTS;
    if (cluster)
        rkv_map_format_slots(&cluster->map, cluster->self, has, sizeof has);
    bool has_all = strcmp(has, ALL_SLOTS) == 0;
    int code = read_record(root, had);
    if (code && code != ENOENT)
        return rkv_file_fail(error, code, "read", root, RECORD);
    bool recorded = !code;
    if (recorded ? strcmp(had, has) == 0 : has_all)
        return RKV_OK;

    /* With no record, this is a lone server's directory or a backup, and only its keys can tell. */
    struct search search = {.cluster = recorded ? NULL : cluster, .error = error};
    if (find_key(disk, &search) != RKV_OK)
        return search.status;
    if (search.found && recorded)
        return rkv_fail(error, RKV_INVALID,
                        "%.160s holds the keys of slots %.80s, but %s this server %.80s. " WAY_ON,
                        root->path, had, cluster ? "--shards gives" : "having no --shards gives",
                        has);
    if (search.found)
        return rkv_fail(
            error, RKV_INVALID,
            "%.160s holds a key of slot %u, but --shards gives this server %.80s. " WAY_ON,
            root->path, search.slot, has);
    size_t length = strlen(has);
    has[length++] = '\n';
    code = has_all ? rkv_file_remove(root, RECORD)
                   : rkv_file_replace(root, RECORD, (struct rkv_bytes){has, length});
    if (!code && has_all)
        code = rkv_folder_sync(root);
    return code ? rkv_file_fail(error, code, "write", root, RECORD) : RKV_OK;
}

enum rkv_status rkv_disk_claim_slots(struct rkv_disk *disk, const char *directory,
                                     const struct rkv_membership *cluster, struct rkv_error *error)
{
    struct rkv_folder root = {.fd = -1};
    enum rkv_status status = rkv_folder_open(&root, directory, false, error);
    if (status == RKV_OK)
        status = claim(disk, &root, cluster, error);
    rkv_folder_close(&root);
    return status;
}
