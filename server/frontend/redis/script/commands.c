/* EVAL and its like, SCRIPT, and as much of FUNCTION as test harnesses use. */
#include "common/base/text.h"
#include "server/frontend/redis/commands/spec_words.h"
#include "server/frontend/redis/script/scripts.h"

/* Of more keys than this, the snapshot copies no value until a command asks for it. */
#define EAGER_KEYS_MAX 16

static struct rkv_script_cache *cache_of(const struct rkv_command *command)
{
    return command->client->resp->scripts->cache;
}

/* ---- These two return false once they have replied with the error */

static bool read_source(struct rkv_script_run *run, size_t index)
{
    struct rkv_command *command = run->command;
    run->source = command->words[index];
    if (run->source.size > RKV_SCRIPT_BYTES_MAX)
        rkv_reply_error(command->out, "ERR a script may have at most %s",
                        rkv_size_text(RKV_SCRIPT_BYTES_MAX).text);
    else if (!rkv_script_id_of(cache_of(command), run->source, &run->id))
        rkv_reply_error(command->out, "ERR the server is out of memory");
    else
        return true;
    return false;
}

static bool read_key_count(struct rkv_script_run *run)
{
    struct rkv_command *command = run->command;
    int64_t count;
    if (!rkv_command_integer(command, RKV_SCRIPT_FIRST_KEY - 1, &count))
        return false;
    run->key_count = (size_t)count;
    if (run->key_count <= command->count - RKV_SCRIPT_FIRST_KEY)
        return true;
    rkv_reply_error(command->out, "ERR Number of keys can't be %s",
                    count < 0 ? "negative" : "greater than number of args");
    return false;
}

/* ---- EVAL */

static void run_eval(struct rkv_command *command)
{
    struct rkv_script_run run = {.command = command, .read_only = command->spec->flags & R};
    if (command->call->script.slow_run || (read_key_count(&run) && read_source(&run, 1)))
        rkv_scripts_run(&run);
}

static void run_evalsha(struct rkv_command *command)
{
    struct rkv_script_run run = {.command = command, .read_only = command->spec->flags & R};
    if (!rkv_script_id_parse(command->words[1], &run.id))
        rkv_reply_error(command->out, RKV_NO_SCRIPT);
    else if (read_key_count(&run))
        rkv_scripts_run(&run);
}

/* This need takes the value too if it is in memory, but fetches no long one that may go unused. */
static enum rkv_need need_of_eval(const struct rkv_command *command, size_t index)
{
    (void)command;
    return index < RKV_SCRIPT_FIRST_KEY + EAGER_KEYS_MAX ? RKV_NEED_EXPIRY : RKV_NEED_STATE;
}

/* ---- SCRIPT and FUNCTION */

static void run_script_load(struct rkv_command *command)
{
    struct rkv_script_run run = {.command = command,
                                 .read_only = command->client->access != RKV_ACCESS_WRITE};
    if (read_source(&run, 2))
        rkv_scripts_load(&run);
}

static void run_script_exists(struct rkv_command *command)
{
    rkv_reply_array(command->out, command->count - 2);
    for (size_t i = 2; i < command->count; i++) {
        struct rkv_script_id id;
        rkv_reply_integer(command->out, rkv_script_id_parse(command->words[i], &id) &&
                                            rkv_script_cache_find(cache_of(command), &id, NULL));
    }
}

static bool has_mode_at_most(const struct rkv_command *command)
{
    return command->count == 2 ||
           (command->count == 3 &&
            (rkv_word_is(command->words[2], "sync") || rkv_word_is(command->words[2], "async")));
}

static void run_script_flush(struct rkv_command *command)
{
    if (!has_mode_at_most(command)) {
        rkv_reply_error(command->out, "ERR SCRIPT FLUSH only support SYNC|ASYNC option");
        return;
    }
    /* Another try of the transaction would miss its scripts. */
    if (command->call && command->call->queue.has_scripts) {
        rkv_reply_error(command->out, "ERR SCRIPT FLUSH cannot share a transaction with a script");
        return;
    }
    rkv_script_cache_flush(cache_of(command));
    rkv_reply_ok(command->out);
}

static void run_script_kill(struct rkv_command *command)
{
    if (rkv_runners_kill(command->client->resp->scripts->runners))
        rkv_reply_ok(command->out);
    else
        rkv_reply_error(command->out, "NOTBUSY No scripts in execution right now.");
}

static void run_function_flush(struct rkv_command *command)
{
    if (command->count > 3)
        rkv_reply_error(command->out,
                        "ERR unknown subcommand or wrong number of arguments for '%.*s'. Try "
                        "FUNCTION HELP.",
                        RKV_QUOTED(command->words[1]));
    else if (!has_mode_at_most(command))
        rkv_reply_error(command->out, "ERR FUNCTION FLUSH only supports SYNC|ASYNC option");
    else
        rkv_reply_ok(command->out);
}

static void run_function_list(struct rkv_command *command)
{
    for (size_t i = 2; i < command->count; i++) {
        bool is_name = rkv_word_is(command->words[i], "libraryname");
        if (is_name && ++i == command->count) {
            rkv_reply_error(command->out, "ERR library name argument was not given");
            return;
        }
        if (!is_name && !rkv_word_is(command->words[i], "withcode")) {
            rkv_reply_error(command->out, "ERR Unknown argument %.*s",
                            RKV_QUOTED(command->words[i]));
            return;
        }
    }
    rkv_reply_array(command->out, 0);
}

static void refuse_functions(struct rkv_command *command)
{
    rkv_reply_error(command->out, "ERR rdmakv has no functions; use scripts, with EVAL");
}

static const struct rkv_command_spec script_specs[] = {
    {"script|exists", -3, 0, .run = run_script_exists},
    {"script|flush", -2, W, .run = run_script_flush},
    {"script|help", 2, 0, .run = rkv_run_help},
    {"script|kill", 2, W, .run = run_script_kill},
    {"script|load", 3, 0, .run = run_script_load},
    {.name = ""},
};

static const struct rkv_command_spec function_specs[] = {
    {"function|flush", -2, W, .run = run_function_flush},
    {"function|help", 2, 0, .run = rkv_run_help},
    {"function|list", -2, 0, .run = run_function_list},
    {"function|load", -3, W, .run = refuse_functions},
    {.name = ""},
};

#define COUNTS_KEYS RKV_COMMAND_COUNTS_KEYS
#define SCRIPT_KEYS                                                                                \
    .first_key = RKV_SCRIPT_FIRST_KEY, .key_step = 1, .need = RKV_NEED_VALUE,                      \
    .need_of = need_of_eval

const struct rkv_command_spec rkv_script_specs[] = {
    {"eval", -3, COUNTS_KEYS, run_eval, SCRIPT_KEYS},
    {"eval_ro", -3, R | COUNTS_KEYS, run_eval, SCRIPT_KEYS},
    {"evalsha", -3, COUNTS_KEYS, run_evalsha, SCRIPT_KEYS},
    {"evalsha_ro", -3, R | COUNTS_KEYS, run_evalsha, SCRIPT_KEYS},
    {"function", -2, 0, .subcommands = function_specs},
    {"script", -2, 0, .subcommands = script_specs},
    {.name = ""},
};
