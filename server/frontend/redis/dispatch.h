/* What every command goes through: its name, its arity, its client's role, its shard, and MULTI. */
#ifndef RKV_SERVER_RESP_DISPATCH_H
#define RKV_SERVER_RESP_DISPATCH_H

#include "server/frontend/redis/call.h"

/* Answers the command, queues it or starts its call, which then owns command->call. */
void rkv_resp_dispatch(struct rkv_command *command);

/* Whether the next argument of a command that starts so may go straight into the arena, as the
 * value of its second word. */
bool rkv_resp_may_upload(const struct rkv_resp_client *client, const struct rkv_bytes *words,
                         size_t count);

#endif
