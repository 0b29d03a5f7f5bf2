/* The table of commands, which drives parsing and help. */
#include <strings.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/shared/misread.h"
#include "common/base/util.h"

#define TAKES(name) ((uint64_t)1 << RKV_CTL_##name)
#define MANY SIZE_MAX

static rkv_ctl_command help;

static const struct command {
    const char *name, *operands, *summary;
    rkv_ctl_command *run;
    size_t operands_min, operands_max;
    uint64_t options;
    bool offline;        /* runs without the connection of the other commands */
    const char *details; /* for its help, or NULL */
} commands[] = {
    {"put", "KEY [VALUE]", "store VALUE, or else standard input", rkv_ctl_put, 1, 2,
     .options = TAKES(TTL) | TAKES(KEEP_TTL) | TAKES(FILE) | TAKES(IF_ABSENT) | TAKES(IF_PRESENT) |
                TAKES(IF_VERSION) | TAKES(WITH_VERSION)},
    {"get", "KEY", "write the value; to a file or pipe, byte for byte", rkv_ctl_get, 1, 1,
     .options =
         TAKES(OFFSET) | TAKES(LENGTH) | TAKES(IF_CHANGED) | TAKES(OUTPUT) | TAKES(WITH_VERSION)},
    {"put-hash", "KEY FIELD VALUE...", "replace the key by a hash of these fields",
     rkv_ctl_put_hash, 3, MANY, .options = TAKES(TTL) | TAKES(IF_ABSENT)},
    {"get-hash", "KEY [FIELD...]", "list a hash's fields; a miss if any that is named is absent",
     rkv_ctl_get_hash, 1, MANY, .options = 0},
    {"del", "KEY...", "delete; a miss if any key was absent", rkv_ctl_del, 1, MANY,
     .options = TAKES(IF_VERSION)},
    {"del-prefix", "PREFIX", "delete the keys that begin so, and print how many",
     rkv_ctl_del_prefix, 1, 1, .options = TAKES(NO_WAIT)},
    {"exists", "KEY...", "a miss if any key is absent", rkv_ctl_exists, 1, MANY, .options = 0},
    {"stat", "KEY", "print size, version and TTL", rkv_ctl_stat, 1, 1, .options = 0},
    {"incr", "KEY [N]", "add N or 1 to a counter, and print the sum", rkv_ctl_incr, 1, 2,
     .options = TAKES(TTL)},
    {"decr", "KEY [N]", "subtract N or 1 from a counter, and print the result", rkv_ctl_decr, 1, 2,
     .options = TAKES(TTL)},
    {"expire", "KEY TIME", "set a key's TTL", rkv_ctl_expire, 2, 2, .options = TAKES(IF_VERSION)},
    {"persist", "KEY", "remove a key's TTL", rkv_ctl_persist, 1, 1, .options = TAKES(IF_VERSION)},
    {"ttl", "KEY", "print the milliseconds left, or \"none\"", rkv_ctl_ttl, 1, 1, .options = 0},
    {"pin", "KEY...", "keep from eviction for --for TIME; a miss if any key is absent", rkv_ctl_pin,
     1, MANY, .options = TAKES(FOR)},
    {"unpin", "KEY...", "end pins; a miss if any key had none", rkv_ctl_unpin, 1, MANY,
     .options = 0},
    {"mput", "KEY VALUE...", "put a batch, with a line for each key", rkv_ctl_mput, 2, MANY,
     .options = TAKES(TTL) | TAKES(KEEP_TTL) | TAKES(IF_ABSENT) | TAKES(IF_PRESENT)},
    {"mget", "KEY...", "get a batch likewise", rkv_ctl_mget, 1, MANY, .options = TAKES(RENEW)},
    {"mdel", "KEY...", "delete a batch likewise", rkv_ctl_mdel, 1, MANY, .options = 0},
    {"mexists", "KEY...", "look for a batch likewise", rkv_ctl_mexists, 1, MANY, .options = 0},
    {"mexpire", "KEY TIME...", "set a batch's TTLs likewise; with --ttl, give only keys",
     rkv_ctl_mexpire, 1, MANY, .options = TAKES(TTL)},
    {"leading", "KEY...", "count the keys that exist before the first that does not",
     rkv_ctl_leading, 1, MANY, .options = TAKES(RENEW)},
    {"scan", "", "list keys and values in order; needs a server with a disk", rkv_ctl_scan, 0, 0,
     .options = TAKES(PREFIX) | TAKES(FROM) | TAKES(AFTER) | TAKES(BEFORE) | TAKES(LIMIT) |
                TAKES(KEYS_ONLY)},
    {"keys", "", "list keys in any order", rkv_ctl_keys, 0, 0,
     .options = TAKES(PREFIX) | TAKES(LIMIT) | TAKES(CURSOR)},
    {"watch", "", "print keys as they are stored, deleted, expired or evicted", rkv_ctl_watch, 0, 0,
     .options = TAKES(PREFIX) | TAKES(LIMIT)},
    {"dump", "[FILE]", "write keys, values and TTLs as JSON Lines", rkv_ctl_dump, 0, 1,
     .options = TAKES(PREFIX)},
    {"load", "[FILE]", "put the keys of a dump", rkv_ctl_load, 0, 1,
     .options = TAKES(IF_ABSENT) | TAKES(FROM_LINE) | TAKES(PARTIAL)},
    {"import", "SOURCE", "copy keys from Redis or Valkey: a running one, or an RDB file",
     rkv_ctl_import, 1, 1,
     .options = TAKES(FOLLOW) | TAKES(DELETE) | TAKES(SKIP_UNSUPPORTED) | TAKES(DB) |
                TAKES(SOURCE_PASSWORD_FILE) | TAKES(SOURCE_CA_FILE) | TAKES(SOURCE_CERT_FILE) |
                TAKES(SOURCE_KEY_FILE) | TAKES(SOURCE_SERVER_NAME),
     .offline = true, .details = rkv_ctl_import_help},
    {"backup", "", "make a consistent copy on the server's machine, and print its path",
     rkv_ctl_backup, 0, 0, .options = TAKES(NO_WAIT)},
    {"flush", "", "delete every key of the address's namespace", rkv_ctl_flush, 0, 0, .options = 0},
    {"namespace", "ACTION...", "manage namespaces: create, list, resize, swap or drop",
     rkv_ctl_namespace, 1, MANY, .options = TAKES(MEMORY) | TAKES(JSON), .offline = true,
     .details = rkv_ctl_namespace_help},
    {"cluster", "ACTION...", "manage a cluster on etcd: create, status, add, remove, and more",
     rkv_ctl_cluster, 1, MANY,
     .options = TAKES(REPLICAS) | TAKES(LEASE_MS) | TAKES(TO) | TAKES(SHARD) | TAKES(SLOTS) |
                TAKES(CANCEL) | TAKES(FORCE) | TAKES(JSON) | TAKES(WAIT) | TAKES(NO_WAIT),
     .details = rkv_ctl_cluster_help},
    {"top", "", "watch the server, or every shard, live; q quits", rkv_ctl_top, 0, 0,
     .options = TAKES(INTERVAL)},
    {"ping", "", "check that the server answers", rkv_ctl_ping, 0, 0, .options = 0},
    {"stats", "[NAME...]", "print the transport, this client's counts and the server's",
     rkv_ctl_stats, 0, MANY, .options = TAKES(OWN)},
    {"commands", "", "print the calls, errors and latency of each kind of request",
     rkv_ctl_commands, 0, 0, .options = 0},
    {"slowlog", "[reset]", "list the latest slow requests, newest first; or forget them",
     rkv_ctl_slowlog, 0, 1, .options = TAKES(LIMIT)},
    {"config", "get|set ...", "show or change settings, with no restart", rkv_ctl_config, 1, MANY,
     .details = rkv_ctl_config_help},
    {"doctor", "[URL]", "check what RDMA needs, try real READs, and print each fix", rkv_ctl_doctor,
     0, 1, .offline = true},
    {"help", "[COMMAND]", "list the commands, or explain one", help, 0, 1, .offline = true},
};

static struct rkv_option_set options_of(const struct command *command)
{
    return (struct rkv_option_set){
        rkv_ctl_options, RKV_CTL_OPTIONS, .allowed = command->options | TAKES(HELP),
        .takes_data = command->operands_max > 0, .outer = &rkv_ctl_program_options};
}

static const struct command *find(struct rkv_ctl *ctl, struct rkv_word name)
{
    for (size_t i = 0; i < RKV_COUNT(commands); i++)
        if (name.size == strlen(commands[i].name) && strcasecmp(name.text, commands[i].name) == 0)
            return &commands[i];
    if (strstr(name.text, "://")) { /* which is not quoted, since it may hold a password */
        rkv_fail(&ctl->error, RKV_INVALID,
                 "an address is no command; rdmakv's goes after -s, and Redis's after import");
        return NULL;
    }
    rkv_fail(&ctl->error, RKV_INVALID, "unknown command '%.60s'; %s", name.text,
             name.text[0] == '{' ? "a dump goes to `kvctl load`" : "`kvctl help` lists them");
    return NULL;
}

void rkv_ctl_print_commands(FILE *out)
{
    for (size_t i = 0; i < RKV_COUNT(commands); i++) {
        /* A long name takes its room from the operands' column. */
        int width = 20 - (int)rkv_max(strlen(commands[i].name), 7);
        (void)fprintf(out, "  %-7s %-*s %s\n", commands[i].name, width, commands[i].operands,
                      commands[i].summary);
    }
}

/* In line mode, standard output carries nothing but framed answers. */
static FILE *help_stream(const struct rkv_ctl *ctl)
{
    return ctl->line_mode ? stderr : stdout;
}

static enum rkv_status explain(const struct rkv_ctl *ctl, const struct command *command)
{
    (void)fprintf(help_stream(ctl), "Usage: kvctl %s [OPTION...] %s\n\n%s: %s\n\n", command->name,
                  command->operands, command->name, command->summary);
    if (command->details)
        (void)fputs(command->details, help_stream(ctl));
    rkv_options_print(options_of(command), help_stream(ctl));
    return RKV_OK;
}

static enum rkv_status help(struct rkv_ctl *ctl)
{
    if (!ctl->operand_count) {
        rkv_ctl_print_commands(help_stream(ctl));
        return RKV_OK;
    }
    const struct command *command = find(ctl, ctl->operands[0]);
    return command ? explain(ctl, command) : RKV_INVALID;
}

static bool is_remark(const struct rkv_ctl *ctl, const struct command *command, size_t index)
{
    struct rkv_word word = ctl->operands[index];
    if (word.quoted || !rkv_looks_like_remark(rkv_word_bytes(word)))
        return false;
    if (rkv_word_is(word, "-") && (command->run == rkv_ctl_dump || command->run == rkv_ctl_load ||
                                   command->run == rkv_ctl_import))
        return false;
    /* "#fff" is a fair value. */
    if ((command->run == rkv_ctl_put || command->run == rkv_ctl_mput) && index % 2)
        return rkv_word_is(word, "#") && index + 1 < ctl->operand_count;
    if (ctl->line_mode)
        return true;
    /* A shell has removed the quotes, and would have acted on a bare ; or > by itself. But not
     * every shell knows comments. A command's first key is none, nor are others like it. */
    if (word.text[0] == '#')
        return word.size == 1 ? ctl->operand_count > 1 : ctl->operands[0].text[0] != '#';
    return index > 0 && (rkv_word_is(word, "-") || rkv_word_is(word, "//"));
}

/* Taken for keys, the words of a remark would be deleted or overwritten. */
static enum rkv_status refuse_remarks(struct rkv_ctl *ctl, const struct command *command)
{
    for (size_t i = 0; i < ctl->operand_count; i++)
        if (is_remark(ctl, command, i))
            return rkv_fail(
                &ctl->error, RKV_INVALID, "'%.60s' looks like a remark or punctuation; %s",
                ctl->operands[i].text,
                ctl->line_mode
                    ? "if it is data, put it in quotes. A comment begins with # and a space."
                    : "if it is data, put -- before it");
    return RKV_OK;
}

static enum rkv_status run(struct rkv_ctl *ctl, struct rkv_word *words, size_t count)
{
    const struct command *command = find(ctl, words[0]);
    if (!command)
        return RKV_INVALID;
    ctl->operands = words + 1;
    ctl->operand_count = count - 1;
    memset(ctl->options, 0, sizeof ctl->options);
    if (rkv_options_parse(options_of(command), ctl->operands, &ctl->operand_count, ctl->options,
                          &ctl->error) != RKV_OK) {
        struct rkv_error cause = ctl->error;
        return rkv_fail(&ctl->error, RKV_INVALID, "%s; see `kvctl help %s`", cause.text,
                        command->name);
    }
    if (ctl->options[RKV_CTL_HELP].given)
        return explain(ctl, command);

    if (refuse_remarks(ctl, command) != RKV_OK)
        return RKV_INVALID;
    if (ctl->operand_count < command->operands_min || ctl->operand_count > command->operands_max)
        return rkv_fail(&ctl->error, RKV_INVALID, "too %s arguments; usage: %s [OPTION...] %s",
                        ctl->operand_count < command->operands_min ? "few" : "many", command->name,
                        command->operands);
    enum rkv_status status = command->offline ? RKV_OK : rkv_ctl_connect(ctl);
    return status == RKV_OK ? command->run(ctl) : status;
}

int rkv_ctl_execute(struct rkv_ctl *ctl, struct rkv_word *words, size_t count)
{
    return rkv_ctl_finish(ctl, run(ctl, words, count));
}
