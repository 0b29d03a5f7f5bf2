/* SLOWLOG, and the part of CONFIG that is about the settings that change at once. */
#include <inttypes.h>
#include <strings.h>

#include "common/base/text.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/frontend/tuning.h"

#define SLOWLOG_COUNT_DEFAULT 10

/* ---- SLOWLOG */

static void reply_slow_request(void *out, const struct rkv_slow_request *entry)
{
    rkv_reply_array(out, 6);
    rkv_reply_integer(out, (int64_t)entry->id);
    rkv_reply_integer(out, (int64_t)(entry->unix_ms / 1000));
    rkv_reply_integer(out, (int64_t)(entry->duration_ns / RKV_NS_PER_US));
    rkv_reply_array(out, entry->count);
    for (size_t i = 0; i < entry->count; i++)
        rkv_reply_bulk(out, entry->words[i]);
    rkv_reply_text(out, entry->peer);
    rkv_reply_text(out, entry->client_name);
}

void rkv_run_slowlog_get(struct rkv_command *command)
{
    int64_t wanted = SLOWLOG_COUNT_DEFAULT;
    if (command->count > 3) {
        rkv_reply_error(command->out,
                        "ERR unknown subcommand or wrong number of arguments for "
                        "'%.*s'. Try SLOWLOG HELP.",
                        RKV_QUOTED(command->words[1]));
        return;
    }
    if (command->count == 3 && (!rkv_parse_integer(command->words[2], &wanted) || wanted < -1)) {
        rkv_reply_error(command->out, "ERR count should be greater than or equal to -1");
        return;
    }
    struct rkv_output entries = {0};
    rkv_reply_array(command->out, rkv_slowlog_visit(command->client->base.service->slowlog,
                                                    wanted < 0 ? SIZE_MAX : (size_t)wanted,
                                                    reply_slow_request, &entries));
    rkv_output_take(command->out, &entries);
}

void rkv_run_slowlog_len(struct rkv_command *command)
{
    struct rkv_slowlog *log = command->client->base.service->slowlog;
    rkv_reply_integer(command->out, (int64_t)rkv_slowlog_visit(log, SIZE_MAX, NULL, NULL));
}

void rkv_run_slowlog_reset(struct rkv_command *command)
{
    rkv_slowlog_reset(command->client->base.service->slowlog);
    rkv_reply_ok(command->out);
}

/* ---- CONFIG */

static const struct alias {
    const char *redis, *own;
} aliases[] = {
    {"loglevel", "log-level"},
    {"maxclients", "max-connections"},
    {"slowlog-log-slower-than", "slowlog-us"},
    {"slowlog-max-len", "slowlog-entries"},
};

static void use_own_words(struct rkv_tuning_change *change)
{
    for (size_t i = 0; i < RKV_COUNT(aliases); i++)
        if (strcasecmp(change->name, aliases[i].redis) == 0)
            rkv_format(change->name, sizeof change->name, "%s", aliases[i].own);
    if (strcmp(change->name, "log-level") == 0 &&
        (strcasecmp(change->value, "notice") == 0 || strcasecmp(change->value, "verbose") == 0))
        rkv_format(change->value, sizeof change->value, "info");
    if (strcmp(change->name, "slowlog-us") == 0 && strcmp(change->value, "-1") == 0)
        rkv_format(change->value, sizeof change->value, "%" PRIu64, RKV_SLOWLOG_US_MAX);
}

static void reply_pair(struct rkv_output *pairs, const char *name, const struct rkv_tuned *setting,
                       bool as_redis)
{
    char digits[RKV_INTEGER_BYTES + 1];
    rkv_format(digits, sizeof digits, "%" PRIu64, setting->number);
    const char *text = setting->is_number ? digits : setting->text;
    if (as_redis && strcmp(text, "info") == 0)
        text = "notice";
    if (as_redis && strcmp(setting->name, "slowlog-us") == 0 &&
        setting->number == RKV_SLOWLOG_US_MAX)
        text = "-1";
    rkv_reply_text(pairs, name);
    rkv_reply_text(pairs, text);
}

size_t rkv_reply_live_settings(const struct rkv_command *command,
                               bool (*wanted)(const struct rkv_command *command, const char *name),
                               struct rkv_output *pairs)
{
    size_t count = 0;
    struct rkv_tuned setting;
    for (size_t i = 0; rkv_tuning_get(command->client->base.service->tuning, i, &setting); i++) {
        for (const struct alias *alias = aliases; alias < aliases + RKV_COUNT(aliases); alias++) {
            if (strcmp(alias->own, setting.name) == 0 && wanted(command, alias->redis)) {
                reply_pair(pairs, alias->redis, &setting, true);
                count++;
            }
        }
        if (wanted(command, setting.name)) {
            reply_pair(pairs, setting.name, &setting, false);
            count++;
        }
    }
    return count;
}

void rkv_run_config_set(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_tuning_change changes[RKV_TUNING_CHANGES_MAX];
    size_t count = command->count / 2 - 1;
    if (command->count % 2 || count > RKV_COUNT(changes)) {
        rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
        return;
    }
    struct rkv_error error;
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < count; i++) {
        const struct rkv_bytes *pair = command->words + 2 + 2 * i;
        status = rkv_tuning_change_of(pair[0], pair[1], &changes[i], &error);
        if (status == RKV_OK)
            use_own_words(&changes[i]);
    }
    char peer[sizeof "redis://" + sizeof client->address];
    rkv_format(peer, sizeof peer, "redis://%s", client->address);
    if (status == RKV_OK)
        status = rkv_tuning_set(client->base.service->tuning, changes, count, peer, &error);
    if (status == RKV_OK)
        rkv_reply_ok(command->out);
    else
        rkv_reply_error(command->out, "ERR CONFIG SET failed - %s", error.text);
}
