/* Commands about the connection itself. */
#include "common/base/clock.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/frontend/redis/databases.h"
#include "server/runtime/report.h"

/* There is one user, "default". With no secret it takes any password, as in Redis. */
static bool authenticate(struct rkv_command *command, struct rkv_bytes user,
                         struct rkv_bytes password)
{
    struct rkv_resp_client *client = command->client;
    enum rkv_access access = RKV_ACCESS_NONE;
    if (rkv_bytes_equal(user, rkv_word("default")))
        access = rkv_authenticator_check_password(client->base.service->authenticator, password);
    if (access != RKV_ACCESS_NONE) {
        client->access = access;
        return true;
    }
    rkv_report(RKV_WARNING, "redis://%s gave a wrong user or secret", client->address);
    rkv_reply_error(command->out, "WRONGPASS invalid username-password pair or user is disabled.");
    return false;
}

void rkv_run_auth(struct rkv_command *command)
{
    const struct rkv_bytes *words = command->words;
    if (command->count > 3)
        rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
    else if (command->count == 2 &&
             rkv_first_access(command->client->base.service) == RKV_ACCESS_WRITE)
        rkv_reply_error(command->out,
                        "ERR AUTH <password> called without any password configured for the "
                        "default user. Are you sure your configuration is correct?");
    else if (authenticate(command, command->count == 3 ? words[1] : rkv_word("default"),
                          words[command->count - 1]))
        rkv_reply_ok(command->out);
}

static bool apply_hello_options(struct rkv_command *command)
{
    const struct rkv_bytes *words = command->words;
    size_t user = 0, name = 0;
    for (size_t i = 2; i < command->count; i += 2) {
        if (rkv_word_is(words[i], "auth") && i + 2 < command->count) {
            user = ++i;
        } else if (rkv_word_is(words[i], "setname") && i + 1 < command->count) {
            name = i + 1;
        } else {
            rkv_reply_error(command->out, "ERR Syntax error in HELLO option '%.*s'",
                            RKV_QUOTED(words[i]));
            return false;
        }
    }
    if (user && !authenticate(command, words[user], words[user + 1]))
        return false;
    if (command->client->access != RKV_ACCESS_NONE)
        return !name || rkv_command_set_label(command, RKV_LABEL_NAME, words[name]);
    rkv_reply_error(command->out,
                    "NOAUTH HELLO must be called with the client already authenticated, otherwise "
                    "the HELLO AUTH <user> <pass> option can be used to authenticate the client "
                    "and select the RESP protocol version at the same time");
    return false;
}

void rkv_run_hello(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_output *out = command->out;
    int64_t version = out->resp3 ? 3 : 2;
    if (command->count > 1 && !rkv_parse_integer(command->words[1], &version)) {
        rkv_reply_error(out, "ERR Protocol version is not an integer or out of range");
        return;
    }
    if (version != 2 && version != 3) {
        rkv_reply_error(out, "NOPROTO unsupported protocol version");
        return;
    }
    if (!apply_hello_options(command))
        return;
    client->resp3 = out->resp3 = version == 3;
    rkv_reply_map(out, 7);
    rkv_reply_text(out, "server");
    rkv_reply_text(out, "redis");
    rkv_reply_text(out, "version");
    rkv_reply_text(out, RKV_REDIS_VERSION);
    rkv_reply_text(out, "proto");
    rkv_reply_integer(out, version);
    rkv_reply_text(out, "id");
    rkv_reply_integer(out, (int64_t)client->id);
    rkv_reply_text(out, "mode");
    rkv_reply_text(out, rkv_redis_mode(client->base.service));
    rkv_reply_text(out, "role");
    rkv_reply_text(out, rkv_route_is_replica(client->base.service, &(struct rkv_shard){0})
                            ? "replica"
                            : "master");
    rkv_reply_text(out, "modules");
    rkv_reply_array(out, 0);
}

void rkv_run_echo(struct rkv_command *command)
{
    rkv_reply_bulk(command->out, command->words[1]);
}

void rkv_run_ping(struct rkv_command *command)
{
    struct rkv_error why;
    if (command->count > 2)
        rkv_command_fail_arity(command);
    else if (rkv_route_check_cluster(command->client->base.service, &why) != RKV_OK)
        rkv_reply_error(command->out, "CLUSTERDOWN %s", why.text);
    else if (command->count == 2)
        rkv_run_echo(command);
    else
        rkv_reply_raw(command->out, rkv_word("+PONG\r\n"));
}

void rkv_run_quit(struct rkv_command *command)
{
    rkv_reply_ok(command->out);
    command->client->leaving = true;
}

void rkv_run_reset(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    rkv_multi_discard(client);
    rkv_command_set_label(command, RKV_LABEL_NAME, rkv_word(""));
    rkv_client_select(client, 0);
    client->resp3 = client->knows_slots = client->allows_stale = false;
    client->access = rkv_first_access(client->base.service);
    rkv_reply_status(command->out, "RESET");
}

void rkv_run_select(struct rkv_command *command)
{
    if (!rkv_command_read_database(command, 1, &command->database))
        return;
    /* A transaction may yet fail. Its later commands have their keys already. */
    if (command->call) {
        command->call->selects = true;
        command->call->database = command->database;
    } else {
        rkv_client_select(command->client, command->database);
    }
    rkv_reply_ok(command->out);
}

void rkv_run_time(struct rkv_command *command)
{
    uint64_t ns = rkv_clock_ns(CLOCK_REALTIME);
    const uint64_t parts[] = {ns / RKV_NS_PER_S, ns % RKV_NS_PER_S / RKV_NS_PER_US};
    char digits[RKV_INTEGER_BYTES];
    rkv_reply_array(command->out, RKV_COUNT(parts));
    for (size_t i = 0; i < RKV_COUNT(parts); i++)
        rkv_reply_bulk(command->out,
                       (struct rkv_bytes){digits, rkv_format_integer((int64_t)parts[i], digits)});
}
