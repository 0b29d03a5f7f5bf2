/* A guard is a C function that stands in for one of a library's, and checks its arguments. */
#ifndef RKV_SERVER_SCRIPT_GUARD_H
#define RKV_SERVER_SCRIPT_GUARD_H

#include "server/frontend/redis/script/vm.h"

/* Replaces a function of the table at the top of the stack. The guard gets the original's first
 * upvalue as its own, since the original will run in the guard's frame. */
static inline void rkv_guard_install(lua_State *lua, const char *name, lua_CFunction guard)
{
    lua_getfield(lua, -1, name);
    RKV_ASSERT(lua_iscfunction(lua, -1));
    if (!lua_getupvalue(lua, -1, 1))
        lua_pushnil(lua);
    lua_insert(lua, -2);
    lua_pushcclosure(lua, guard, 2);
    lua_setfield(lua, -2, name);
}

/* Runs the original. Its errors name the script's line, as if there were no guard. */
static inline int rkv_guard_pass(lua_State *lua)
{
    return lua_tocfunction(lua, lua_upvalueindex(2))(lua);
}

#endif
