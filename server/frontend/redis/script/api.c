#include "server/frontend/redis/script/api.h"

#include "common/base/text.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/frontend/redis/script/convert.h"
#include "server/runtime/report.h"

#define SHORT_COMMAND_WORDS 16
#define NUMBER_BYTES 32
#define LOGGED_BYTES_MAX 1024
#define WRONG_ARGUMENTS "wrong number or type of arguments"
#define VERSION_NUMBER 0x07000f /* RKV_REDIS_VERSION, a byte for each part */

static struct rkv_script_run *run_of(lua_State *lua)
{
    return rkv_vm_of(lua)->limits.context;
}

static int return_error(lua_State *lua, const char *text)
{
    rkv_lua_push_tagged(lua, "err", rkv_word(text));
    return 1;
}

static int raise_error(lua_State *lua, const char *text)
{
    return_error(lua, text);
    return lua_error(lua);
}

/* ---- redis.call and redis.pcall */

struct arguments {
    struct rkv_bytes *words;
    size_t count;
    struct rkv_bytes few[SHORT_COMMAND_WORDS];
    char numbers[SHORT_COMMAND_WORDS][NUMBER_BYTES];
};

/* Lua's own spelling of a number keeps only 14 digits. */
static struct rkv_bytes spell(lua_Number number, char text[NUMBER_BYTES])
{
    bool is_whole = number > -0x1p53 && number < 0x1p53 && number == (lua_Number)(int64_t)number;
    return (struct rkv_bytes){text, is_whole ? rkv_format_integer((int64_t)number, text)
                                             : rkv_format(text, NUMBER_BYTES, "%.17g", number)};
}

/* The error, or NULL. */
static const char *read_arguments(lua_State *lua, struct arguments *arguments)
{
    int count = lua_gettop(lua);
    char(*numbers)[NUMBER_BYTES] = arguments->numbers;
    arguments->count = (size_t)count;
    arguments->words = arguments->few;
    if (!count)
        return "ERR Please specify at least one argument for this redis lib call";
    if (count > SHORT_COMMAND_WORDS) {
        arguments->words =
            lua_newuserdata(lua, arguments->count * (sizeof *arguments->words + NUMBER_BYTES));
        numbers = (void *)(arguments->words + count);
    }
    for (int i = 0; i < count; i++) {
        int type = lua_type(lua, i + 1);
        if (type != LUA_TSTRING && type != LUA_TNUMBER)
            return "ERR Lua redis lib command arguments must be strings or integers";
        arguments->words[i] = type == LUA_TSTRING ? rkv_lua_bytes(lua, i + 1)
                                                  : spell(lua_tonumber(lua, i + 1), numbers[i]);
    }
    return NULL;
}

/* Pushes the command's reply, and returns whether that is an error. */
static bool call_command(lua_State *lua)
{
    struct rkv_script_run *run = run_of(lua);
    struct arguments arguments;
    const char *why = read_arguments(lua, &arguments);
    if (why)
        return return_error(lua, why);
    rkv_output_clear(run->reply); /* a Lua error may have kept the last from being read */
    run->command->status = rkv_script_call(run, arguments.words, arguments.count);
    if (run->command->status != RKV_OK)
        rkv_vm_stop(lua, RKV_VM_ABANDONED);
    lua_settop(lua, 0); /* the arguments may have filled the stack */
    return rkv_lua_push_reply(lua, run->reply);
}

static int redis_call(lua_State *lua)
{
    return call_command(lua) ? lua_error(lua) : 1;
}

static int redis_pcall(lua_State *lua)
{
    call_command(lua);
    return 1;
}

static int redis_acl_check_cmd(lua_State *lua)
{
    const struct rkv_script_run *run = run_of(lua);
    struct arguments arguments;
    const char *why = read_arguments(lua, &arguments);
    if (why)
        return raise_error(lua, why);
    const struct rkv_command_spec *spec = rkv_script_find_spec(arguments.words, arguments.count);
    if (!spec)
        return raise_error(lua, "ERR Invalid command passed to redis.acl_check_cmd()");
    lua_pushboolean(lua, rkv_script_is_permitted(run, spec));
    return 1;
}

/* ---- The others */

static bool has_one_string(lua_State *lua)
{
    return lua_gettop(lua) == 1 && lua_type(lua, 1) == LUA_TSTRING;
}

static int redis_status_reply(lua_State *lua)
{
    if (!has_one_string(lua))
        return return_error(lua, "ERR " WRONG_ARGUMENTS);
    rkv_lua_push_tagged(lua, "ok", rkv_lua_bytes(lua, 1));
    return 1;
}

/* Its first word is taken for the error's code, unless that is all there is. */
static int redis_error_reply(lua_State *lua)
{
    if (!has_one_string(lua))
        return return_error(lua, "ERR " WRONG_ARGUMENTS);
    const char *text = lua_tostring(lua, 1);
    text += *text == '-';
    const char *space = strchr(text, ' '), *rest = space ? space + 1 : text;
    rkv_lua_push_bytes(lua,
                       space ? (struct rkv_bytes){text, (size_t)(rest - text)} : rkv_word("ERR "));
    struct rkv_bytes message = rkv_word(rest += strspn(rest, "\r\n"));
    while (message.size && strchr("\r\n", rest[message.size - 1]))
        message.size--;
    rkv_lua_push_bytes(lua, message);
    lua_concat(lua, 2);
    return return_error(lua, lua_tostring(lua, -1));
}

static int redis_sha1hex(lua_State *lua)
{
    struct rkv_script_id id;
    if (lua_gettop(lua) != 1)
        return raise_error(lua, "ERR wrong number of arguments");
    if (!rkv_script_id_of(run_of(lua)->cache, rkv_lua_bytes(lua, 1), &id))
        rkv_vm_stop(lua, RKV_VM_OUT_OF_MEMORY);
    lua_pushlstring(lua, id.hex, sizeof id.hex);
    return 1;
}

static int redis_log(lua_State *lua)
{
    static const enum rkv_level levels[] = {RKV_DEBUG, RKV_DEBUG, RKV_INFO, RKV_WARNING};
    int count = lua_gettop(lua);
    if (count < 2)
        return raise_error(lua, "ERR redis.log() requires two arguments or more.");
    if (!lua_isnumber(lua, 1))
        return raise_error(lua, "ERR First argument must be a number (log level).");
    size_t level = (size_t)lua_tointeger(lua, 1), used = 0;
    if (level >= RKV_COUNT(levels))
        return raise_error(lua, "ERR Invalid debug level.");
    char line[LOGGED_BYTES_MAX] = "";
    for (int i = 2; i <= count; i++)
        if (lua_isstring(lua, i))
            used += rkv_format(line + used, sizeof line - used, " %.*s", LOGGED_BYTES_MAX,
                               lua_tostring(lua, i));
    rkv_report(levels[level], "the script %.8s says:%s", run_of(lua)->id.hex, line);
    return 0;
}

static int redis_setresp(lua_State *lua)
{
    if (lua_gettop(lua) != 1)
        return raise_error(lua, "ERR redis.setresp() requires one argument.");
    lua_Integer version = lua_tointeger(lua, 1);
    if (version != 2 && version != 3)
        return raise_error(lua, "ERR RESP version must be 2 or 3.");
    run_of(lua)->reply->resp3 = version == 3;
    return 0;
}

/* Every write is logged and replicated, whatever it is told. */
static int redis_set_repl(lua_State *lua)
{
    if (lua_gettop(lua) != 1)
        return raise_error(lua, "ERR redis.set_repl() requires two arguments.");
    if (lua_tointeger(lua, 1) & ~3)
        return raise_error(lua, "ERR Invalid replication flags. Use REPL_AOF, REPL_REPLICA, "
                                "REPL_ALL or REPL_NONE.");
    return 0;
}

static int redis_replicate_commands(lua_State *lua)
{
    lua_pushboolean(lua, true);
    return 1;
}

/* This and the next are for Redis's debugger, and do as they do outside it. */
static int redis_breakpoint(lua_State *lua)
{
    lua_pushboolean(lua, false);
    return 1;
}

static int redis_debug(lua_State *lua)
{
    (void)lua;
    return 0;
}

void rkv_script_api_open(lua_State *lua)
{
    static const luaL_Reg functions[] = {{"call", redis_call},
                                         {"pcall", redis_pcall},
                                         {"acl_check_cmd", redis_acl_check_cmd},
                                         {"status_reply", redis_status_reply},
                                         {"error_reply", redis_error_reply},
                                         {"sha1hex", redis_sha1hex},
                                         {"log", redis_log},
                                         {"setresp", redis_setresp},
                                         {"set_repl", redis_set_repl},
                                         {"replicate_commands", redis_replicate_commands},
                                         {"breakpoint", redis_breakpoint},
                                         {"debug", redis_debug},
                                         {0}};
    static const struct {
        const char *name;
        int value;
    } numbers[] = {{"LOG_DEBUG", 0},  {"LOG_VERBOSE", 1},
                   {"LOG_NOTICE", 2}, {"LOG_WARNING", 3},
                   {"REPL_NONE", 0},  {"REPL_AOF", 1},
                   {"REPL_SLAVE", 2}, {"REPL_REPLICA", 2},
                   {"REPL_ALL", 3},   {"REDIS_VERSION_NUM", VERSION_NUMBER}};
    lua_newtable(lua);
    luaL_register(lua, NULL, functions);
    for (size_t i = 0; i < RKV_COUNT(numbers); i++) {
        lua_pushinteger(lua, numbers[i].value);
        lua_setfield(lua, -2, numbers[i].name);
    }
    lua_pushliteral(lua, RKV_REDIS_VERSION);
    lua_setfield(lua, -2, "REDIS_VERSION");
}
