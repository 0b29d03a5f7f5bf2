/* The EXPIRE, TTL and PERSIST families. */
#include "server/frontend/redis/commands/commands.h"

enum condition {
    NX = 1 << 0,
    XX = 1 << 1,
    GT = 1 << 2,
    LT = 1 << 3,
};

static bool read_conditions(struct rkv_command *command, unsigned *conditions)
{
    static const char *const names[] = {"nx", "xx", "gt", "lt"};
    for (size_t i = 3; i < command->count; i++) {
        unsigned bit = 0;
        while (bit < RKV_COUNT(names) && !rkv_word_is(command->words[i], names[bit]))
            bit++;
        if (bit == RKV_COUNT(names)) {
            rkv_reply_error(command->out, "ERR Unsupported option %.*s",
                            RKV_QUOTED(command->words[i]));
            return false;
        }
        *conditions |= 1U << bit;
    }
    const char *clash = NULL;
    if ((*conditions & NX) && *conditions != NX)
        clash = "NX and XX, GT or LT";
    else if ((*conditions & GT) && (*conditions & LT))
        clash = "GT and LT";
    if (clash)
        rkv_reply_error(command->out, "ERR %s options at the same time are not compatible", clash);
    return !clash;
}

/* A key with no expiry counts as one that expires last of all. */
static bool holds(unsigned conditions, int64_t present, int64_t wanted)
{
    if (!present)
        return !(conditions & (XX | GT));
    return !(conditions & NX) && !((conditions & GT) && wanted <= present) &&
           !((conditions & LT) && wanted >= present);
}

void rkv_run_expire(struct rkv_command *command)
{
    unsigned conditions = 0;
    int64_t time;
    if (!read_conditions(command, &conditions) || !rkv_command_integer(command, 2, &time) ||
        !rkv_command_expiry(command, command->spec->flags, rkv_command_now_ms(command), &time))
        return;
    struct rkv_transaction_key *key = rkv_command_find(command, 1);
    bool done = key && holds(conditions, (int64_t)key->expiry_ms, time);
    if (done)
        rkv_key_expire(&command->call->transaction, key, time > 0 ? (uint64_t)time : 1);
    rkv_reply_integer(command->out, done);
}

void rkv_run_ttl(struct rkv_command *command)
{
    unsigned flags = command->spec->flags;
    const struct rkv_transaction_key *key = rkv_command_find(command, 1);
    if (!key || !key->expiry_ms) {
        rkv_reply_integer(command->out, key ? -1 : -2);
        return;
    }
    uint64_t from = flags & RKV_COMMAND_ABSOLUTE ? 0 : rkv_command_now_ms(command);
    uint64_t ms = rkv_min(key->expiry_ms - rkv_min(from, key->expiry_ms), INT64_MAX);
    rkv_reply_integer(command->out, (int64_t)(flags & RKV_COMMAND_MS ? ms : (ms + 500) / 1000));
}

void rkv_run_persist(struct rkv_command *command)
{
    struct rkv_transaction_key *key = rkv_command_find(command, 1);
    bool done = key && key->expiry_ms;
    if (done)
        rkv_key_expire(&command->call->transaction, key, 0);
    rkv_reply_integer(command->out, done);
}
