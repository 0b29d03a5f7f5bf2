/* Taking in the replies to a node's requests. */
#ifndef RKV_CLIENT_REPLIES_H
#define RKV_CLIENT_REPLIES_H

#include "client/node/state.h"

/* Takes in the replies that have come. A failure is the connection's. */
enum rkv_status rkv_replies_take(struct rkv_node *node, struct rkv_error *error);

#endif
