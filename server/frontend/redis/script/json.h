/* The library cjson. It takes its buffers from the heap by itself, so guards keep it within the
 * script's limits. */
#ifndef RKV_SERVER_SCRIPT_JSON_H
#define RKV_SERVER_SCRIPT_JSON_H

#include "server/frontend/redis/script/vm.h"

/* Pushes the library's table. */
void rkv_json_open(lua_State *lua);

#endif
