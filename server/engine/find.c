#include "server/engine/find.h"

#include <stdlib.h>

#include "server/engine/census.h"
#include "server/runtime/clock.h"

void rkv_find(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
              struct rkv_request *loader, struct rkv_sighting *sighting)
{
    struct rkv_cursor *cursor = &sighting->cursor;
    bool cached = rkv_cursor_find(&engine->cache, hash, key, cursor) &&
                  !((cursor->record.expiry_ms ||
                     cursor->record.version <= cursor->partition->flush_version) &&
                    rkv_commit_drop_if_dead(engine, cursor));
    sighting->pending = rkv_pending_write(engine, hash, key);
    sighting->published = cached ? rkv_record_state(&cursor->record) : (struct rkv_key_state){0};
    sighting->known = cached || !(cursor->chain.flags & RKV_BUCKET_ON_DISK);
    if (loader && loader->loading && loader->observer.written)
        rkv_request_forget_load(loader);
    if (sighting->known || !loader || !loader->loading)
        return;
    sighting->known = true;
    if (loader->loaded.version > cursor->partition->flush_version &&
        !rkv_is_expired(loader->loaded.expiry_ms))
        sighting->published = loader->loaded;
}

bool rkv_sighting_latest(const struct rkv_sighting *sighting, struct rkv_key_state *state)
{
    const struct rkv_write *pending = sighting->pending;
    *state = !pending                                   ? sighting->published
             : rkv_is_expired(pending->state.expiry_ms) ? (struct rkv_key_state){0}
                                                        : pending->state;
    return pending || sighting->known;
}

static bool keep_item(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct rkv_request *request = RKV_CONTAINER(job, struct rkv_request, job);
    request->loaded = (struct rkv_key_state){.exists = true,
                                             .type = item->type,
                                             .version = item->version,
                                             .expiry_ms = item->expiry_ms,
                                             .value_bytes = item->value_bytes};
    request->reference = item->reference;
    if (job->head_only || rkv_is_long(item->value_bytes))
        return false;
    request->loaded_value = malloc(item->value.size + 1);
    if (request->loaded_value) {
        rkv_copy(request->loaded_value, item->value);
        request->loaded.body = (struct rkv_bytes){request->loaded_value, item->value.size};
    } else {
        request->status = rkv_fail_no_memory(&request->error);
    }
    return false;
}

enum rkv_step rkv_load_start(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    rkv_partition_of(&engine->cache, request->hash)->counts.loads++;
    rkv_observer_attach(engine->bins, &request->observer, request->hash, RKV_OBSERVER_LOAD);
    free(request->loaded_value);
    request->loaded_value = NULL;
    request->loading = true;
    request->loaded = (struct rkv_key_state){0};
    request->stage = RKV_STAGE_LOADING;
    /* These do not need the old value, and must be able to rid a key of a damaged one. */
    bool head_only = request->kind == RKV_REQUEST_PUT || request->kind == RKV_REQUEST_DELETE;
    request->job = (struct rkv_disk_job){.key = request->key,
                                         .head_only = head_only,
                                         .keeps_blob = request->wants_value,
                                         .visit = keep_item};
    if (request->wants_value) {
        rkv_blob_release(request->blob);
        request->blob = NULL;
    }
    return rkv_request_start_job(request, RKV_JOB_GET);
}

enum rkv_status rkv_load_end(struct rkv_request *request)
{
    request->stage = RKV_STAGE_NEW;
    if (request->status == RKV_NOT_FOUND)
        rkv_census_note_miss(request->engine->census);
    return request->status == RKV_NOT_FOUND ? RKV_OK : request->status;
}
