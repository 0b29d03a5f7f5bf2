#include "server/cluster/admin/command.h"

#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"

#define BLANKS " \t\r\n"

enum admin_option {
    REPLICAS = 1 << 0,
    LEASE = 1 << 1,
    TO = 1 << 2,
    SHARD = 1 << 3,
    SLOTS = 1 << 4,
    CANCEL = 1 << 5,
    FORCE = 1 << 6,
};

static const struct {
    const char *name;
    enum admin_option option;
    bool has_value;
} options[] = {
    {"--replicas", REPLICAS, true}, {"--lease-ms", LEASE, true}, {"--to", TO, true},
    {"--shard", SHARD, true},       {"--slots", SLOTS, true},    {"--cancel", CANCEL, false},
    {"--force", FORCE, false},
};

static const struct form {
    const char *name, *usage;
    enum rkv_admin_action action;
    unsigned required, optional; /* options */
    unsigned fewest, most;       /* addresses */
} forms[] = {
    {"status", "status", RKV_ADMIN_STATUS, 0, 0, 0, 0},
    {"create", "create [--replicas N] [--lease-ms N] [ADDR...]", RKV_ADMIN_CREATE, 0,
     REPLICAS | LEASE, 0, RKV_SERVERS_MAX},
    {"add", "add ADDR...", RKV_ADMIN_ADD_SHARD, 0, 0, 1, RKV_SERVERS_MAX},
    {"add", "add --to SHARD ADDR", RKV_ADMIN_ADD_REPLICA, TO, 0, 1, 1},
    {"remove", "remove ADDR [--replicas 0]", RKV_ADMIN_REMOVE_SERVER, 0, REPLICAS, 1, 1},
    {"remove", "remove --shard SHARD [--replicas N]", RKV_ADMIN_REMOVE_SHARD, SHARD, REPLICAS, 0,
     0},
    {"rebalance", "rebalance [--replicas N]", RKV_ADMIN_REBALANCE, 0, REPLICAS, 0, 0},
    {"rebalance", "rebalance --slots A-B --to SHARD [--replicas N]", RKV_ADMIN_MOVE, SLOTS | TO,
     REPLICAS, 0, 0},
    {"rebalance", "rebalance --cancel", RKV_ADMIN_CANCEL, CANCEL, 0, 0, 0},
    {"failover", "failover ADDR", RKV_ADMIN_FAILOVER, 0, 0, 1, 1},
    {"failover", "failover ADDR --force", RKV_ADMIN_FORCE, FORCE, 0, 1, 1},
};

static enum rkv_status take_number(const char *name, const char *text, uint32_t least,
                                   uint32_t most, uint32_t *out, struct rkv_error *error)
{
    uint64_t number;
    if (!rkv_parse_count(text, &number) || number < least || number > most)
        return rkv_fail(error, RKV_INVALID, "%s takes a number from %u to %u, not \"%.40s\"", name,
                        least, most, text);
    *out = (uint32_t)number;
    return RKV_OK;
}

static enum rkv_status take_slots(char *text, struct rkv_admin_command *command,
                                  struct rkv_error *error)
{
    char *dash = strchr(text, '-');
    uint64_t first, last;
    if (dash)
        *dash = '\0';
    bool valid = rkv_parse_count(text, &first) && rkv_parse_count(dash ? dash + 1 : text, &last);
    if (dash)
        *dash = '-';
    if (!valid || first > last || last >= RKV_SLOTS)
        return rkv_fail(error, RKV_INVALID, "--slots takes FIRST-LAST, within 0-%d, not \"%.40s\"",
                        RKV_SLOTS - 1, text);
    command->first = (unsigned)first;
    command->last = (unsigned)last;
    return RKV_OK;
}

static enum rkv_status take_value(enum admin_option option, const char *name, char *value,
                                  struct rkv_admin_command *command, struct rkv_error *error)
{
    if (option == SLOTS)
        return take_slots(value, command, error);
    if (option == REPLICAS)
        return take_number(name, value, 0, RKV_COPIES_MAX - 1, &command->replicas, error);
    if (option == LEASE)
        return take_number(name, value, RKV_LEASE_MS_MIN, RKV_LEASE_MS_MAX, &command->lease_ms,
                           error);
    if (take_number(name, value, 1, UINT32_MAX, &command->shard, NULL) == RKV_OK)
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID,
                    "%s takes a shard's number, as `status` shows it, not \"%.40s\"", name, value);
}

static enum rkv_status take_option(char *word, char **rest, unsigned *given,
                                   struct rkv_admin_command *command, struct rkv_error *error)
{
    char *value = strchr(word, '=');
    if (value)
        *value++ = '\0';
    for (unsigned i = 0; i < RKV_COUNT(options); i++) {
        if (strcmp(word, options[i].name) != 0)
            continue;
        if (*given & options[i].option)
            return rkv_fail(error, RKV_INVALID, "%s is given twice", word);
        *given |= options[i].option;
        if (!options[i].has_value)
            return value ? rkv_fail(error, RKV_INVALID, "%s takes no value", word) : RKV_OK;
        if (!value && !(value = strtok_r(NULL, BLANKS, rest)))
            return rkv_fail(error, RKV_INVALID, "%s needs a value", word);
        return take_value(options[i].option, word, value, command, error);
    }
    return rkv_fail(error, RKV_INVALID, "there is no option %.40s", word);
}

static enum rkv_status take_address(const char *word, struct rkv_admin_command *command,
                                    struct rkv_error *error)
{
    struct rkv_shard server;
    enum rkv_status status = rkv_shard_parse(word, &server, error);
    if (status != RKV_OK)
        return status;
    for (unsigned i = 0; i < command->count; i++)
        if (strcasecmp(command->addresses[i], server.name) == 0)
            return rkv_fail(error, RKV_INVALID, "%s is named twice", server.name);
    if (command->count == RKV_SERVERS_MAX)
        return rkv_fail(error, RKV_INVALID, "a cluster has at most %d servers", RKV_SERVERS_MAX);
    memcpy(command->addresses[command->count++], server.name, sizeof server.name);
    return RKV_OK;
}

static enum rkv_status choose_form(const char *name, unsigned given,
                                   struct rkv_admin_command *command, struct rkv_error *error)
{
    char usages[RKV_ERROR_BYTES];
    size_t used = 0;
    for (const struct form *form = forms; form < forms + RKV_COUNT(forms); form++) {
        if (strcmp(name, form->name) != 0)
            continue;
        if ((given & ~form->optional) == form->required && command->count >= form->fewest &&
            command->count <= form->most) {
            command->action = form->action;
            return RKV_OK;
        }
        used += rkv_format(usages + used, sizeof usages - used, "%s`%s`", used ? " or " : "",
                           form->usage);
    }
    if (used)
        return rkv_fail(error, RKV_INVALID, "write %s", usages);
    return rkv_fail(error, RKV_INVALID,
                    "\"%.40s\" is not create, status, add, remove, rebalance or failover", name);
}

enum rkv_status rkv_admin_command_parse(const char *text, struct rkv_admin_command *command,
                                        struct rkv_error *error)
{
    char copy[RKV_ADMIN_COMMAND_BYTES_MAX + 2], *rest;
    if (rkv_format(copy, sizeof copy, "%s", text) > RKV_ADMIN_COMMAND_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "the command is over %d bytes",
                        RKV_ADMIN_COMMAND_BYTES_MAX);
    memset(command, 0, sizeof *command);
    command->lease_ms = RKV_LEASE_MS_DEFAULT;
    const char *name = strtok_r(copy, BLANKS, &rest);
    unsigned given = 0;
    enum rkv_status status = RKV_OK;
    for (char *word; name && status == RKV_OK && (word = strtok_r(NULL, BLANKS, &rest));)
        status = *word == '-' ? take_option(word, &rest, &given, command, error)
                              : take_address(word, command, error);
    command->has_replicas = given & REPLICAS;
    return status == RKV_OK ? choose_form(name ? name : "", given, command, error) : status;
}
