/* CLIENT: names, and looking at or ending the connections of every worker. */
#include <inttypes.h>
#include <stdlib.h>

#include "server/frontend/redis/commands/commands.h"

bool rkv_command_set_label(struct rkv_command *command, enum rkv_label label, struct rkv_bytes text)
{
    static const char *const names[] = {"Client names", "lib-name", "lib-ver"};
    struct rkv_resp_client *client = command->client;
    const char *letters = text.data;
    for (size_t i = 0; i < text.size; i++)
        if (letters[i] < '!' || letters[i] > '~') {
            rkv_reply_error(command->out,
                            "ERR %s cannot contain spaces, newlines or special characters.",
                            names[label]);
            return false;
        }
    if (text.size > RKV_RESP_LABEL_BYTES) {
        rkv_reply_error(command->out, "ERR %s cannot be over %d bytes long.", names[label],
                        RKV_RESP_LABEL_BYTES);
        return false;
    }
    char *copy = text.size ? strndup(letters, text.size) : NULL;
    client->out.failed |= text.size && !copy;
    rkv_lock(&client->base.context->mutex);
    free(client->labels[label]);
    client->labels[label] = copy;
    rkv_unlock(&client->base.context->mutex);
    return true;
}

void rkv_run_client_id(struct rkv_command *command)
{
    rkv_reply_integer(command->out, (int64_t)command->client->id);
}

void rkv_run_client_getname(struct rkv_command *command)
{
    const char *name = command->client->labels[RKV_LABEL_NAME];
    if (name)
        rkv_reply_text(command->out, name);
    else
        rkv_reply_null(command->out);
}

void rkv_run_client_setname(struct rkv_command *command)
{
    if (rkv_command_set_label(command, RKV_LABEL_NAME, command->words[2]))
        rkv_reply_ok(command->out);
}

void rkv_run_client_setinfo(struct rkv_command *command)
{
    bool is_name = rkv_word_is(command->words[2], "lib-name");
    if (!is_name && !rkv_word_is(command->words[2], "lib-ver"))
        rkv_reply_error(command->out, "ERR Unrecognized option '%.*s'",
                        RKV_QUOTED(command->words[2]));
    else if (rkv_command_set_label(command, is_name ? RKV_LABEL_LIBRARY : RKV_LABEL_VERSION,
                                   command->words[3]))
        rkv_reply_ok(command->out);
}

static const char *label_of(const struct rkv_resp_client *client, enum rkv_label label)
{
    return client->labels[label] ? client->labels[label] : "";
}

static void describe(const struct rkv_resp_client *client, unsigned database,
                     struct rkv_output *lines)
{
    rkv_output_print(lines,
                     "id=%" PRIu64 " addr=%s name=%s age=%" PRIu64
                     " flags=N db=%u sub=0 psub=0 user=default lib-name=%s lib-ver=%s\n",
                     client->id, client->address, label_of(client, RKV_LABEL_NAME),
                     (rkv_server_ms() - client->opened_ms) / 1000, database,
                     label_of(client, RKV_LABEL_LIBRARY), label_of(client, RKV_LABEL_VERSION));
}

void rkv_run_client_info(struct rkv_command *command)
{
    struct rkv_output lines = {0};
    describe(command->client, command->database, &lines);
    rkv_reply_lines(command->out, &lines);
}

/* What is not given matches every client. */
struct filter {
    int64_t id;
    const struct rkv_bytes *address;
    const struct rkv_resp_client *spared;
    bool nobody; /* of a type that no client here has */
};

/* Describes the matches in `lines`, or with none has them closed. Returns their number. */
static int64_t visit_clients(struct rkv_resp *resp, const struct filter *filter,
                             struct rkv_output *lines)
{
    int64_t matches = 0;
    for (unsigned i = 0; !filter->nobody && i < resp->service->worker_count; i++) {
        rkv_lock(&resp->service->contexts[i].mutex);
        RKV_LIST_EACH (node, &resp->service->contexts[i].connections[RKV_PORT_RESP]) {
            struct rkv_resp_client *client = RKV_CONTAINER(node, struct rkv_resp_client, base.node);
            if (client->killed || client->base.closed || client == filter->spared ||
                (filter->id && client->id != (uint64_t)filter->id) ||
                (filter->address && !rkv_bytes_equal(*filter->address, rkv_word(client->address))))
                continue;
            matches++;
            if (lines)
                describe(client, client->database, lines);
            else
                client->killed = true;
        }
        rkv_unlock(&resp->service->contexts[i].mutex);
    }
    return matches;
}

static bool read_filter(struct rkv_command *command, struct filter *filter)
{
    bool ok = command->count % 2 == 0;
    for (size_t i = 2; ok && i < command->count; i += 2) {
        struct rkv_bytes name = command->words[i], value = command->words[i + 1];
        if (rkv_word_is(name, "id"))
            ok = rkv_parse_integer(value, &filter->id) && filter->id > 0;
        else if (rkv_word_is(name, "addr"))
            filter->address = &command->words[i + 1];
        else if (rkv_word_is(name, "type"))
            filter->nobody = !rkv_word_is(value, "normal");
        else if (rkv_word_is(name, "skipme") && rkv_word_is(value, "no"))
            filter->spared = NULL;
        else
            ok = rkv_word_is(name, "skipme") && rkv_word_is(value, "yes");
    }
    if (!ok)
        rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
    return ok;
}

void rkv_run_client_list(struct rkv_command *command)
{
    struct filter filter = {0};
    struct rkv_output lines = {0};
    if (!read_filter(command, &filter))
        return;
    visit_clients(command->client->resp, &filter, &lines);
    rkv_reply_lines(command->out, &lines);
}

void rkv_run_client_kill(struct rkv_command *command)
{
    struct rkv_resp *resp = command->client->resp;
    struct filter filter = {.spared = command->client};
    if (command->count > 3) {
        if (read_filter(command, &filter))
            rkv_reply_integer(command->out, visit_clients(resp, &filter, NULL));
    } else if (visit_clients(resp, &(struct filter){.address = &command->words[2]}, NULL)) {
        rkv_reply_ok(command->out);
    } else {
        rkv_reply_error(command->out, "ERR No such client");
    }
}
