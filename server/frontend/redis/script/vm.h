/* A Lua state, and the limits of time and memory on what runs in it.
 *
 * A script can catch any Lua error, so a limit is not one. It jumps straight out of Lua, to
 * rkv_vm_run(), and the state is then good only for closing. */
#ifndef RKV_SERVER_SCRIPT_VM_H
#define RKV_SERVER_SCRIPT_VM_H

#include <lauxlib.h>
#include <lua.h>
#include <setjmp.h>

#include "common/base/util.h"

#define RKV_VM_BLOCK_SIZES 6

enum rkv_vm_stop {
    RKV_VM_RAN, /* to its end */
    RKV_VM_OUT_OF_TIME,
    RKV_VM_OUT_OF_MEMORY,
    RKV_VM_INTERRUPTED,
    RKV_VM_ABANDONED, /* by a C function, which has noted why */
};

struct rkv_vm_limits {
    uint64_t ns, bytes;
    bool (*is_interrupted)(void *context); /* optional */
    void *context;
};

/* For one thread at a time. */
struct rkv_vm {
    lua_State *lua;
    uint64_t bytes;  /* of Lua's heap */
    uint64_t random; /* the state of math.random */
    bool spoiled;    /* it must run no other script, as that could see what this one left */
    bool bloated;    /* it may hold much memory, which only closing it frees */

    /* Short blocks that Lua has freed, by size. Each starts with a pointer to the next. */
    struct rkv_spare_blocks {
        void *first;
        size_t count;
    } spare[RKV_VM_BLOCK_SIZES];

    /* Of the present run. */
    struct rkv_vm_limits limits;
    /* A string that C code is parsing, which would leak if it were refused memory. At a limit the
     * string is wiped instead, so that the code fails in its own way. */
    struct rkv_bytes being_parsed;
    unsigned allocations;
    int poll_instructions;
    uint64_t bytes_max, collect_at_bytes;
    uint64_t started_ns, ran_ns; /* by a clock that moves only every `tick_ns` */
    uint64_t tick_ns;
    enum rkv_vm_stop stop;
    jmp_buf exit;
};

/* With no libraries. False if there is no memory. */
bool rkv_vm_open(struct rkv_vm *vm);
void rkv_vm_close(struct rkv_vm *vm);

/* All use of the state happens within `body`, which may be left at any call of Lua's. */
enum rkv_vm_stop rkv_vm_run(struct rkv_vm *vm, const struct rkv_vm_limits *limits,
                            void (*body)(lua_State *lua, void *context));

/* ---- Within a run */

static inline struct rkv_vm *rkv_vm_of(lua_State *lua)
{
    void *vm;
    lua_getallocf(lua, &vm);
    return vm;
}

_Noreturn void rkv_vm_stop(lua_State *lua, enum rkv_vm_stop why);

/* Ends the run if it has passed a limit. C code that may take long calls it now and then. */
void rkv_vm_poll(lua_State *lua);

/* For each element of a list of strings. Lua hashes only part of a long one, so making many that
 * are alike takes quadratic time. */
static inline void rkv_vm_poll_at(lua_State *lua, size_t element)
{
    if (element % 32 == 31)
        rkv_vm_poll(lua);
}

/* As luaL_loadbuffer(), but it refuses bytecode, with which a script could reach any memory. */
int rkv_vm_compile(lua_State *lua, struct rkv_bytes source, const char *name);

static inline struct rkv_bytes rkv_lua_bytes(lua_State *lua, int index)
{
    struct rkv_bytes bytes;
    bytes.data = lua_tolstring(lua, index, &bytes.size);
    return bytes;
}

static inline void rkv_lua_push_bytes(lua_State *lua, struct rkv_bytes bytes)
{
    lua_pushlstring(lua, bytes.size ? bytes.data : "", bytes.size);
}

#endif
