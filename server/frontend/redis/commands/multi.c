/* MULTI, EXEC and WATCH. */
#include "server/frontend/redis/commands/commands.h"

#define WATCHED_KEYS_MAX 65536

void rkv_run_multi(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    if (client->in_multi) {
        rkv_reply_error(command->out, "ERR MULTI calls can not be nested");
        return;
    }
    client->in_multi = true;
    client->multi_slot = RKV_NO_SLOT;
    rkv_reply_ok(command->out);
}

void rkv_run_exec(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_error error;
    if (!client->in_multi) {
        rkv_reply_error(command->out, "ERR EXEC without MULTI");
        return;
    }
    if (client->multi_slot == RKV_SEVERAL_SLOTS)
        rkv_reply_error(command->out, RKV_CROSSSLOT);
    else if (client->multi_failed)
        rkv_reply_error(command->out,
                        "EXECABORT Transaction discarded because of previous errors.");
    else if (!rkv_slot_is_undisputed(client->resp, client->multi_slot, &error))
        rkv_reply_error(command->out, "%s", error.text);
    else
        rkv_transact_multi(client);
    rkv_multi_discard(client);
}

void rkv_run_discard(struct rkv_command *command)
{
    if (!command->client->in_multi) {
        rkv_reply_error(command->out, "ERR DISCARD without MULTI");
        return;
    }
    rkv_multi_discard(command->client);
    rkv_reply_ok(command->out);
}

/* Starts observing the keys, and leaves it to a transaction to see which of them exist. */
bool rkv_quick_watch(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    const char *why = NULL;
    if (client->in_multi)
        why = "WATCH inside MULTI is not allowed";
    else if (client->multi.watched.count + command->count - 1 > WATCHED_KEYS_MAX)
        why = "a client may watch at most 65536 keys";
    if (!why && !client->multi.watched.count)
        client->multi.watched_epoch = rkv_route_epoch(client->base.service);
    for (size_t i = 1; !why && i < command->count; i++)
        if (rkv_key_fits(command->words[i]) &&
            (rkv_queue_heap_bytes(&client->multi) > rkv_client_allowance(client) ||
             !rkv_watched_add(&client->multi.watched, client->base.context->engine,
                              command->words[i])))
            why = "the server has no memory to watch more keys";
    if (why)
        rkv_reply_error(command->out, "ERR %s", why);
    return why;
}

void rkv_run_watch(struct rkv_command *command)
{
    rkv_watched_note(&command->client->multi.watched, &command->call->transaction);
    rkv_reply_ok(command->out);
}

void rkv_run_unwatch(struct rkv_command *command)
{
    rkv_watched_clear(&command->client->multi.watched, command->client->base.context->engine);
    rkv_reply_ok(command->out);
}
