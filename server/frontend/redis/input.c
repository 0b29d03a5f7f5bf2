#include "server/frontend/redis/input.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/link/protocols.h"
#include "server/frontend/redis/databases.h"
#include "server/frontend/redis/dispatch.h"
#include "server/runtime/report.h"

#define BATCH_COMMANDS 8 /* whose keys are prefetched together; more made SET slower */
#define BATCH_WORDS 256

/* What one turn may cost, so that a busy client delays the others little. */
#define TURN_COMMANDS 1024
#define TURN_REPLY_BYTES (512 * RKV_KIB)

/* Refusals are written only as fast as they are read. */
#define REFUSAL_BYTES_MAX (64 * RKV_KIB)

static size_t unread(const struct rkv_input *in)
{
    return in->end - in->start;
}

static bool is_borrowed(const struct rkv_input *in)
{
    return !in->capacity;
}

static void drop_buffer(struct rkv_input *in)
{
    if (!is_borrowed(in))
        free(in->data);
    in->data = NULL;
    in->start = in->end = in->capacity = 0;
}

static void drop_upload(struct rkv_input *in)
{
    if (in->upload)
        rkv_resp_call_close(in->upload);
    in->upload = NULL;
    in->upload_bytes_left = 0;
}

void rkv_input_release(struct rkv_resp_client *client)
{
    drop_buffer(&client->in);
    drop_upload(&client->in);
    rkv_output_clear(&client->in.ahead);
    client->in.starved = true;
}

static void refuse(struct rkv_resp_client *client, const char *why)
{
    rkv_client_fail_protocol(client, why);
    rkv_reply_error(rkv_client_output(client), "ERR Protocol error: %s", why);
}

static void refuse_size(struct rkv_resp_client *client)
{
    struct rkv_error why;
    rkv_fail(&why, RKV_TOO_LARGE,
             "the request is over %s; only the value of a SET outside MULTI is exempt",
             client->access == RKV_ACCESS_NONE
                 ? "what a client may send before AUTH"
                 : rkv_resp_request_limit(&client->resp->memory).text);
    refuse(client, why.text);
}

/* Returns how much may be read at `end`; 0 after a refusal. */
static size_t make_room(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    size_t left = unread(in);
    if (left <= RKV_RESP_READ_BYTES * 5 / 8) {
        if (!rkv_receive_buffer(client))
            return 0;
        if (left)
            memcpy(client->buffers->input, in->data + in->start, left);
        drop_buffer(in);
        in->data = client->buffers->input;
        in->end = left;
        return RKV_RESP_READ_BYTES - left;
    }
    if (in->end == in->capacity && in->start) {
        memmove(in->data, in->data + in->start, left);
        in->start = 0;
        in->end = left;
    }
    if (in->end == left && in->capacity - left < left / 2) {
        size_t capacity = rkv_min(2 * left, rkv_client_allowance(client));
        uint8_t *data = capacity > in->capacity ? realloc(in->data, capacity) : NULL;
        if (data) {
            in->data = data;
            in->capacity = capacity;
        }
    }
    if (in->end == in->capacity)
        refuse_size(client);
    return rkv_min(in->capacity - in->end, 4 * RKV_RESP_READ_BYTES);
}

/* If its first bytes show that it has come to the wrong port, it has been told so on return. */
static bool speaks_redis(struct rkv_resp_client *client, struct rkv_bytes first)
{
    struct rkv_error why;
    client->in.begun = true;
    if ((client->tls ? rkv_tls_check_protocol(client->tls, first, &why)
                     : rkv_protocol_check(client->fd, RKV_SPEAKS_REDIS, first, &why)) == RKV_OK)
        return true;
    rkv_client_fail_protocol(client, why.text);
    return false;
}

static void receive(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    size_t room = make_room(client);
    size_t got = room ? rkv_receive(client, in->data + in->end, room) : 0;
    if (got && !in->begun && !speaks_redis(client, (struct rkv_bytes){in->data + in->end, got}))
        return;
    in->end += got;
    in->starved = !got;
}

static void keep_leftover(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    size_t left = unread(in);
    if (left && !is_borrowed(in))
        return;
    uint8_t *own = left ? malloc(left) : NULL;
    if (own)
        memcpy(own, in->data + in->start, left);
    client->out.failed |= left && !own;
    drop_buffer(in);
    in->data = own;
    in->end = in->capacity = own ? left : 0;
}

/* For a command that may not line up behind the blocker. It is parsed again in its turn. */
static void hold_back(struct rkv_resp_client *client)
{
    client->in.parser = (struct rkv_parser){0};
    client->takes_long_sets = false;
}

/* ---- A long value, which goes from the socket to the arena and leaves the command without it */

static void offer_upload(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    struct rkv_bytes words[3];
    bool uploads = false;
    if (in->parser.done && in->parser.done <= RKV_COUNT(words) && !in->upload) {
        rkv_parser_split(&in->parser, in->data + in->start, words);
        uploads = rkv_resp_may_upload(client, words, in->parser.done);
    }
    if (!uploads && client->blocker && !in->upload) {
        hold_back(client);
        return;
    }
    if (!uploads) {
        if (in->parser.position + in->parser.bulk_bytes > rkv_client_allowance(client))
            refuse_size(client);
        return;
    }
    struct rkv_stored_key space;
    struct rkv_bytes key = rkv_client_stored_key(client, words[1], &space);
    in->upload = rkv_resp_call_open(client, RKV_REQUEST_PUT, key);
    if (!in->upload)
        return;
    /* The command will say what is wrong with the key. */
    in->upload->transaction.request.status = key.size ? RKV_OK : RKV_INVALID;
    in->upload_bytes_left = in->upload->upload_bytes = in->parser.bulk_bytes;
    rkv_parser_omit(&in->parser);
}

/* After a failure the rest is dropped, and the command reports it. */
static void feed_upload(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    struct rkv_request *request = &in->upload->transaction.request;
    uint8_t *at = in->data + in->start + in->parser.position;
    size_t available = unread(in) - in->parser.position;
    struct rkv_bytes piece = {at, rkv_min(available, in->upload_bytes_left)};
    size_t taken = piece.size;
    enum rkv_status status = request->status;
    if (status == RKV_OK && !request->pin)
        status = rkv_upload_begin(request, in->upload_bytes_left);
    if (status == RKV_OK)
        status = rkv_upload_add(request, &piece);
    if (status == RKV_BUSY && request->status == RKV_OK && !rkv_resp_call_gives_up(in->upload)) {
        client->parking = true;
        taken -= piece.size;
    } else if (status != RKV_OK) {
        request->status = status;
        rkv_pin_release(request->pin);
        request->pin = NULL;
    } else {
        in->upload->busy_since_tick = 0;
    }
    /* Whichever side of the hole is shorter closes it. */
    if (in->parser.position < available - taken) {
        memmove(in->data + in->start + taken, in->data + in->start, in->parser.position);
        in->start += taken;
    } else {
        memmove(at, at + taken, available - taken);
        in->end -= taken;
    }
    in->upload_bytes_left -= taken;
    in->starved = in->upload_bytes_left && !client->parking;
}

/* ---- Commands */

static void run_command(struct rkv_resp_client *client, const struct rkv_bytes *words, size_t count)
{
    struct rkv_command command = {
        .client = client, .words = words, .count = count, .call = client->in.upload};
    client->in.upload = NULL;
    if (count)
        rkv_resp_dispatch(&command);
}

static void run_parsed(struct rkv_resp_client *client, bool is_line)
{
    struct rkv_input *in = &client->in;
    struct rkv_bytes few[BATCH_WORDS], *words = few;
    size_t count = is_line ? in->parser.position / 2 + 1 : in->parser.count;
    if (count > RKV_COUNT(few) && !(words = malloc(count * sizeof *words))) {
        client->out.failed = true;
        return;
    }
    if (!is_line)
        rkv_parser_split(&in->parser, in->data + in->start, words);
    if (!is_line || rkv_split_line(in->data + in->start, in->parser.position, words, &count))
        run_command(client, words, count);
    else
        refuse(client, "unbalanced quotes in request");
    in->start += in->parser.position;
    in->parser = (struct rkv_parser){0};
    if (words != few)
        free(words);
}

/* Any command, however it arrives. */
static void run_one(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    char why[64];
    enum rkv_parsed parsed =
        rkv_parse(&in->parser, (struct rkv_bytes){in->data + in->start, unread(in)},
                  client->access == RKV_ACCESS_NONE, NULL, 0);
    if (client->blocker && !in->upload && parsed != RKV_PARSED_LONG && parsed != RKV_PARSED_PART) {
        hold_back(client);
    } else if (parsed == RKV_PARSED_COMMAND || parsed == RKV_PARSED_LINE) {
        run_parsed(client, parsed == RKV_PARSED_LINE);
    } else if (parsed == RKV_PARSED_LONG) {
        offer_upload(client);
    } else if (parsed == RKV_PARSED_PART) {
        in->starved = true;
    } else if (in->parser.unexpected) {
        rkv_format(why, sizeof why, "%s '%c'", in->parser.error, in->parser.unexpected);
        refuse(client, why);
    } else {
        refuse(client, in->parser.error);
    }
}

/* Of a word that may well be a key; 0 if it can be none. */
static uint64_t stored_hash(const struct rkv_resp_client *client, struct rkv_bytes word)
{
    struct rkv_stored_key space;
    struct rkv_bytes key = rkv_client_stored_key(client, word, &space);
    return key.size ? rkv_engine_hash(client->base.context->engine, key) : 0;
}

/* Short commands that are all there, with their keys' memory fetched side by side. Returns how many
 * it ran. */
static size_t run_batch(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    struct rkv_engine *engine = client->base.context->engine;
    struct rkv_bytes words[BATCH_WORDS];
    uint64_t hashes[BATCH_COMMANDS];
    struct {
        size_t end, words;
    } found[BATCH_COMMANDS];
    size_t count = 0, used = 0;
    bool prefixed = client->database;
    for (size_t at = in->start; count < BATCH_COMMANDS && at < in->end; count++) {
        struct rkv_parser parser = {0};
        if (rkv_parse(&parser, (struct rkv_bytes){in->data + at, in->end - at}, false, words + used,
                      BATCH_WORDS - used) != RKV_PARSED_COMMAND ||
            !parser.count || parser.count > BATCH_WORDS - used)
            break;
        size_t key = parser.count > 3 && rkv_word_is(words[used], "evalsha") ? 3 : 1;
        hashes[count] = parser.count < 2 || words[used + key].size > RKV_KEY_BYTES_MAX ? 0
                        : prefixed ? stored_hash(client, words[used + key])
                                   : rkv_engine_hash(engine, words[used + key]);
        at += parser.position;
        used += parser.count;
        found[count].end = at;
        found[count].words = parser.count;
    }
    if (count > 1)
        rkv_engine_prefetch(engine, hashes, count);
    size_t ran = 0;
    for (used = 0; ran < count && (!ran || (!client->blocker && rkv_client_may_run(client)));
         ran++) {
        struct rkv_command command = {.client = client,
                                      .words = words + used,
                                      .count = found[ran].words,
                                      .hash = prefixed ? 0 : hashes[ran]};
        used += command.count;
        in->start = found[ran].end;
        rkv_resp_dispatch(&command);
    }
    return ran;
}

static void run_commands(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    uint64_t reply_bytes_max = client->out.bytes + TURN_REPLY_BYTES;
    for (size_t commands = 0; !in->starved && !client->out.failed && commands < TURN_COMMANDS &&
                              client->out.bytes < reply_bytes_max && rkv_client_may_run(client);) {
        bool plain = !in->parser.position && client->access != RKV_ACCESS_NONE && !client->blocker;
        size_t ran = plain ? run_batch(client) : 0;
        if (in->upload_bytes_left)
            feed_upload(client);
        else if (!ran)
            run_one(client);
        commands += ran ? ran : 1;
        in->starved |= !unread(in);
    }
}

/* ---- The rest of a pipeline that there is no memory for. A client library shows an error in
 * place of a reply, but would hide one that is followed by too few replies. */

static void describe_refusal(const struct rkv_resp_client *client, struct rkv_error *why)
{
    if (client->in.refusal == RKV_REFUSAL_SCARCE)
        rkv_fail(why, RKV_BUSY, "the unread pipeline holds memory that other clients need");
    else
        rkv_fail(why, RKV_TOO_LARGE, "the unread pipeline is over %s",
                 rkv_size_text(client->resp->memory.pipeline_bytes_max).text);
}

void rkv_input_refuse_rest(struct rkv_resp_client *client, enum rkv_refusal refusal)
{
    struct rkv_input *in = &client->in;
    struct rkv_error why;
    in->refusal = refusal;
    describe_refusal(client, &why);
    rkv_report(RKV_WARNING, "closing redis://%s: %s (raise --resp-memory)", client->address,
               why.text);
    in->parser.bulk_bytes += (uint32_t)in->upload_bytes_left;
    drop_upload(in);
    client->stalled_ticks = 0;
}

static bool is_blank(const uint8_t *line, size_t size)
{
    while (size && isspace(line[size - 1]))
        size--;
    return !size;
}

static void count_refused(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    while (!in->starved) {
        uint8_t *data = in->data + in->start;
        enum rkv_parsed parsed =
            rkv_parse(&in->parser, (struct rkv_bytes){data, unread(in)}, false, NULL, 0);
        if (parsed == RKV_PARSED_COMMAND || parsed == RKV_PARSED_LINE) {
            in->refused_commands += parsed == RKV_PARSED_LINE ? !is_blank(data, in->parser.position)
                                                              : in->parser.count > 0;
            in->start += in->parser.position;
            in->parser = (struct rkv_parser){0};
        } else if (parsed == RKV_PARSED_PART) {
            in->start += rkv_parser_skip(&in->parser, data, unread(in));
            in->starved = true;
        } else if (parsed == RKV_PARSED_ERROR) {
            in->starved = client->leaving = true;
        }
    }
}

static bool may_write_refusal(const struct rkv_resp_client *client)
{
    return client->in.refused_commands && !client->call_count &&
           client->out.bytes < REFUSAL_BYTES_MAX && !client->out.failed && !client->shut;
}

/* A client that has read every reply has sent its whole pipeline. */
static bool has_read_refusals(const struct rkv_resp_client *client)
{
    const struct rkv_input *in = &client->in;
    return in->refusal && !client->leaving && !in->refused_commands && !client->out.bytes &&
           !client->call_count && !unread(in) && !in->ahead.bytes && !in->readable;
}

static void write_refusals(struct rkv_resp_client *client)
{
    struct rkv_error why;
    describe_refusal(client, &why);
    for (; may_write_refusal(client); client->in.refused_commands--)
        rkv_reply_error(&client->out,
                        "ERR this command was not run: %s; send fewer commands before reading, or "
                        "raise --resp-memory",
                        why.text);
    client->out.has_error = false; /* they are no command's */
    client->leaving |= has_read_refusals(client);
}

/* ---- A turn */

void rkv_input_run(struct rkv_resp_client *client)
{
    struct rkv_input *in = &client->in;
    enum rkv_read_plan reading = rkv_receive_plan(client);
    if (reading == RKV_READ_COMMANDS)
        receive(client);
    else if (reading == RKV_READ_AHEAD || reading == RKV_READ_AND_DROP)
        rkv_receive_ahead(client);
    else if (reading == RKV_READ_TOO_MUCH)
        rkv_input_refuse_rest(client, RKV_REFUSAL_TOO_LONG);
    if (in->refusal) {
        count_refused(client);
        write_refusals(client);
    } else {
        run_commands(client);
    }
    client->leaving |= in->ended && in->starved && !in->ahead.bytes && !in->refused_commands;
    if (client->leaving)
        rkv_input_release(client);
    else
        keep_leftover(client);
}

bool rkv_input_has_work(const struct rkv_resp_client *client)
{
    if (client->in.refusal)
        return may_write_refusal(client) || has_read_refusals(client);
    return !client->in.starved && rkv_client_may_run(client);
}
