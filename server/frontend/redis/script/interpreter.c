#include "server/frontend/redis/script/interpreter.h"

#include <stdlib.h>

#include "server/frontend/redis/script/api.h"
#include "server/frontend/redis/script/convert.h"
#include "server/frontend/redis/script/sandbox.h"

/* Past either, it starts afresh. */
#define COMPILED_MAX 1024
#define IDLE_BYTES_MAX (8 * RKV_MIB)

#define CHUNK_NAME "@user_script"

/* What stays at the bottom of the stack between runs. */
enum {
    GLOBALS = 1,
    KEYS_NAME,
    ARGV_NAME,
    ERROR_HANDLER,
    RESIDENTS = ERROR_HANDLER,
};

struct compiled_script {
    struct rkv_script_id id;
    int function; /* in the registry; 0 for a free place */
    unsigned flags;
    uint64_t generation; /* of the cache, when that was last seen to have it */
};

struct rkv_interpreter {
    struct rkv_vm vm;
    struct rkv_output reply;
    struct rkv_part *spare;
    void *source; /* a copy from the cache, while it is being compiled */
    size_t count;
    struct compiled_script compiled[2 * COMPILED_MAX];
};

static struct rkv_interpreter *interpreter_of(lua_State *lua)
{
    return RKV_CONTAINER(rkv_vm_of(lua), struct rkv_interpreter, vm);
}

/* ---- Errors */

/* Makes the text of an error that the script has not caught, with the place where it arose. */
static int locate_error(lua_State *lua)
{
    lua_Debug place;
    bool known = false;
    for (int level = 1; !known && lua_getstack(lua, level, &place); level++)
        known = lua_getinfo(lua, "Sl", &place) && *place.what != 'C';
    if (!lua_istable(lua, 1)) {
        lua_pushliteral(lua, "ERR ");
        lua_getglobal(lua, "tostring");
        lua_pushvalue(lua, 1);
        lua_call(lua, 1, 1);
        lua_concat(lua, 2);
    } else {
        lua_pushliteral(lua, "err");
        lua_rawget(lua, 1);
    }
    if (!lua_isstring(lua, -1))
        lua_pushliteral(lua, "ERR unknown error");
    if (known) {
        const struct rkv_script_run *run = rkv_vm_of(lua)->limits.context;
        lua_pushliteral(lua, " script: ");
        lua_pushlstring(lua, run->id.hex, sizeof run->id.hex);
        lua_pushfstring(lua, ", on %s:%d.", place.source, place.currentline);
        lua_concat(lua, 4);
    }
    return 1;
}

/* With the text at the top of the stack. */
static void reply_error(lua_State *lua, struct rkv_output *out, const char *prefix)
{
    rkv_vm_poll(lua);
    const char *text = lua_tostring(lua, -1);
    rkv_reply_script_line(out, '-',
                          rkv_word(lua_pushfstring(lua, "%s%s", prefix, text ? text : "")));
    out->has_error = true;
}

/* ---- Compiling */

static struct compiled_script *place_of(struct rkv_interpreter *interpreter,
                                        const struct rkv_script_id *id)
{
    uint64_t digits;
    memcpy(&digits, id->hex, sizeof digits);
    for (uint64_t at = digits * 0x9e3779b97f4a7c15 >> 40;; at++) {
        struct compiled_script *place =
            &interpreter->compiled[at % RKV_COUNT(interpreter->compiled)];
        if (!place->function || memcmp(&place->id, id, sizeof *id) == 0)
            return place;
    }
}

/* These return false once they have replied with the error. */

static bool compile(lua_State *lua, struct rkv_script_run *run, struct rkv_bytes source,
                    struct compiled_script *script)
{
    if (!rkv_shebang_read(&source, &script->flags, run->command->out))
        return false;
    if (rkv_vm_compile(lua, source, CHUNK_NAME) != 0) {
        reply_error(lua, run->command->out, "ERR Error compiling script (new function): ");
        return false;
    }
    script->id = run->id;
    script->function = luaL_ref(lua, LUA_REGISTRYINDEX);
    interpreter_of(lua)->count++;
    return true;
}

static bool find_in_cache(lua_State *lua, struct rkv_script_run *run,
                          struct compiled_script *script)
{
    struct rkv_bytes source = {0};
    if (!rkv_script_cache_find(run->cache, &run->id, script->function ? NULL : &source)) {
        rkv_reply_error(run->command->out, RKV_NO_SCRIPT);
        return false;
    }
    if (script->function)
        return true;
    if (!(interpreter_of(lua)->source = (void *)source.data))
        rkv_vm_stop(lua, RKV_VM_OUT_OF_MEMORY);
    return compile(lua, run, source, script);
}

static bool add_to_cache(lua_State *lua, struct rkv_script_run *run, struct compiled_script *script,
                         enum rkv_script_kind kind)
{
    if (!script->function && !compile(lua, run, run->source, script))
        return false;
    if (!rkv_script_cache_add(run->cache, &run->id, run->source, kind))
        rkv_vm_stop(lua, RKV_VM_OUT_OF_MEMORY);
    return true;
}

/* NULL once it has replied with the error. A script that is in use takes no lock. */
static const struct compiled_script *find_script(lua_State *lua, struct rkv_script_run *run)
{
    struct compiled_script *script = place_of(interpreter_of(lua), &run->id);
    uint64_t generation = rkv_script_cache_generation(run->cache);
    if (script->function && script->generation == generation)
        return script;
    if (run->source.data ? !add_to_cache(lua, run, script, RKV_SCRIPT_EVALUATED)
                         : !find_in_cache(lua, run, script))
        return NULL;
    script->generation = generation;
    return script;
}

/* ---- Running */

static void set_global_list(lua_State *lua, int name, const struct rkv_bytes *words, size_t count)
{
    lua_pushvalue(lua, name);
    lua_createtable(lua, (int)count, 0);
    for (size_t i = 0; i < count; i++) {
        rkv_vm_poll_at(lua, i);
        rkv_lua_push_bytes(lua, name == KEYS_NAME ? rkv_key_shown(words[i]) : words[i]);
        lua_rawseti(lua, -2, (int)i + 1);
    }
    lua_rawset(lua, GLOBALS);
}

/* The error, or NULL. */
static const char *check_flags(const struct rkv_script_run *run)
{
    const struct rkv_resp_client *client = run->command->client;
    bool may_write = (run->flags & RKV_SCRIPT_HAS_SHEBANG) && !(run->flags & RKV_SCRIPT_NO_WRITES);
    if ((run->flags & RKV_SCRIPT_NO_CLUSTER) && rkv_is_clustered(client->base.service))
        return "ERR Can not run script on cluster, 'no-cluster' flag is set.";
    if (may_write && run->read_only)
        return "ERR Can not execute a script with write flag using *_ro command.";
    return NULL;
}

static void open_once(lua_State *lua)
{
    if (lua_gettop(lua))
        return;
    rkv_script_api_open(lua);
    rkv_sandbox_open(lua);
    lua_pushliteral(lua, "KEYS");
    lua_pushliteral(lua, "ARGV");
    lua_pushcfunction(lua, locate_error);
}

static void run_script(lua_State *lua, void *context)
{
    struct rkv_script_run *run = context;
    const struct rkv_command *command = run->command;
    open_once(lua);
    const struct compiled_script *script = find_script(lua, run);
    if (!script)
        return;
    run->flags = script->flags;
    const char *why = check_flags(run);
    if (why) {
        rkv_reply_error(command->out, "%s", why);
        return;
    }
    run->read_only |= (run->flags & RKV_SCRIPT_NO_WRITES) != 0;
    const struct rkv_bytes *keys = command->words + RKV_SCRIPT_FIRST_KEY;
    set_global_list(lua, KEYS_NAME, keys, run->key_count);
    set_global_list(lua, ARGV_NAME, keys + run->key_count,
                    command->count - RKV_SCRIPT_FIRST_KEY - run->key_count);
    rkv_vm_of(lua)->random = run->seed;
    lua_rawgeti(lua, LUA_REGISTRYINDEX, script->function);
    int code = lua_pcall(lua, 0, 1, ERROR_HANDLER);
    if (code) {
        reply_error(lua, command->out, code == LUA_ERRRUN ? "" : "ERR Error running script: ");
        return;
    }
    rkv_reply_lua_result(command->out, lua, run->reply->resp3);
}

static void load_script(lua_State *lua, void *context)
{
    struct rkv_script_run *run = context;
    open_once(lua);
    if (add_to_cache(lua, run, place_of(interpreter_of(lua), &run->id),
                     run->read_only ? RKV_SCRIPT_EVALUATED : RKV_SCRIPT_LOADED))
        rkv_reply_bulk(run->command->out, (struct rkv_bytes){run->id.hex, sizeof run->id.hex});
}

/* ---- The state's life */

static struct rkv_interpreter *open_interpreter(void)
{
    struct rkv_interpreter *interpreter = calloc(1, sizeof *interpreter);
    if (!interpreter || !rkv_vm_open(&interpreter->vm)) {
        free(interpreter);
        return NULL;
    }
    interpreter->reply.spare = &interpreter->spare;
    return interpreter;
}

void rkv_interpreter_close(struct rkv_interpreter *interpreter)
{
    if (!interpreter)
        return;
    rkv_output_clear(&interpreter->reply);
    rkv_vm_close(&interpreter->vm);
    free(interpreter->spare);
    free(interpreter);
}

static struct rkv_script_outcome enter(struct rkv_interpreter **place,
                                       const struct rkv_vm_limits *limits,
                                       void (*body)(lua_State *lua, void *context))
{
    struct rkv_script_run *run = limits->context;
    if (!*place && !(*place = open_interpreter()))
        return (struct rkv_script_outcome){.stop = RKV_VM_OUT_OF_MEMORY};
    struct rkv_interpreter *interpreter = *place;
    struct rkv_vm *vm = &interpreter->vm;
    run->reply = &interpreter->reply;
    run->reply->resp3 = false;
    run->reply->heap_bytes_max = limits->bytes;
    struct rkv_script_outcome outcome = {.stop = rkv_vm_run(vm, limits, body)};
    outcome.ns = vm->ran_ns;
    if (interpreter->source) {
        free(interpreter->source);
        interpreter->source = NULL;
    }
    if (vm->spoiled || vm->bloated || vm->bytes > IDLE_BYTES_MAX ||
        interpreter->count == COMPILED_MAX) {
        rkv_interpreter_close(interpreter);
        *place = NULL;
    } else {
        lua_settop(vm->lua, RESIDENTS);
    }
    return outcome;
}

struct rkv_script_outcome rkv_interpreter_run(struct rkv_interpreter **interpreter,
                                              const struct rkv_vm_limits *limits)
{
    return enter(interpreter, limits, run_script);
}

struct rkv_script_outcome rkv_interpreter_load(struct rkv_interpreter **interpreter,
                                               const struct rkv_vm_limits *limits)
{
    return enter(interpreter, limits, load_script);
}
