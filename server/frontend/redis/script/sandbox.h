/* The world that a script sees: libraries that reach neither files nor the process, and globals
 * that it cannot change, so that nothing passes from one script to the next. */
#ifndef RKV_SERVER_SCRIPT_SANDBOX_H
#define RKV_SERVER_SCRIPT_SANDBOX_H

#include "server/frontend/redis/script/vm.h"

/* For a new state. Pops the table `redis`, and pushes the true table of globals, through which the
 * server can set KEYS and ARGV. */
void rkv_sandbox_open(lua_State *lua);

#endif
