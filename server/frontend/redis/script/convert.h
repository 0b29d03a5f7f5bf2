/* Between Redis's replies and Lua's values, by the rules of Redis 7.0. */
#ifndef RKV_SERVER_SCRIPT_CONVERT_H
#define RKV_SERVER_SCRIPT_CONVERT_H

#include "server/frontend/redis/protocol/output.h"
#include "server/frontend/redis/script/vm.h"

/* Pushes the one whole reply that `reply` holds, and empties that. Returns whether it is an error.
 */
bool rkv_lua_push_reply(lua_State *lua, struct rkv_output *reply);

/* Pushes a table with one field, such as {ok = text}. */
void rkv_lua_push_tagged(lua_State *lua, const char *tag, struct rkv_bytes text);

/* Pops a value, and replies with it. `booleans` says that the script has chosen RESP3. */
void rkv_reply_lua_result(struct rkv_output *out, lua_State *lua, bool booleans);

/* A status or an error of any length, by its first character. Line ends become spaces. */
void rkv_reply_script_line(struct rkv_output *out, char kind, struct rkv_bytes text);

#endif
