/* COMMAND and HELP, which show the specs. */
#include "server/frontend/redis/commands/commands.h"

static size_t count_specs(const struct rkv_command_spec *specs)
{
    size_t count = 0;
    while (specs && specs[count].name[0])
        count++;
    return count;
}

static void reply_spec(struct rkv_output *out, const struct rkv_command_spec *spec)
{
    const char *flag = spec->flags & RKV_COMMAND_WRITES  ? "write"
                       : spec->flags & RKV_COMMAND_READS ? "readonly"
                       : spec->flags & RKV_COMMAND_OPEN  ? "no_auth"
                                                         : NULL;
    rkv_reply_array(out, 10);
    rkv_reply_text(out, spec->name);
    rkv_reply_integer(out, spec->arity);
    bool movable = spec->flags & RKV_COMMAND_COUNTS_KEYS;
    rkv_reply_set(out, (size_t)(flag != NULL) + movable);
    if (flag)
        rkv_reply_status(out, flag);
    if (movable)
        rkv_reply_status(out, "movablekeys");
    rkv_reply_integer(out, movable ? 0 : spec->first_key);
    rkv_reply_integer(out, movable ? 0 : spec->last_key);
    rkv_reply_integer(out, movable ? 0 : spec->key_step);
    /* No ACL categories, tips or key specifications. */
    for (int i = 0; i < 3; i++)
        rkv_reply_set(out, 0);
    size_t count = count_specs(spec->subcommands);
    rkv_reply_array(out, count);
    for (size_t i = 0; i < count; i++)
        reply_spec(out, &spec->subcommands[i]);
}

/* COMMAND and COMMAND INFO. */
static void run_command(struct rkv_command *command)
{
    size_t all = rkv_specs_count();
    if (command->count > 2 + 2 * all) {
        rkv_reply_error(command->out, "ERR ask about at most %zu commands at a time", 2 * all);
        return;
    }
    rkv_reply_array(command->out, command->count > 2 ? command->count - 2 : all);
    for (size_t i = 0; command->count <= 2 && i < all; i++)
        reply_spec(command->out, rkv_spec_at(i));
    for (size_t i = 2; i < command->count; i++) {
        const struct rkv_command_spec *spec = rkv_spec_find(command->words[i]);
        if (spec)
            reply_spec(command->out, spec);
        else
            rkv_reply_null(command->out);
    }
}

static void run_command_count(struct rkv_command *command)
{
    rkv_reply_integer(command->out, (int64_t)rkv_specs_count());
}

static void run_command_list(struct rkv_command *command)
{
    rkv_reply_array(command->out, rkv_specs_count());
    for (size_t i = 0; i < rkv_specs_count(); i++)
        rkv_reply_text(command->out, rkv_spec_at(i)->name);
}

static void run_command_docs(struct rkv_command *command)
{
    rkv_reply_map(command->out, 0);
}

static void run_command_getkeys(struct rkv_command *command)
{
    const struct rkv_bytes *words = command->words + 2;
    const struct rkv_command_spec *spec = rkv_spec_find(words[0]);
    size_t count = command->count - 2, keys = 0;
    if (spec && spec->subcommands && count > 1)
        spec = rkv_spec_find_within(spec, words[1]);
    if (!spec || !spec->first_key || !rkv_spec_takes(spec, count)) {
        rkv_reply_error(command->out, "ERR %s",
                        !spec              ? "Invalid command specified"
                        : !spec->first_key ? "The command has no key arguments"
                                           : "Invalid number of arguments specified for command");
        return;
    }
    const struct rkv_command asked = {.spec = spec, .words = words, .count = count};
    RKV_KEYS_EACH (i, &asked)
        keys++;
    rkv_reply_array(command->out, keys);
    RKV_KEYS_EACH (i, &asked)
        rkv_reply_bulk(command->out, words[i]);
}

void rkv_run_help(struct rkv_command *command)
{
    const struct rkv_command_spec *specs = rkv_spec_find(command->words[0])->subcommands;
    rkv_reply_array(command->out, count_specs(specs));
    for (; specs->name[0]; specs++)
        rkv_reply_status(command->out, strchr(specs->name, '|') + 1);
}

static const struct rkv_command_spec command_specs[] = {
    {"command|count", 2, 0, .run = run_command_count},
    {"command|docs", -2, 0, .run = run_command_docs},
    {"command|getkeys", -3, 0, .run = run_command_getkeys},
    {"command|help", 2, 0, .run = rkv_run_help},
    {"command|info", -2, 0, .run = run_command},
    {"command|list", 2, 0, .run = run_command_list},
    {.name = ""},
};

const struct rkv_command_spec rkv_describe_specs[] = {
    {"command", -1, 0, run_command, .subcommands = command_specs},
    {.name = ""},
};
