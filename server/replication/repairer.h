/* The thread that repairs damaged values from the shard's other copies, one at a time.
 *
 * Only a primary writes: it logs a whole value again, under the version that the key has, and its
 * replicas get that as they do any write. It takes the value from an in-sync replica if its own is
 * damaged. A replica whose value is damaged asks its primary to do so. */
#ifndef RKV_SERVER_REPLICATION_REPAIRER_H
#define RKV_SERVER_REPLICATION_REPAIRER_H

#include "server/replication/progress.h"
#include "server/replication/worker.h"

struct rkv_repairer;

enum rkv_status rkv_repairer_open(const struct rkv_repl_worker_options *options,
                                  struct rkv_replica_progress *progress,
                                  struct rkv_repl_worker *worker, struct rkv_repairer **repairer,
                                  struct rkv_error *error);

/* Fails the repairs that wait, and all later ones. The log must still be polled, and hold back no
 * commit. Both accept NULL. */
void rkv_repairer_stop(struct rkv_repairer *repairer);
void rkv_repairer_close(struct rkv_repairer *repairer);

/* ---- For any thread */

/* The disk's sharing.damaged(). On a primary, a job waits for the repair, and then goes on. */
bool rkv_repairer_note_damage(struct rkv_repairer *repairer, struct rkv_bytes key,
                              struct rkv_disk_job *job, const char *cause);

struct rkv_repair {
    /* Set by the caller; the rest starts as zeros. */
    struct rkv_bytes key;
    uint64_t version;                           /* that a replica has lost; 0 if this server has */
    void (*done)(struct rkv_repair *repair);    /* on the repairer's thread */
    void (*release)(struct rkv_repair *repair); /* optional, likewise: its turn is long in coming */

    enum rkv_status status; /* RKV_UNCHANGED if the value was whole already */
    struct rkv_error error;
    uint64_t long_id; /* of the key's value as it was found, if that is long */
    uint64_t queued_ns;
    struct rkv_list node;
};

/* For a replica's REPAIR. After RKV_OK, done() will be called. */
enum rkv_status rkv_repairer_rewrite(struct rkv_repairer *repairer, struct rkv_shard_identity shard,
                                     struct rkv_repair *repair, struct rkv_error *error);

/* For a primary's COPY: RKV_OK if this server is a replica of that shard. */
enum rkv_status rkv_repairer_check_replica(struct rkv_repairer *repairer,
                                           struct rkv_shard_identity shard,
                                           struct rkv_error *error);

/* Writes lines of "name value", and returns their length. */
size_t rkv_repairer_stats(struct rkv_repairer *repairer, char *out, size_t capacity);

#endif
