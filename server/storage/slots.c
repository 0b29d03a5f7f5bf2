#include "server/storage/slots.h"

#include <errno.h>

#include "common/base/text.h"
#include "common/format/namespace.h"
#include "server/storage/jobs.h"

#define RECORD RKV_SLOTS_FILE
#define SUM_LINE_BYTES 17
#define RECORD_BYTES (RKV_MAP_TEXT_BYTES + SUM_LINE_BYTES + 1)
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
    if (rkv_is_catalog_key(item->key))
        return true;
    search->slot = rkv_slot_of(item->key);
    search->found = !cluster || cluster->map.owners[search->slot] != cluster->self;
    return !search->found;
}

static void write_sum(const char *slots, char line[SUM_LINE_BYTES + 1])
{
    rkv_format(line, SUM_LINE_BYTES + 1, "%016lx\n", rkv_checksum(slots, strlen(slots), 0));
}

/* RKV_NOT_FOUND if there is none. One of format 1 has no checksum until it is written again. */
static enum rkv_status read_record(const struct rkv_folder *root, char slots[RECORD_BYTES],
                                   bool *summed, struct rkv_error *error)
{
    size_t bytes = RECORD_BYTES - 1;
    int code = rkv_file_load(root, RECORD, slots, &bytes);
    if (code)
        return code == ENOENT ? RKV_NOT_FOUND : rkv_file_fail(error, code, "read", root, RECORD);
    slots[bytes] = '\0';
    size_t length = strspn(slots, "0123456789- ");
    bool is_line = slots[length] == '\n';
    slots[length] = '\0';
    char sum[SUM_LINE_BYTES + 1];
    write_sum(slots, sum);
    *summed = bytes > length + 1;
    if (is_line && (!*summed || strcmp(slots + length + 1, sum) == 0))
        return RKV_OK;
    return rkv_file_damaged(error, root, RECORD, 0,
                            "it fails its checksum; remove it, and a shard's next start will see "
                            "for itself that the keys are its own");
}

static enum rkv_status write_record(const struct rkv_folder *root, const char *slots,
                                    struct rkv_error *error)
{
    char sum[SUM_LINE_BYTES + 1], text[RECORD_BYTES];
    write_sum(slots, sum);
    size_t bytes = rkv_format(text, sizeof text, "%s\n%s", slots, sum);
    bool has_all = strcmp(slots, ALL_SLOTS) == 0;
    int code = has_all ? rkv_file_remove(root, RECORD)
                       : rkv_file_replace(root, RECORD, (struct rkv_bytes){text, bytes});
    if (!code && has_all)
        code = rkv_folder_sync(root);
    return code ? rkv_file_fail(error, code, "write", root, RECORD) : RKV_OK;
}

enum rkv_status rkv_slots_copy(const struct rkv_folder *from, const struct rkv_folder *to,
                               struct rkv_error *error)
{
    char slots[RECORD_BYTES];
    enum rkv_status status = read_record(from, slots, &(bool){false}, error);
    if (status == RKV_OK && to)
        return write_record(to, slots, error);
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

static enum rkv_status claim(struct rkv_disk *disk, const struct rkv_folder *root,
                             const struct rkv_membership *cluster, struct rkv_error *error)
{
    char had[RECORD_BYTES] = "", has[RKV_MAP_TEXT_BYTES] = ALL_SLOTS;
    if (cluster)
        rkv_map_format_slots(&cluster->map, cluster->self, has, sizeof has);
    bool summed = true;
    enum rkv_status status = read_record(root, had, &summed, error);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    bool recorded = status == RKV_OK;
    if (strcmp(recorded ? had : ALL_SLOTS, has) == 0)
        return summed ? RKV_OK : write_record(root, has, error);

    /* With no record, this is a lone server's directory or a backup, and only its keys can tell. */
    struct slot_search search = {.scan.job = {.kind = RKV_JOB_SCAN, .visit = visit},
                                 .cluster = recorded ? NULL : cluster};
    status = rkv_jobs_run(disk, &search.scan, error);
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
    return write_record(root, has, error);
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
