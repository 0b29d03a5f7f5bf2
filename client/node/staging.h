/* Sends long values from registered memory on the rails, with no copy at either end. A value goes
 * ahead of its put, which is sent once all of it has arrived. So until then the put can be given up
 * or tried again, in its order, whatever becomes of the rails. See RKV_FRAME_STAGE.
 *
 * The staged puts are always the first of the node's writes. */
#ifndef RKV_CLIENT_STAGING_H
#define RKV_CLIENT_STAGING_H

#include "client/node/state.h"
#include "client/node/task.h"

/* Describes the STAGE frame that is due, if any; and notes that it has been sent. With `may_begin`
 * false, that can only be an abort. It settles the next put's `way`. The frame's bytes last until
 * the next call. */
bool rkv_staging_next_frame(struct rkv_node *node, bool may_begin, uint64_t now_ns,
                            struct rkv_frame *frame);
void rkv_staging_frame_sent(struct rkv_node *node);

enum rkv_status rkv_staging_take_reply(struct rkv_node *node, const struct rkv_frame *frame,
                                       struct rkv_error *error);

/* Sends the chunks that the server has asked for. */
void rkv_staging_step(struct rkv_node *node);

/* For the node's first write: whether its value has arrived. The second is for when its put goes,
 * and gives the id that the put must name. */
bool rkv_staging_is_whole(const struct rkv_node *node);
uint32_t rkv_staging_claim(struct rkv_node *node);

/* Gives up every staged value, to be sent anew. On return the adapter reads none of them. Call it
 * before a staged put ends or leaves its place. */
void rkv_staging_reset(struct rkv_node *node);

/* The same, if any of them lies in that memory. */
void rkv_staging_leave(struct rkv_node *node, const struct rkv_buffer *region);

/* When the connection is gone. */
void rkv_staging_close(struct rkv_node *node);

#endif
