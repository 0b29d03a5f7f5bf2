#include "server/frontend/redis/slow.h"

void rkv_slow_note(const struct rkv_resp_client *client, const struct rkv_command_spec *spec,
                   const struct rkv_bytes *words, size_t count, uint64_t duration_ns)
{
    /* Or a stranger could push every entry out. */
    if (client->access == RKV_ACCESS_NONE)
        return;
    unsigned flags = spec ? spec->flags : 0;
    /* A long value has gone to the arena, and left an empty word. Then only the key is shown. */
    if (flags & RKV_COMMAND_UPLOADS && rkv_spec_value_index(spec) < count &&
        !words[rkv_spec_value_index(spec)].size)
        count = 2;
    /* MOVE has gained a word. */
    if (spec && spec->arity > 0)
        count = rkv_min(count, (size_t)spec->arity);
    struct rkv_bytes shown[RKV_SLOW_WORDS_MAX] = {{0}};
    for (size_t i = 0; i < count && i < RKV_COUNT(shown); i++)
        shown[i] = rkv_key_shown(words[i]);
    /* AUTH and HELLO hold a secret, and so may a CONFIG SET that was meant for Redis. */
    if (flags & RKV_COMMAND_OPEN || rkv_word_is(shown[0], "config")) {
        shown[1] = rkv_word("(redacted)");
        count = rkv_min(count, 2);
    }
    const char *name = client->labels[RKV_LABEL_NAME];
    rkv_slowlog_add(client->base.service->slowlog,
                    &(struct rkv_slow_request){.duration_ns = duration_ns,
                                               .peer = client->address,
                                               .client_name = name ? name : "",
                                               .words = shown,
                                               .count = count});
}
