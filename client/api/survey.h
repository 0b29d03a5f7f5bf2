/* Asking every shard for its namespaces, and perhaps offering it another catalog. */
#ifndef RKV_CLIENT_SURVEY_H
#define RKV_CLIENT_SURVEY_H

#include "client/api/client.h"

/* What the shards have said, taken together. */
struct rkv_catalog_survey {
    struct rkv_catalog newest;
    bool unanimous;          /* every shard has that generation */
    bool settings_differ;    /* it is 0, and they have not the same ones */
    enum rkv_status refusal; /* why some shard would not take a change just now, or RKV_OK */
    unsigned shards;
    uint64_t room_bytes; /* of the smallest */
    /* By number, of the entries of `newest`. Each is a sum, `emptied` too. */
    struct rkv_namespace_counts counts[RKV_NAMESPACE_NUMBERS];
    bool swapping[RKV_NAMESPACE_NUMBERS]; /* on some shard */

    struct rkv_catalog scratch;
};

/* Offers the first `offered_shards` of them the catalog, which is empty if that is 0. It asks again
 * while an etcd cluster changes under it. */
enum rkv_status rkv_survey_catalogs(struct rkv_client *client, struct rkv_bytes offer,
                                    unsigned offered_shards, uint64_t deadline_ns,
                                    struct rkv_catalog_survey *survey);

#endif
