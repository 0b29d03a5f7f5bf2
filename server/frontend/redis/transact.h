/* Running commands within a transaction of the engine: one by itself, or all that MULTI queued. */
#ifndef RKV_SERVER_RESP_TRANSACT_H
#define RKV_SERVER_RESP_TRANSACT_H

#include "server/frontend/redis/call.h"

/* Runs one command as a transaction, with `upload` (or NULL) as its value. */
void rkv_transact_command(struct rkv_command *command, struct rkv_pin *upload);

/* Runs what the client has queued, if none of the keys that it watches has changed. */
void rkv_transact_multi(struct rkv_resp_client *client);

/* What a command needs of the key that word `index` names. */
static inline enum rkv_need rkv_command_need(const struct rkv_command *command, size_t index)
{
    return command->spec->need_of ? command->spec->need_of(command, index) : command->spec->need;
}

/* Runs a command within a decision, whose transaction has its keys. */
void rkv_command_run_within(struct rkv_command *command);

/* ---- For the handlers */

/* The key that word `index` names. NULL if no key can have that name. */
struct rkv_transaction_key *rkv_command_key(struct rkv_command *command, size_t index);

/* The same, but NULL unless it exists. */
struct rkv_transaction_key *rkv_command_find(struct rkv_command *command, size_t index);

/* Replies with the key's value, or with null for NULL. */
void rkv_command_reply_value(struct rkv_command *command, const struct rkv_transaction_key *key);

/* The time of its transaction, or the present. */
uint64_t rkv_command_now_ms(const struct rkv_command *command);

#endif
