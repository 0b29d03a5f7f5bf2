/* The thread that carries out changes of the catalog: creating, resizing, swapping and dropping
 * namespaces.
 *
 * A connection's name stands for one namespace for as long as it is open, which is what lets its
 * client read one-sidedly. So before a name changes, each connection that uses it is closed as at a
 * clean stop, and its client connects again. Redis clients stay, and pause while a database's name
 * changes. The thread also has dropped namespaces emptied. */
#ifndef RKV_SERVER_RENAMER_H
#define RKV_SERVER_RENAMER_H

#include "server/frontend/context.h"

/* ---- On a thread that is no worker, while the workers run */

/* Sets service->renamer. Close it after a failure too. */
enum rkv_status rkv_renamer_open(struct rkv_service *service, struct rkv_error *error);

/* Waits for the change in progress. Both accept NULL. */
void rkv_renamer_stop(struct rkv_renamer *renamer);
void rkv_renamer_close(struct rkv_renamer *renamer);

/* ---- From any thread */

/* Begins to put the catalog in force, unless the server's is as late, or a change is in progress.
 * The caller watches for it, and offers it again. If that failed, the next offer is told why. */
enum rkv_status rkv_renamer_offer(struct rkv_renamer *renamer, const struct rkv_catalog *catalog,
                                  struct rkv_error *error);

/* Begins to exchange the names of two databases above 0, on this server alone, and numbers that
 * change. RKV_BUSY while another is in progress. */
enum rkv_status rkv_renamer_swap(struct rkv_renamer *renamer, unsigned first, unsigned second,
                                 uint64_t *change, struct rkv_error *error);

/* Whether the change with that number has ended, and if so how. */
bool rkv_renamer_has_ended(struct rkv_renamer *renamer, uint64_t change, enum rkv_status *status,
                           struct rkv_error *error);

/* Waits until no change is in progress. */
void rkv_renamer_await(struct rkv_renamer *renamer);

/* Whether the dropped namespace with this id has no key left on this server. */
bool rkv_renamer_has_emptied(struct rkv_renamer *renamer, uint32_t id);

/* A queue pair of a closed connection may answer READs for this long. No change ends before. */
void rkv_renamer_allow_for_reads(struct rkv_renamer *renamer, uint64_t ms);

#endif
