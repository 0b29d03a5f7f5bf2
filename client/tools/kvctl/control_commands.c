/* config, slowlog and commands. In a cluster, each goes to every server of the map. */
#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "client/api/client.h"
#include "client/api/control.h"
#include "client/tools/kvctl/command.h"
#include "common/base/text.h"

#define SLOWLOG_LIMIT_DEFAULT 20
#define FIELDS_MAX 40

const char rkv_ctl_config_help[] =
    "  get [NAME...]        print these settings, or all that can change\n"
    "  set NAME VALUE...    change all of these or none, until the server's next start\n\n";

struct control_action {
    char words[RKV_CONTROL_BYTES_MAX];
    size_t bytes;
    bool overflowed;
    /* Turns the words of one line of the answer into what is shown. It may change them in place. */
    void (*dress)(char **fields, size_t *sizes, size_t count, char scratch[2][32]);
};

static void add_word(struct control_action *action, struct rkv_bytes word)
{
    action->overflowed |= word.size >= sizeof action->words - action->bytes;
    if (action->overflowed)
        return;
    rkv_copy(action->words + action->bytes, word);
    action->bytes += word.size;
    action->words[action->bytes++] = '\0';
}

/* `server` is NULL for the only one. */
static void print_line(struct rkv_ctl *ctl, const struct control_action *action, const char *server,
                       char *line)
{
    char *words[FIELDS_MAX], scratch[2][32];
    size_t sizes[FIELDS_MAX], count = 0;
    for (char *word; count < FIELDS_MAX && (word = strtok_r(line, " ", &line)); count++) {
        words[count] = word;
        sizes[count] = strlen(word);
    }
    if (action->dress)
        action->dress(words, sizes, count, scratch);
    struct rkv_bytes fields[1 + FIELDS_MAX] = {rkv_text_bytes(server ? server : "")};
    for (size_t i = 0; i < count; i++)
        fields[1 + i] = (struct rkv_bytes){words[i], sizes[i]};
    rkv_ctl_item(ctl, fields + !server, count + (server != NULL));
}

static enum rkv_status ask(struct rkv_ctl *ctl, const struct control_action *action,
                           struct rkv_client *client, const char *server)
{
    const char *answer;
    enum rkv_status status = rkv_ctl_check(
        ctl, rkv_control(client, (struct rkv_bytes){action->words, action->bytes}, &answer));
    if (status != RKV_OK)
        return status;
    char *text = strdup(answer), *rest = text;
    if (!text)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    if (server && !*text && strcmp(action->words, "config-set") == 0)
        rkv_ctl_named_item(ctl, server, "changed");
    for (char *line; (line = strtok_r(rest, "\n", &rest));)
        print_line(ctl, action, server, line);
    free(text);
    return RKV_OK;
}

static void ignore_warning(void *context, const char *message)
{
    (void)context, (void)message;
}

static enum rkv_status visit(struct rkv_ctl *ctl, const struct control_action *action,
                             const char *server)
{
    char url[RKV_SHARD_NAME_BYTES + 32];
    rkv_format(url, sizeof url, "%.*s://%s/alone", (int)strcspn(ctl->url, ":"), ctl->url, server);
    struct rkv_options options = ctl->connection;
    options.warn = ignore_warning; /* the first connection has given it */
    struct rkv_client *client = NULL;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_connect(url, &options, &client));
    if (status == RKV_OK)
        status = ask(ctl, action, client, server);
    rkv_close(client);
    return status;
}

/* One that is down does not keep the others from being asked, but a mistake in the words does. */
static enum rkv_status visit_all(struct rkv_ctl *ctl, const struct control_action *action,
                                 const struct rkv_map *map)
{
    enum rkv_status outcome = RKV_OK;
    struct rkv_error causes = {""};
    unsigned servers = 0, failures = 0;
    for (unsigned shard = 0; shard < map->count; shard++) {
        const struct rkv_replicas *replicas = &map->replicas[shard];
        for (unsigned copy = 0; copy <= replicas->count; copy++, servers++) {
            const char *name = copy ? replicas->servers[copy - 1].name : map->shards[shard].name;
            enum rkv_status status = visit(ctl, action, name);
            if (status == RKV_OK)
                continue;
            if (servers == 0 && (status == RKV_INVALID || status == RKV_UNSUPPORTED))
                return status;
            size_t used = strlen(causes.text);
            rkv_format(causes.text + used, sizeof causes.text - used, "%s%s: %s", used ? "; " : "",
                       name, ctl->error.text);
            outcome = status;
            failures++;
        }
    }
    return failures ? rkv_fail(&ctl->error, outcome, "%u of %u servers failed: %s", failures,
                               servers, causes.text)
                    : RKV_OK;
}

static enum rkv_status run(struct rkv_ctl *ctl, const struct control_action *action)
{
    const struct rkv_router *router = &ctl->client->router;
    if (action->overflowed)
        return rkv_fail(&ctl->error, RKV_INVALID, "the arguments are over %d bytes long",
                        RKV_CONTROL_BYTES_MAX);
    if (router->alone || !router->map)
        return ask(ctl, action, ctl->client, NULL);
    return visit_all(ctl, action, router->map);
}

enum rkv_status rkv_ctl_config(struct rkv_ctl *ctl)
{
    bool sets = rkv_word_is(ctl->operands[0], "set");
    if (sets ? ctl->operand_count < 3 || ctl->operand_count % 2 == 0
             : !rkv_word_is(ctl->operands[0], "get"))
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "usage: config get [NAME...], or config set NAME VALUE...");
    struct control_action action = {.bytes = 0};
    add_word(&action, rkv_text_bytes(sets ? "config-set" : "config-get"));
    for (size_t i = 1; i < ctl->operand_count; i++) {
        if (strlen(ctl->operands[i].text) != ctl->operands[i].size)
            return rkv_fail(&ctl->error, RKV_INVALID, "a setting cannot hold a zero byte");
        add_word(&action, rkv_word_bytes(ctl->operands[i]));
    }
    return run(ctl, &action);
}

/* Returns the length of the bytes, which replace their "x" and digits. */
static size_t decode(char *word)
{
    size_t size = 0;
    for (const char *at = word + 1; rkv_hex_digit(at[0]) >= 0 && rkv_hex_digit(at[1]) >= 0; at += 2)
        word[size++] = (char)(rkv_hex_digit(at[0]) << 4 | rkv_hex_digit(at[1]));
    return size;
}

static void dress_slow_request(char **fields, size_t *sizes, size_t count, char scratch[2][32])
{
    uint64_t unix_ms, duration_us;
    struct tm parts;
    if (count < 3 || !rkv_parse_count(fields[1], &unix_ms) ||
        !rkv_parse_count(fields[2], &duration_us) ||
        !gmtime_r(&(time_t){(time_t)(unix_ms / 1000)}, &parts))
        return;
    fields[1] = scratch[0];
    sizes[1] = strftime(scratch[0], sizeof scratch[0], "%FT%TZ", &parts);
    fields[2] = scratch[1];
    sizes[2] = rkv_format(scratch[1], sizeof scratch[1], "%.3fms", (double)duration_us / 1000);
    for (size_t i = 3; i < count; i++)
        sizes[i] = decode(fields[i]);
}

enum rkv_status rkv_ctl_slowlog(struct rkv_ctl *ctl)
{
    const struct rkv_option_value *limit = &ctl->options[RKV_CTL_LIMIT];
    struct control_action action = {.dress = dress_slow_request};
    if (ctl->operand_count && rkv_word_is(ctl->operands[0], "reset")) {
        add_word(&action, rkv_text_bytes("slowlog-reset"));
    } else if (!ctl->operand_count || rkv_word_is(ctl->operands[0], "get")) {
        struct rkv_number_text count =
            rkv_number_text(limit->given ? limit->number : SLOWLOG_LIMIT_DEFAULT);
        add_word(&action, rkv_text_bytes("slowlog-get"));
        add_word(&action, rkv_text_bytes(count.text));
    } else {
        return rkv_fail(&ctl->error, RKV_INVALID, "usage: slowlog [--limit N], or slowlog reset");
    }
    return run(ctl, &action);
}

enum rkv_status rkv_ctl_commands(struct rkv_ctl *ctl)
{
    struct control_action action = {.bytes = 0};
    add_word(&action, rkv_text_bytes("commands-get"));
    return run(ctl, &action);
}
