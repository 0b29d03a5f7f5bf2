#include "server/frontend/redis/slow.h"

static void note(const struct rkv_resp_client *client, const struct rkv_bytes *words, size_t count,
                 uint64_t duration_ns)
{
    const char *name = client->labels[RKV_LABEL_NAME];
    rkv_slowlog_add(client->base.service->slowlog,
                    &(struct rkv_slow_request){.duration_ns = duration_ns,
                                               .peer = client->address,
                                               .client_name = name ? name : "",
                                               .words = words,
                                               .count = count});
}

/* A long value has gone to the arena, and left an empty word. Then only the key is shown. */
static size_t count_shown(const struct rkv_command_spec *spec, const struct rkv_bytes *words,
                          size_t count)
{
    size_t value = rkv_spec_value_index(spec);
    return spec->flags & RKV_COMMAND_UPLOADS && value < count && !words[value].size ? 2 : count;
}

void rkv_slow_note_command(const struct rkv_command *command, uint64_t duration_ns)
{
    const struct rkv_resp_client *client = command->client;
    const struct rkv_bytes *words = command->words;
    /* Or a stranger could push every entry out. */
    if (client->access == RKV_ACCESS_NONE)
        return;
    /* AUTH and HELLO hold a secret, and so may a CONFIG SET that was meant for Redis. */
    if (!command->spec || command->spec->flags & RKV_COMMAND_OPEN ||
        rkv_word_is(words[0], "config"))
        note(client, (struct rkv_bytes[]){words[0], rkv_word("(redacted)")},
             command->count > 1 ? 2 : 1, duration_ns);
    else
        note(client, words, count_shown(command->spec, words, command->count), duration_ns);
}

void rkv_slow_note_call(const struct rkv_resp_call *call, uint64_t duration_ns)
{
    const struct rkv_queued *queued = call->queue.first;
    struct rkv_bytes words[] = {rkv_word(call->timing.row->name), call->transaction.request.key};
    if (queued && !call->is_exec)
        note(call->client, queued->words, count_shown(queued->spec, queued->words, queued->count),
             duration_ns);
    else
        note(call->client, words, words[1].size && !call->is_exec ? 2 : 1, duration_ns);
}
