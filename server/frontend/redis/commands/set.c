/* SET and its older spellings, and GETEX, which shares its options. */
#include <stdlib.h>

#include "server/frontend/redis/commands/commands.h"

enum set_option {
    NX = 1 << 0,
    XX = 1 << 1,
    GET = 1 << 2,
    KEEPTTL = 1 << 3,
    PERSIST = 1 << 4,
    EX = 1 << 5,
    PX = 1 << 6,
    EXAT = 1 << 7,
    PXAT = 1 << 8,
};

#define TIMES (EX | PX | EXAT | PXAT)
#define LIFETIMES (TIMES | KEEPTTL | PERSIST)

struct options {
    unsigned given;
    size_t time_index;
};

static bool read_options(const struct rkv_command *command, size_t first, unsigned allowed,
                         struct options *options)
{
    static const char *const names[] = {"nx", "xx", "get",  "keepttl", "persist",
                                        "ex", "px", "exat", "pxat"};
    for (size_t i = first; i < command->count; i++) {
        unsigned option = 0;
        for (unsigned bit = 0; !option && bit < RKV_COUNT(names); bit++)
            option = rkv_word_is(command->words[i], names[bit]) ? 1U << bit : 0;
        unsigned rivals = option & LIFETIMES ? LIFETIMES : option & (NX | XX) ? NX | XX : 0;
        if (!(option & allowed) || (options->given & rivals & ~option))
            return false;
        options->given |= option;
        if (option & TIMES)
            options->time_index = ++i;
    }
    return options->time_index < command->count;
}

/* SETNX, SETEX and PSETEX take no options, and each stands for one. */
static bool read_set(const struct rkv_command *command, struct options *options)
{
    unsigned flags = command->spec->flags;
    *options = (struct options){0};
    if (flags & RKV_COMMAND_IF_NEW)
        options->given = NX;
    else if (flags & RKV_COMMAND_TTL_FIRST)
        *options = (struct options){.given = flags & RKV_COMMAND_MS ? PX : EX, .time_index = 2};
    return options->given || read_options(command, 3, ~(unsigned)PERSIST, options);
}

enum rkv_need rkv_need_of_set(const struct rkv_command *command, size_t index)
{
    (void)index;
    struct options options;
    if (command->count == 3)
        return RKV_NEED_NOTHING;
    return read_set(command, &options) && (options.given & GET) ? RKV_NEED_VALUE : RKV_NEED_STATE;
}

static bool read_expiry(struct rkv_command *command, const struct options *options,
                        uint64_t *expiry_ms)
{
    int64_t time = 0;
    *expiry_ms = 0;
    if (!(options->given & TIMES))
        return true;
    if (!rkv_command_integer(command, options->time_index, &time))
        return false;
    if (time <= 0) {
        rkv_reply_error(command->out, RKV_BAD_EXPIRY, command->spec->name);
        return false;
    }
    unsigned flags = (options->given & (PX | PXAT) ? RKV_COMMAND_MS : 0U) |
                     (options->given & (EXAT | PXAT) ? RKV_COMMAND_ABSOLUTE : 0U);
    if (!rkv_command_expiry(command, flags, rkv_command_now_ms(command), &time))
        return false;
    *expiry_ms = (uint64_t)time;
    return true;
}

static bool read_all(struct rkv_command *command, struct options *options, uint64_t *expiry_ms)
{
    if (read_set(command, options))
        return read_expiry(command, options, expiry_ms);
    rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
    return false;
}

static void reply(struct rkv_output *out, bool counts, bool done)
{
    if (counts)
        rkv_reply_integer(out, done);
    else if (done)
        rkv_reply_ok(out);
    else
        rkv_reply_null(out);
}

void rkv_run_set(struct rkv_command *command)
{
    struct options options;
    uint64_t expiry_ms;
    if (!read_all(command, &options, &expiry_ms))
        return;
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    if ((options.given & GET) && !rkv_command_expects(command, key, RKV_TYPE_STRING))
        return;
    bool done = !(options.given & (key->exists ? NX : XX));
    if (options.given & GET)
        rkv_command_reply_value(command, key->exists ? key : NULL);
    else
        reply(command->out, command->spec->flags & RKV_COMMAND_IF_NEW, done);
    if (!done)
        return;
    struct rkv_bytes word = command->words[rkv_spec_value_index(command->spec)];
    struct rkv_value value = {.size = word.size, .bytes = word.data};
    key->upload = command->call->upload;
    if (key->upload)
        value = (struct rkv_value){.size = command->call->upload_bytes, .pin = key->upload};
    rkv_key_set(key, value, key->expiry_ms);
    if (!(options.given & KEEPTTL))
        rkv_key_expire(&command->call->transaction, key, expiry_ms);
}

static void answer_set(struct rkv_resp_call *call, struct rkv_output *out)
{
    reply(out, false, call->transaction.request.status == RKV_OK);
}

static void answer_setnx(struct rkv_resp_call *call, struct rkv_output *out)
{
    reply(out, true, call->transaction.request.status == RKV_OK);
}

/* The value lies in the client's input, and is copied only if the put has to wait for its place. */
static enum rkv_step step_put(struct rkv_resp_call *call)
{
    struct rkv_request *request = &call->transaction.request;
    enum rkv_step step =
        rkv_resp_call_awaits_slot(call) ? RKV_STEP_BUSY : rkv_request_step(request);
    if (step == RKV_STEP_DONE || step == RKV_STEP_ORDERED || call->memory || !request->value.size)
        return step;
    call->memory = malloc(request->value.size);
    call->release = free;
    if (call->memory)
        rkv_copy(call->memory, request->value);
    else
        call->client->out.failed = call->client->leaving = true; /* so it is never stepped again */
    request->value.data = call->memory;
    return step;
}

bool rkv_quick_set(struct rkv_command *command)
{
    struct rkv_resp_call *call = command->call;
    struct options options;
    uint64_t expiry_ms;
    if ((!rkv_key_fits(command->words[1]) && !rkv_command_keys_fit(command)) ||
        !read_all(command, &options, &expiry_ms))
        return true;
    if (call && call->transaction.request.status != RKV_OK) {
        command->call = NULL;
        rkv_resp_call_fail(call, call->transaction.request.status);
        return true;
    }
    if (options.given & GET) {
        rkv_transact_command(command, call ? call->transaction.request.pin : NULL);
        return true;
    }
    command->call = NULL;
    if (!call && !(call = rkv_resp_call_open(command->client, RKV_REQUEST_PUT, command->words[1])))
        return true;
    struct rkv_request *request = &call->transaction.request;
    request->value = command->words[rkv_spec_value_index(command->spec)];
    request->expiry_ms = expiry_ms;
    request->flags = (options.given & NX ? RKV_IF_ABSENT : 0U) |
                     (options.given & XX ? RKV_IF_PRESENT : 0U) |
                     (options.given & KEEPTTL ? RKV_KEEP_TTL : 0U);
    call->step = step_put;
    call->answer = command->spec->flags & RKV_COMMAND_IF_NEW ? answer_setnx : answer_set;
    rkv_resp_call_start(call);
    return true;
}

void rkv_run_getex(struct rkv_command *command)
{
    struct options options = {0};
    uint64_t expiry_ms = 0;
    if (!read_options(command, 2, TIMES | PERSIST, &options)) {
        rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
        return;
    }
    struct rkv_transaction_key *key = rkv_command_find(command, 1);
    if (key && (!rkv_command_expects(command, key, RKV_TYPE_STRING) ||
                !read_expiry(command, &options, &expiry_ms)))
        return;
    rkv_command_reply_value(command, key);
    if (key && (expiry_ms || (options.given && key->expiry_ms)))
        rkv_key_expire(&command->call->transaction, key, expiry_ms);
}
