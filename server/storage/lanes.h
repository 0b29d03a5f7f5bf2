/* Tickets that wait for their changes to be committed. Each lane keeps its own in log order, so
 * that every worker calls those of its own writes, and shares no lock with the others. */
#ifndef RKV_SERVER_DISK_LANES_H
#define RKV_SERVER_DISK_LANES_H

#include "server/storage/parts.h"

enum rkv_status rkv_lanes_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_lanes_close(struct rkv_lanes *lanes);

/* An append holds its lane's lock from before it takes a position until it has queued its ticket.
 */
void rkv_lane_lock(struct rkv_lanes *lanes, unsigned lane);
void rkv_lane_queue(struct rkv_lanes *lanes, struct rkv_ticket *ticket);
void rkv_lane_unlock(struct rkv_lanes *lanes, unsigned lane);

/* Calls the lane's tickets up to `committed`, unless another thread is calling some. Returns
 * whether there were any. */
bool rkv_lane_poll(struct rkv_lanes *lanes, unsigned lane, uint64_t committed);

void rkv_lane_signal(const struct rkv_lanes *lanes, unsigned lane);

/* Signals the lanes that have tickets up to `committed`, but not one that the caller serves. */
void rkv_lanes_signal_due(const struct rkv_lanes *lanes, uint64_t committed, unsigned own_lane);

/* Waits until every ticket up to `position`, which is committed, has returned. */
void rkv_lanes_await(struct rkv_lanes *lanes, uint64_t position);

/* Calls every ticket up to `end`; those past `committed` get RKV_OUTCOME_UNKNOWN. */
void rkv_lanes_abandon(struct rkv_lanes *lanes, uint64_t committed, uint64_t end,
                       const char *cause);

/* Sets `unconfirmed` in the tickets past `committed`. */
void rkv_lanes_unconfirm(struct rkv_lanes *lanes, uint64_t committed, const char *cause);

#endif
