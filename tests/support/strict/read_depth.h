/* The depth of READs.
 *
 * Posting more READs than max_rd_atomic is no fault: an adapter holds the rest back. The fault is
 * a max_rd_atomic above the peer's max_dest_rd_atomic, for then the adapter sends more than the
 * peer has room for, and the peer breaks the connection.
 *
 * The peer is usually another process, so each queue pair publishes what it accepts in a table in
 * shared memory. A peer on another machine, or of another user, is not found and not checked. */
#ifndef RKV_TESTS_STRICT_READ_DEPTH_H
#define RKV_TESTS_STRICT_READ_DEPTH_H

#include "tests/support/strict/records.h"

/* Checks and notes what ibv_modify_qp is about to set. Takes the layer's lock itself. */
void strict_depth_modify(struct strict_qp *pair, const struct ibv_qp_attr *attributes, int mask);

/* For each READ, with the layer's lock. A queue pair that never READs may have any depth. */
void strict_depth_check_read(const struct strict_qp *pair);

#endif
