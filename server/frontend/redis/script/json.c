#include "server/frontend/redis/script/json.h"

#include "server/frontend/redis/script/guard.h"

#define DEPTH_MAX 1000 /* cjson's default; it recurses on the C stack */

/* cjson counts in ints, and doubles its buffer. */
#define BUFFER_BYTES_MAX (512 * RKV_MIB)

/* The buffer stays with the Lua state, so one that has grown past this costs the state. */
#define KEPT_BYTES_MAX RKV_MIB

#define ESCAPE_BYTES 6 /* \u0000 */
#define NUMBER_BYTES 24
#define POLL_VALUES 4096

int luaopen_cjson(lua_State *lua); /* it has no header */

/* An upper bound on what encoding takes. A table that holds another one twice, forty times over, is
 * small in Lua and terabytes in JSON. */
struct estimate {
    uint64_t bytes, bytes_max, longest_string, values;
    bool too_deep; /* so cjson will give up there too */
};

static void add_bytes(lua_State *lua, struct estimate *estimate, uint64_t bytes)
{
    estimate->bytes += bytes;
    if (estimate->bytes > estimate->bytes_max ||
        estimate->bytes + ESCAPE_BYTES * estimate->longest_string > BUFFER_BYTES_MAX)
        rkv_vm_stop(lua, RKV_VM_OUT_OF_MEMORY);
    if (++estimate->values % POLL_VALUES == 0)
        rkv_vm_poll(lua);
}

static void add_scalar(lua_State *lua, struct estimate *estimate, int index)
{
    uint64_t bytes = NUMBER_BYTES;
    if (lua_type(lua, index) == LUA_TSTRING) {
        struct rkv_bytes text = rkv_lua_bytes(lua, index);
        estimate->longest_string = rkv_max(estimate->longest_string, text.size);
        bytes = text.size + 3;
        for (const uint8_t *at = text.data, *end = at + text.size; at < end; at++)
            bytes += *at < ' ' || *at == 0x7f ? ESCAPE_BYTES - 1U
                                              : (*at == '"' || *at == '\\' || *at == '/');
    }
    add_bytes(lua, estimate, bytes);
}

/* Of the value at the top of the stack. */
static void add_value(lua_State *lua, struct estimate *estimate, int depth)
{
    if (!lua_istable(lua, -1)) {
        add_scalar(lua, estimate, -1);
        return;
    }
    if (depth > DEPTH_MAX) {
        estimate->too_deep = true;
        return;
    }
    luaL_checkstack(lua, 3, "cannot serialise");
    lua_Number last = 0;
    uint64_t count = 0;
    for (lua_pushnil(lua); !estimate->too_deep && lua_next(lua, -2); lua_pop(lua, 1), count++) {
        if (lua_type(lua, -2) == LUA_TNUMBER && lua_tonumber(lua, -2) > last)
            last = lua_tonumber(lua, -2);
        add_scalar(lua, estimate, -2);
        add_value(lua, estimate, depth + 1);
    }
    /* An array's gaps are written as null. Unless a script changes that, few are allowed. */
    uint64_t gaps = last > INT32_MAX ? INT32_MAX : (uint64_t)last;
    add_bytes(lua, estimate,
              3 + sizeof "null" * (rkv_vm_of(lua)->spoiled ? gaps : rkv_min(gaps, 2 * count + 10)));
}

static int guard_encode(lua_State *lua)
{
    struct rkv_vm *vm = rkv_vm_of(lua);
    struct estimate estimate = {.bytes_max = vm->limits.bytes};
    int count = lua_gettop(lua);
    if (count == 1)
        add_value(lua, &estimate, 1);
    if (estimate.too_deep)
        return luaL_error(lua, "Cannot serialise, excessive nesting (%d)", DEPTH_MAX + 1);
    vm->bloated |= estimate.bytes > KEPT_BYTES_MAX;
    return rkv_guard_pass(lua);
}

static int guard_decode(lua_State *lua)
{
    struct rkv_vm *vm = rkv_vm_of(lua);
    if (lua_gettop(lua) != 1 || !lua_isstring(lua, 1))
        return rkv_guard_pass(lua);
    struct rkv_bytes text = rkv_lua_bytes(lua, 1);
    if (text.size > BUFFER_BYTES_MAX)
        rkv_vm_stop(lua, RKV_VM_OUT_OF_MEMORY);
    lua_pushvalue(lua, lua_upvalueindex(2));
    lua_pushvalue(lua, 1);
    vm->being_parsed = text;
    int code = lua_pcall(lua, 1, 1, 0);
    vm->being_parsed = (struct rkv_bytes){0};
    rkv_vm_poll(lua);
    return code ? luaL_error(lua, "%s", lua_tostring(lua, -1)) : 1;
}

/* A setting lasts for the script that made it. */
static int guard_setting(lua_State *lua)
{
    rkv_vm_of(lua)->spoiled |= lua_gettop(lua) > 0;
    return rkv_guard_pass(lua);
}

static int guard_depth(lua_State *lua)
{
    luaL_argcheck(lua, lua_tonumber(lua, 1) <= DEPTH_MAX, 1, "the depth is at most 1000");
    return guard_setting(lua);
}

/* Without the kept buffer, a failure of Lua's memory would leak one. No result depends on it. */
static int guard_keep_buffer(lua_State *lua)
{
    lua_settop(lua, 0);
    return rkv_guard_pass(lua);
}

void rkv_json_open(lua_State *lua)
{
    static const luaL_Reg guards[] = {
        {"encode", guard_encode},
        {"decode", guard_decode},
        {"encode_max_depth", guard_depth},
        {"decode_max_depth", guard_depth},
        {"encode_keep_buffer", guard_keep_buffer},
        {"encode_sparse_array", guard_setting},
        {"encode_number_precision", guard_setting},
        {"encode_invalid_numbers", guard_setting},
        {"decode_invalid_numbers", guard_setting},
    };
    lua_pushcfunction(lua, luaopen_cjson);
    lua_call(lua, 0, 1);
    for (size_t i = 0; i < RKV_COUNT(guards); i++)
        rkv_guard_install(lua, guards[i].name, guards[i].func);
    lua_pushnil(lua);
    lua_setfield(lua, -2, "new"); /* it would give a copy with no guards */
}
