/* Fetching the state of a key that may be only on disk.
 *
 * A load starts only while the key has no pending write, and any write that is logged afterwards
 * outdates it. So a load that is still current has the key's published state. */
#include <stdlib.h>

#include "server/store/internal.h"

static bool keep_item(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct rkv_request *request = RKV_CONTAINER(job, struct rkv_request, job);
    request->state = (struct rkv_key_state){.exists = true,
                                            .version = item->version,
                                            .expiry_ms = item->expiry_ms,
                                            .value_bytes = item->value_bytes};
    job->blob_id = item->blob_id;
    if (job->head_only || item->value_bytes > RKV_INLINE_BYTES_MAX)
        return false;
    request->loaded = malloc(item->value.size + 1);
    if (request->loaded) {
        rkv_copy(request->loaded, item->value);
        request->state.body = (struct rkv_bytes){request->loaded, item->value.size};
    } else {
        request->status =
            rkv_fail(&request->error, RKV_NO_RESOURCES, "the server is out of memory");
    }
    return false;
}

enum rkv_step rkv_load_start(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    rkv_partition_of(engine, request->hash)->disk_loads++;
    rkv_list_append(&rkv_bin_of(engine, request->hash)->loads, &request->node);
    free(request->loaded);
    request->loaded = NULL;
    request->loading = true;
    request->outdated = false;
    request->state = (struct rkv_key_state){0};
    request->stage = RKV_STAGE_LOADING;
    /* These do not need the old value, and must be able to rid a key of a damaged one. */
    bool head_only = request->kind == RKV_REQUEST_PUT || request->kind == RKV_REQUEST_DELETE;
    request->job =
        (struct rkv_disk_job){.key = request->key, .head_only = head_only, .visit = keep_item};
    return rkv_request_start_job(request, RKV_JOB_GET);
}

enum rkv_status rkv_load_end(struct rkv_request *request)
{
    request->stage = RKV_STAGE_NEW;
    return request->status == RKV_NOT_FOUND ? RKV_OK : request->status;
}

void rkv_load_forget(struct rkv_request *request)
{
    if (request->loading)
        rkv_list_remove(&request->node);
    request->loading = false;
}

bool rkv_load_is_current(struct rkv_request *request)
{
    if (request->outdated)
        rkv_load_forget(request);
    if (request->loading && (request->state.version <= request->engine->flush_version ||
                             rkv_is_expired(request->state.expiry_ms)))
        request->state = (struct rkv_key_state){0};
    return request->loading;
}

void rkv_load_outdate(struct rkv_request *write)
{
    RKV_LIST_EACH (node, &rkv_bin_of(write->engine, write->hash)->loads) {
        struct rkv_request *load = RKV_CONTAINER(node, struct rkv_request, node);
        if (load->hash == write->hash)
            load->outdated = true;
    }
}

bool rkv_promote(struct rkv_engine *engine, struct rkv_spot *spot, unsigned lane,
                 struct rkv_bytes key, const struct rkv_key_state *state, enum rkv_warmth warmth)
{
    if (!rkv_index_reserve(store->index, &spot->chain))
        return false;
    uint64_t location = rkv_heap_allocate(store->heap, lane, rkv_record_bytes_for(key, state));
    if (!location)
        return false;
    rkv_record_write(engine, spot->partition, location, key, state);
    rkv_spot_replace(engine, spot, location, warmth);
    return true;
}
