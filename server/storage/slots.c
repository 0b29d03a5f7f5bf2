#include "server/storage/slots.h"

#include <errno.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/storage/jobs.h"

#define RECORD RKV_SLOTS_FILE
#define ALL_SLOTS "0-16383"
#define WAY_ON                                                                                     \
    "Start it as before. To move keys, kvctl dump them, and load them into servers with empty "    \
    "directories"

struct slot_search {
    struct rkv_awaited_job scan;
    const struct rkv_membership *cluster; /* keys that it owns are passed over; NULL finds any */
    bool found;
    unsigned slot;
};

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct slot_search *search = RKV_CONTAINER(job, struct slot_search, scan.job);
    const struct rkv_membership *cluster = search->cluster;
    search->slot = rkv_slot_of(item->key);
    search->found = !cluster || cluster->map.owners[search->slot] != cluster->self;
    return !search->found;
}

static int read_record(const struct rkv_folder *root, char slots[RKV_MAP_TEXT_BYTES])
{
    size_t bytes = RKV_MAP_TEXT_BYTES - 1;
    int code = rkv_file_load(root, RECORD, slots, &bytes);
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
    struct slot_search search = {.scan.job = {.kind = RKV_JOB_SCAN, .visit = visit},
                                 .cluster = recorded ? NULL : cluster};
    enum rkv_status status = rkv_jobs_run(disk, &search.scan, error);
    if (status != RKV_OK)
        return status;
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
