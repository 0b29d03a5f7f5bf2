/* Keeps a static shard from taking writes for a slot that another running server claims too. It
 * holds a connection to every other shard, whose greeting says what that one claims.
 * docs/reference/sharding.md gives the rules. */
#ifndef RKV_SERVER_SHARDS_CHECK_H
#define RKV_SERVER_SHARDS_CHECK_H

#include "common/auth/tls_files.h"
#include "common/cluster/map.h"
#include "common/format/catalog.h"

struct rkv_shard_check;

/* ---- Its life, on a thread that is no worker */

/* `secret_file` may be empty, and so may the certificate in `tls`, for none. The texts and
 * `cluster` outlive the check. */
enum rkv_status rkv_shard_check_open(const struct rkv_membership *cluster, const char *secret_file,
                                     struct rkv_tls_files tls, struct rkv_shard_check **check,
                                     struct rkv_error *error);

/* Once this server greets its clients, with this `boot_id`. It waits for the other shards' first
 * answers, for at most a second, unless they `agreed` with the server that it takes over. `learn`
 * is shown the catalog of each shard that it reaches, from any thread, until the check is closed.
 */
enum rkv_status rkv_shard_check_start(struct rkv_shard_check *check, uint64_t boot_id, bool agreed,
                                      void (*learn)(void *context, const struct rkv_catalog *),
                                      void *context, struct rkv_error *error);

/* After the workers have stopped. Accepts NULL. */
void rkv_shard_check_close(struct rkv_shard_check *check);

/* ---- For any thread. Each accepts NULL, for a server that is no static shard. */

/* Whether rkv_shard_check_start() has yet to return. Writes must wait until it has. */
bool rkv_shard_check_is_starting(const struct rkv_shard_check *check);

/* RKV_UNAVAILABLE, naming both servers and their maps, if another server claims the slot. */
enum rkv_status rkv_shard_check_slot(struct rkv_shard_check *check, unsigned slot,
                                     struct rkv_error *error);

/* The same for any of this server's slots. */
enum rkv_status rkv_shard_check_all(struct rkv_shard_check *check, struct rkv_error *error);

#endif
