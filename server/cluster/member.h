/* A server's part in an etcd cluster. docs/internals/replication.md gives the rules, and why they
 * hold. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_H
#define RKV_SERVER_CLUSTER_MEMBER_H

#include "server/cluster/admin/admin.h"
#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/replication/repairer.h"
#include "server/replication/sender.h"

struct rkv_member;

/* What rkv_member_open() would refuse in the settings for etcd. It does no I/O. */
enum rkv_status rkv_member_check(const struct rkv_config *config, struct rkv_error *error);

/* ---- Its life, in this order, on a thread that is no worker. `config` outlives it. */

/* Before the disk is opened, since it sets the store's clock. It does not call etcd. */
enum rkv_status rkv_member_open(const struct rkv_config *config, const char *address,
                                struct rkv_member **member, struct rkv_error *error);

struct rkv_disk_sharing rkv_member_sharing(struct rkv_member *member);

/* Before the workers start. */
enum rkv_status rkv_member_attach(struct rkv_member *member, struct rkv_disk *disk,
                                  struct rkv_engine *engine, struct rkv_error *error);

/* Once the server listens: it registers, and plays its part. */
enum rkv_status rkv_member_start(struct rkv_member *member, struct rkv_error *error);

/* The rest accept NULL. This comes before connections are closed, since a primary first hands over.
 * The log is synced on return. */
void rkv_member_retire(struct rkv_member *member);

/* After the disk is closed. */
void rkv_member_close(struct rkv_member *member);

/* ---- For any thread */

struct rkv_authority *rkv_member_authority(struct rkv_member *member);

/* RKV_OK for a primary that serves, a replica that is in sync, and a spare that etcd knows of.
 * Otherwise RKV_UNAVAILABLE, with the cause. It never waits for etcd. */
enum rkv_status rkv_member_check_ready(struct rkv_member *member, struct rkv_error *why);

/* Whether etcd has answered of late. */
bool rkv_member_hears_etcd(struct rkv_member *member);

/* Why etcd did not take this server's latest write; empty if it did. */
struct rkv_error rkv_member_etcd_fault(struct rkv_member *member);

/* As of etcd's latest answer. */
enum rkv_role rkv_member_role(struct rkv_member *member);

/* Locks the present map, and gives it; NULL while there is no cluster. Unlock it soon, in either
 * case. It is never older than the authority's slots. */
const struct rkv_membership *rkv_member_lock_map(struct rkv_member *member);
void rkv_member_unlock_map(struct rkv_member *member);

/* HOST:PORT, as the map names this server. */
const char *rkv_member_address(const struct rkv_member *member);

/* How long, from any earlier moment, a client may trust the arena for the slots of the map with
 * *epoch, which is 0 while there is no cluster. */
uint32_t rkv_member_grant_lease_ms(struct rkv_member *member, uint32_t *epoch);

/* The same for a client that reads from replicas. It lasts 0 ms unless this is one that may serve.
 */
struct rkv_replica_lease rkv_member_grant_replica_lease(struct rkv_member *member);

struct rkv_admin *rkv_member_admin(const struct rkv_member *member);
struct rkv_replica_progress *rkv_member_progress(const struct rkv_member *member);
struct rkv_repairer *rkv_member_repairer(const struct rkv_member *member);

/* Writes lines of "name value", and returns their length. */
size_t rkv_member_stats(struct rkv_member *member, char *out, size_t capacity);

#endif
