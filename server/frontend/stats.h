/* The server's figures, gathered from every part and every worker. Any thread may ask. */
#ifndef RKV_SERVER_STATS_H
#define RKV_SERVER_STATS_H

#include "server/frontend/context.h"

#define RKV_STATS_BYTES_MAX (16 * RKV_KIB + RKV_MAP_TEXT_BYTES)

/* Writes lines of "name value", and returns their length. */
size_t rkv_stats_write(struct rkv_service *service, char out[RKV_STATS_BYTES_MAX]);

/* Copies the catalog, and sets the counts of the default namespace and of its entries, by number.
 */
void rkv_stats_count_namespaces(struct rkv_service *service, struct rkv_catalog *catalog,
                                struct rkv_namespace_counts counts[RKV_NAMESPACE_NUMBERS]);

/* Where the value of one of those lines starts, or NULL if there is no such line. */
const char *rkv_stats_find(const char *stats, const char *name);

uint64_t rkv_stats_count(const struct rkv_service *service, enum rkv_port port,
                         enum rkv_counter counter);

/* Adds what has been counted of one command to *total. */
void rkv_stats_add_requests(const struct rkv_service *service, enum rkv_port port, unsigned command,
                            struct rkv_meter_row *total);

/* The version of the last change in a member's log, which compares with its shard's other
 * members'. 0 outside an etcd cluster. */
uint64_t rkv_stats_replicated_version(const struct rkv_service *service);

/* Each namespace's hits and misses, across a take-over. The service has no connection. */
void rkv_namespace_reads_carry(struct rkv_service *service, struct rkv_image *image);

#endif
