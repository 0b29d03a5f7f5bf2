/* The table `redis`, through which a script reaches the server. */
#ifndef RKV_SERVER_SCRIPT_API_H
#define RKV_SERVER_SCRIPT_API_H

#include "server/frontend/redis/script/run.h"
#include "server/frontend/redis/script/vm.h"

/* Pushes it. Its functions take the context of the state's limits for their rkv_script_run. */
void rkv_script_api_open(lua_State *lua);

#endif
