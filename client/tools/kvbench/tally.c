#include <inttypes.h>

#include "client/tools/kvbench/bench.h"
#include "common/base/clock.h"
#include "common/base/util.h"

/* A sign of UINT64_MAX subtracts. */
static void add_counts(struct rkv_client_stats *into, const struct rkv_client_stats *from,
                       uint64_t sign)
{
    into->reads += sign * from->reads;
    into->one_sided += sign * from->one_sided;
    into->warm += sign * from->warm;
    into->retries += sign * from->retries;
    into->round_trips += sign * from->round_trips;
    into->rdma_reads += sign * from->rdma_reads;
    into->doorbells += sign * from->doorbells;
    into->direct_bytes += sign * from->direct_bytes;
    into->direct_sent_bytes += sign * from->direct_sent_bytes;
    into->reconnects += sign * from->reconnects;
    into->transport = from->transport;
}

static void add_library_counts(struct rkv_tally *tally, struct rkv_client *client, uint64_t sign)
{
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;
    enum rkv_status status = rkv_get_client_stats(client, &stats);
    if (status == RKV_OK)
        add_counts(&tally->library, &stats, sign);
    else
        rkv_tally_failure(tally, status);
}

void rkv_tally_begin(struct rkv_tally *tally, struct rkv_client *client)
{
    memset(tally, 0, sizeof *tally);
    add_library_counts(tally, client, UINT64_MAX);
    tally->start_ns = rkv_now_ns();
}

void rkv_tally_end(struct rkv_tally *tally, struct rkv_client *client)
{
    tally->end_ns = rkv_now_ns();
    add_library_counts(tally, client, 1);
}

void rkv_tally_merge(struct rkv_tally *into, const struct rkv_tally *from)
{
    if (!into->errors)
        into->first_error = from->first_error;
    into->ops += from->ops;
    into->bytes += from->bytes;
    into->reads += from->reads;
    into->hits += from->hits;
    into->writes += from->writes;
    into->conflicts += from->conflicts;
    into->errors += from->errors;
    into->mismatches += from->mismatches;
    into->start_ns = into->start_ns ? rkv_min(into->start_ns, from->start_ns) : from->start_ns;
    into->end_ns = rkv_max(into->end_ns, from->end_ns);
    add_counts(&into->library, &from->library, 1);
    rkv_histogram_merge(&into->latency, &from->latency);
}

void rkv_tally_failure(struct rkv_tally *tally, enum rkv_status status)
{
    if (!tally->errors++)
        rkv_fail(&tally->first_error, status, "%s: %s", rkv_status_text(status), rkv_last_error());
}

void rkv_tally_value(struct rkv_tally *tally, struct rkv_bytes value, uint64_t key,
                     size_t expected_bytes)
{
    tally->bytes += value.size;
    if (value.size == expected_bytes && rkv_value_is_whole(value, key))
        return;
    tally->mismatches++;
    if (!tally->errors++)
        rkv_fail(&tally->first_error, RKV_CORRUPT,
                 "the key numbered %010" PRIx64 " has a value (%zu bytes) that is not one that "
                 "kvbench writes there (%zu bytes)",
                 key, value.size, expected_bytes);
}
