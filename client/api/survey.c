#include "client/api/survey.h"

static void add_counts(struct rkv_catalog_survey *survey, const struct rkv_catalog *its,
                       struct rkv_bytes listed)
{
    const uint8_t *next = listed.data;
    for (unsigned number = 0; number <= RKV_NAMESPACES_MAX; number++) {
        if (!rkv_catalog_counts(its, number))
            continue;
        struct rkv_namespace_counts counts, *sum = &survey->counts[number];
        memcpy(&counts, next, sizeof counts);
        next += sizeof counts;
        if (its->entries[number].id != survey->newest.entries[number].id)
            continue;
        survey->swapping[number] |= its->entries[number].state == RKV_CATALOG_SWAPPING;
        sum->keys += counts.keys;
        sum->bytes += counts.bytes;
        sum->hits += counts.hits;
        sum->misses += counts.misses;
        sum->evictions += counts.evictions;
        sum->emptied += counts.emptied == 1;
    }
}

static enum rkv_status join(const struct rkv_op *ops, unsigned count,
                            struct rkv_catalog_survey *survey)
{
    struct rkv_catalog *its = &survey->scratch;
    struct rkv_catalog_report report;
    struct rkv_bytes counts;
    *survey =
        (struct rkv_catalog_survey){.unanimous = true, .shards = count, .room_bytes = UINT64_MAX};
    for (unsigned i = 0; i < count; i++) {
        if (!rkv_catalog_report_parse(ops[i].result.value, &report, its, &counts))
            return rkv_fail(rkv_thread_error(), RKV_PROTOCOL,
                            "the server sent a malformed list of namespaces");
        survey->unanimous &= i == 0 || its->generation == survey->newest.generation;
        if (i == 0 || its->generation > survey->newest.generation)
            survey->newest = *its;
        survey->room_bytes = rkv_min(survey->room_bytes, report.room_bytes);
        if (report.refusal)
            survey->refusal = report.refusal == RKV_BUSY ? RKV_BUSY : RKV_UNAVAILABLE;
    }
    for (unsigned i = 0; i < count; i++) {
        RKV_ASSERT(rkv_catalog_report_parse(ops[i].result.value, &report, its, &counts));
        add_counts(survey, its, counts);
        for (unsigned number = 1; !survey->newest.generation && number <= RKV_NAMESPACES_MAX;
             number++)
            survey->settings_differ |= its->entries[number].id != survey->newest.entries[number].id;
    }
    return RKV_OK;
}

enum rkv_status rkv_survey_catalogs(struct rkv_client *client, struct rkv_bytes offer,
                                    unsigned offered_shards, uint64_t deadline_ns,
                                    struct rkv_catalog_survey *survey)
{
    struct rkv_node *nodes[RKV_SHARDS_MAX];
    struct rkv_op ops[RKV_SHARDS_MAX];
    do {
        enum rkv_status status = rkv_await_owners(client, deadline_ns);
        if (status != RKV_OK)
            return status;
        uint32_t epoch = rkv_router_epoch(&client->router);
        unsigned count = rkv_router_owners(&client->router, nodes);
        for (unsigned i = 0; i < count; i++)
            ops[i] = (struct rkv_op){.size = sizeof *ops,
                                     .value = i < offered_shards ? offer : (struct rkv_bytes){0}};
        status = rkv_run_commands(client, RKV_FRAME_NAMESPACES, ops, nodes, count, deadline_ns);
        if (status == RKV_OK)
            return join(ops, count, survey);
        if (status != RKV_WRONG_SHARD || rkv_router_epoch(&client->router) == epoch)
            return status;
        /* The offer rested on what the earlier map's shards had said. */
        offered_shards = 0;
    } while (rkv_now_ns() < deadline_ns);
    return rkv_fail(rkv_thread_error(), RKV_UNAVAILABLE,
                    "the cluster kept changing while its servers were asked; try again");
}
