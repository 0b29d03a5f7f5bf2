#include "server/replication/value_read.h"

#include <stdlib.h>

#include "server/replication/stream.h"

static struct rkv_value_read *read_of(struct rkv_disk_job *job)
{
    return RKV_CONTAINER(job, struct rkv_value_read, job);
}

static void finish(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_value_read *read = read_of(job);
    if (status == RKV_NOT_FOUND || read->status == RKV_NOT_FOUND)
        read->status = rkv_fail(&read->error, RKV_NOT_FOUND, "it lacks that version of the key");
    else
        read->status = rkv_fail(&read->error, status, "%s", cause);
    if (read->status == RKV_OK)
        read->digest =
            rkv_value_digest(0, (struct rkv_bytes){read->value.iov_base, read->value.iov_len}, 0);
    read->done(read);
}

static bool take_value(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct rkv_value_read *read = read_of(job);
    if (item->version == read->head.version && item->value.size == read->value.iov_len)
        rkv_copy(read->value.iov_base, item->value);
    else
        read->status = RKV_NOT_FOUND;
    return false;
}

static bool take_head(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct rkv_value_read *read = read_of(job);
    read->has_head = !read->version || item->version == read->version;
    read->head = *item;
    read->head.key = read->key;
    return false;
}

static void start_value(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_value_read *read = read_of(job);
    uint64_t bytes = read->head.value_bytes;
    if (status != RKV_OK || !read->has_head) {
        finish(job, status == RKV_OK ? RKV_NOT_FOUND : status, cause);
        return;
    }
    read->value = (struct iovec){malloc(bytes + 1), bytes};
    if (!read->value.iov_base) {
        finish(job, RKV_NO_RESOURCES, "the server is out of memory");
        return;
    }
    job->kind = read->head.reference.bytes ? RKV_JOB_READ_BLOB : RKV_JOB_GET;
    job->head_only = false;
    job->reference = read->head.reference;
    job->pieces = &read->value;
    job->piece_count = job->kind == RKV_JOB_READ_BLOB;
    job->visit = take_value;
    job->done = finish;
    rkv_disk_start(read->disk, job);
}

void rkv_value_read_start(struct rkv_value_read *read)
{
    read->job = (struct rkv_disk_job){.kind = RKV_JOB_GET,
                                      .key = read->key,
                                      .head_only = true,
                                      .with_expired = true,
                                      .unaided = true,
                                      .visit = take_head,
                                      .done = start_value};
    rkv_disk_start(read->disk, &read->job);
}
