/* string.find, match, gmatch and gsub. Lua's own cannot be stopped, though a short pattern can keep
 * them busy for years, and a long one overflows their stack. */
#ifndef RKV_SERVER_SCRIPT_PATTERNS_H
#define RKV_SERVER_SCRIPT_PATTERNS_H

#include "server/frontend/redis/script/vm.h"

/* Puts them in the table at the top of the stack. */
void rkv_patterns_install(lua_State *lua);

#endif
