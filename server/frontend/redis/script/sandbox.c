#include "server/frontend/redis/script/sandbox.h"

#include <lualib.h>

#include "common/base/decimal.h"
#include "server/frontend/redis/script/guard.h"
#include "server/frontend/redis/script/json.h"
#include "server/frontend/redis/script/patterns.h"

#define READ_ONLY "Attempt to modify a readonly table"

int luaopen_bit(lua_State *lua); /* it has no header */

/* ---- Read-only tables. A script gets an empty table that looks things up in the true one. */

static int refuse_change(lua_State *lua)
{
    return luaL_error(lua, READ_ONLY);
}

/* Replaces the table at the top of the stack by its view. */
static void make_view(lua_State *lua)
{
    lua_newtable(lua);
    lua_newtable(lua);
    lua_pushvalue(lua, -3);
    lua_setfield(lua, -2, "__index");
    lua_pushcfunction(lua, refuse_change);
    lua_setfield(lua, -2, "__newindex");
    lua_pushboolean(lua, false);
    lua_setfield(lua, -2, "__metatable");
    lua_setmetatable(lua, -2);
    lua_remove(lua, -2);
}

static bool is_view(lua_State *lua, int index)
{
    if (!luaL_getmetafield(lua, index, "__newindex"))
        return false;
    bool is = lua_tocfunction(lua, -1) == refuse_change;
    lua_pop(lua, 1);
    return is;
}

/* For the functions that change their first argument without asking its metatable. */
static int guard_change(lua_State *lua)
{
    return is_view(lua, 1) ? refuse_change(lua) : rkv_guard_pass(lua);
}

/* For those that read it so, and do not return it. */
static int guard_raw_read(lua_State *lua)
{
    if (is_view(lua, 1) && luaL_getmetafield(lua, 1, "__index"))
        lua_replace(lua, 1);
    return rkv_guard_pass(lua);
}

static int guard_pairs(lua_State *lua)
{
    if (!is_view(lua, 1))
        return rkv_guard_pass(lua);
    lua_getglobal(lua, "next");
    lua_pushvalue(lua, 1);
    return 2;
}

static int refuse_unknown_global(lua_State *lua)
{
    if (!lua_isstring(lua, 2))
        return luaL_error(lua, "the name of a global must be a string or a number");
    return luaL_error(lua, "Script attempted to access nonexistent global variable '%s'",
                      lua_tostring(lua, 2));
}

/* ---- The base library */

static int load_text(lua_State *lua, int index, const char *name)
{
    if (rkv_vm_compile(lua, rkv_lua_bytes(lua, index), name) == 0)
        return 1;
    lua_pushnil(lua);
    lua_insert(lua, -2);
    return 2;
}

static int base_loadstring(lua_State *lua)
{
    const char *source = luaL_checkstring(lua, 1);
    return load_text(lua, 1, luaL_optstring(lua, 2, source));
}

static int base_load(lua_State *lua)
{
    const char *name = luaL_optstring(lua, 2, "=(load)");
    luaL_checktype(lua, 1, LUA_TFUNCTION);
    luaL_Buffer source;
    luaL_buffinit(lua, &source);
    for (bool more = true; more;) {
        lua_pushvalue(lua, 1);
        lua_call(lua, 0, 1);
        if (!lua_isnil(lua, -1) && !lua_isstring(lua, -1))
            return luaL_error(lua, "reader function must return a string");
        more = lua_objlen(lua, -1) > 0;
        if (more)
            luaL_addvalue(&source);
    }
    lua_pop(lua, 1);
    luaL_pushresult(&source);
    return load_text(lua, -1, name);
}

/* As in Redis, it turns a command's error, which is a table, into its text. */
static int guard_pcall(lua_State *lua)
{
    int results = rkv_guard_pass(lua);
    if (!lua_toboolean(lua, 1) && lua_istable(lua, 2)) {
        lua_getfield(lua, 2, "err");
        if (lua_isstring(lua, -1))
            lua_replace(lua, 2);
        lua_settop(lua, 2);
    }
    return results;
}

/* Scripts mostly give it short integers, on which Lua would run strtod() twice. */
static int guard_tonumber(lua_State *lua)
{
    int64_t number;
    if (lua_gettop(lua) != 1 || lua_type(lua, 1) != LUA_TSTRING ||
        !rkv_parse_integer(rkv_lua_bytes(lua, 1), &number))
        return rkv_guard_pass(lua);
    lua_pushnumber(lua, (lua_Number)number);
    return 1;
}

static int guard_collectgarbage(lua_State *lua)
{
    const char *what = luaL_optstring(lua, 1, "collect");
    rkv_vm_of(lua)->bloated |= strcmp(what, "collect") != 0 && strcmp(what, "count") != 0;
    return rkv_guard_pass(lua);
}

/* Lua's own check of the count overflows (CVE-2025-46817). */
static int guard_unpack(lua_State *lua)
{
    luaL_checktype(lua, 1, LUA_TTABLE);
    int64_t first = luaL_optint(lua, 2, 1), last = luaL_optint(lua, 3, (int)lua_objlen(lua, 1));
    if (last - first >= LUAI_MAXCSTACK)
        return luaL_error(lua, "too many results to unpack");
    return rkv_guard_pass(lua);
}

/* ---- Functions that could loop for minutes with no call and no allocation */

static int string_rep(lua_State *lua)
{
    size_t length;
    const char *piece = luaL_checklstring(lua, 1, &length);
    int count = luaL_checkint(lua, 2);
    size_t total = count > 0 ? length * (size_t)count : 0;
    char *whole = lua_newuserdata(lua, total);
    memcpy(whole, piece, rkv_min(length, total));
    for (size_t done = length; done < total; done *= 2)
        memcpy(whole + done, whole, rkv_min(done, total - done));
    lua_pushlstring(lua, whole, total);
    return 1;
}

/* table.insert and table.remove shift every index up to the table's length, which gaps can put at
 * 2^30. A table with no gaps could not have that many in the memory that is in use. */
static int guard_shift(lua_State *lua, int arguments)
{
    if (lua_gettop(lua) >= arguments && lua_istable(lua, 1) && lua_isnumber(lua, 2)) {
        int64_t shifted = (int64_t)lua_objlen(lua, 1) - luaL_checkint(lua, 2);
        luaL_argcheck(lua, shifted <= (int64_t)(rkv_vm_of(lua)->bytes / sizeof(lua_Number)), 2,
                      "position out of bounds");
    }
    return guard_change(lua);
}

static int guard_insert(lua_State *lua)
{
    return guard_shift(lua, 3);
}

static int guard_remove(lua_State *lua)
{
    return guard_shift(lua, 2);
}

static int is_less(lua_State *lua)
{
    lua_pushboolean(lua, lua_lessthan(lua, 1, 2));
    return 1;
}

/* Each comparison becomes a call, at which the limits are checked. */
static int guard_sort(lua_State *lua)
{
    if (lua_istable(lua, 1) && lua_isnoneornil(lua, 2)) {
        lua_settop(lua, 1);
        lua_pushcfunction(lua, is_less);
    }
    return guard_change(lua);
}

/* ---- math and bit */

/* The generator of drand48(), so that a seed gives the numbers that it gives in Redis. */
static int math_random(lua_State *lua)
{
    uint64_t *state = &rkv_vm_of(lua)->random;
    *state = (*state * 0x5deece66d + 11) & ((1ULL << 48) - 1);
    lua_Number share = (lua_Number)((*state >> 17) % INT32_MAX) / INT32_MAX;
    int count = lua_gettop(lua);
    if (count > 2)
        return luaL_error(lua, "wrong number of arguments");
    if (count) {
        int64_t least = count == 2 ? luaL_checkint(lua, 1) : 1, most = luaL_checkint(lua, count);
        luaL_argcheck(lua, least <= most, count, "interval is empty");
        share = (lua_Number)(least + (int64_t)(share * (lua_Number)(most - least + 1)));
    }
    lua_pushnumber(lua, share);
    return 1;
}

static int math_randomseed(lua_State *lua)
{
    rkv_vm_of(lua)->random = (uint64_t)(uint32_t)luaL_checkint(lua, 1) << 16 | 0x330e;
    return 0;
}

/* With a width of -2^31 it writes outside its buffer (CVE-2024-31449). Eight digits are all. */
static int guard_tohex(lua_State *lua)
{
    lua_Number width = luaL_optnumber(lua, 2, 8);
    if (!(width >= -8 && width <= 8)) {
        lua_pushinteger(lua, width < 0 ? -8 : 8);
        lua_replace(lua, 2);
    }
    return rkv_guard_pass(lua);
}

/* ---- Putting it together. Each library is edited at the top of the stack. */

static void open_library(lua_State *lua, lua_CFunction open, const char *name)
{
    lua_pushcfunction(lua, open);
    lua_call(lua, 0, 0);
    lua_getglobal(lua, name);
}

static void set_function(lua_State *lua, const char *name, lua_CFunction function)
{
    if (function)
        lua_pushcfunction(lua, function);
    else
        lua_pushnil(lua);
    lua_setfield(lua, -2, name);
}

static void publish(lua_State *lua, const char *name)
{
    make_view(lua);
    lua_setglobal(lua, name);
}

static void open_base(lua_State *lua)
{
    /* The last makes objects with finalizers, which run with no hook and so with no limit. */
    static const char *const absent[] = {"dofile",  "loadfile", "print",
                                         "getfenv", "setfenv",  "newproxy"};
    open_library(lua, luaopen_base, "_G");
    for (size_t i = 0; i < RKV_COUNT(absent); i++)
        set_function(lua, absent[i], NULL);
    set_function(lua, "load", base_load);
    set_function(lua, "loadstring", base_loadstring);
    rkv_guard_install(lua, "collectgarbage", guard_collectgarbage);
    rkv_guard_install(lua, "next", guard_raw_read);
    rkv_guard_install(lua, "pairs", guard_pairs);
    rkv_guard_install(lua, "pcall", guard_pcall);
    rkv_guard_install(lua, "rawget", guard_raw_read);
    rkv_guard_install(lua, "rawset", guard_change);
    rkv_guard_install(lua, "setmetatable", guard_change);
    rkv_guard_install(lua, "tonumber", guard_tonumber);
    rkv_guard_install(lua, "unpack", guard_unpack);
    lua_pop(lua, 1);
    lua_getglobal(lua, "coroutine");
    publish(lua, "coroutine");
}

static void open_string(lua_State *lua)
{
    open_library(lua, luaopen_string, "string");
    rkv_patterns_install(lua);
    set_function(lua, "rep", string_rep);
    publish(lua, "string");

    /* The metatable of all strings leads to the true table, so getmetatable() gives a likeness. */
    lua_pushliteral(lua, "");
    lua_getmetatable(lua, -1);
    lua_newtable(lua);
    lua_getglobal(lua, "string");
    lua_setfield(lua, -2, "__index");
    make_view(lua);
    lua_setfield(lua, -2, "__metatable");
    lua_pop(lua, 2);
}

static void open_others(lua_State *lua)
{
    open_library(lua, luaopen_table, "table");
    rkv_guard_install(lua, "insert", guard_insert);
    rkv_guard_install(lua, "remove", guard_remove);
    rkv_guard_install(lua, "sort", guard_sort);
    publish(lua, "table");

    open_library(lua, luaopen_math, "math");
    set_function(lua, "random", math_random);
    set_function(lua, "randomseed", math_randomseed);
    publish(lua, "math");

    open_library(lua, luaopen_bit, "bit");
    rkv_guard_install(lua, "tohex", guard_tohex);
    publish(lua, "bit");

    rkv_json_open(lua);
    publish(lua, "cjson");
}

void rkv_sandbox_open(lua_State *lua)
{
    publish(lua, "redis");
    open_base(lua);
    open_string(lua);
    open_others(lua);

    lua_pushvalue(lua, LUA_GLOBALSINDEX);
    lua_newtable(lua);
    set_function(lua, "__index", refuse_unknown_global);
    lua_setmetatable(lua, -2);
    lua_pushvalue(lua, -1);
    make_view(lua);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, -3, "_G");
    lua_replace(lua, LUA_GLOBALSINDEX);
}
