#include "server/frontend/redis/script/vm.h"

#include <stdlib.h>

#include "common/base/clock.h"

#define POLL_INSTRUCTIONS 100
#define SOURCE_PIECE_BYTES 1024

/* It moves every few milliseconds, and costs a fraction of the exact one. */
static uint64_t coarse_ns(void)
{
    return rkv_clock_ns(CLOCK_MONOTONIC_COARSE);
}

static bool must_stop(struct rkv_vm *vm)
{
    vm->ran_ns = coarse_ns() - vm->started_ns;
    if (!vm->stop && vm->ran_ns > vm->limits.ns + vm->tick_ns)
        vm->stop = RKV_VM_OUT_OF_TIME;
    if (!vm->stop && vm->limits.is_interrupted && vm->limits.is_interrupted(vm->limits.context))
        vm->stop = RKV_VM_INTERRUPTED;
    return vm->stop;
}

void rkv_vm_stop(lua_State *lua, enum rkv_vm_stop why)
{
    struct rkv_vm *vm = rkv_vm_of(lua);
    vm->stop = why;
    longjmp(vm->exit, 1);
}

void rkv_vm_poll(lua_State *lua)
{
    struct rkv_vm *vm = rkv_vm_of(lua);
    if (must_stop(vm))
        rkv_vm_stop(lua, vm->stop);
}

static void plan_collection(struct rkv_vm *vm)
{
    uint64_t room = vm->bytes_max - rkv_min(vm->bytes, vm->bytes_max);
    vm->collect_at_bytes = vm->bytes + rkv_max(room / 2, vm->limits.bytes / 16);
}

static void watch(lua_State *lua, int instructions);

/* Lua's own collector lags far behind a script that makes long strings, and cannot be run from
 * within an allocation. So garbage is collected here, well before it could count as use. */
static void hook(lua_State *lua, lua_Debug *event)
{
    (void)event;
    struct rkv_vm *vm = rkv_vm_of(lua);
    if (must_stop(vm))
        rkv_vm_stop(lua, vm->stop);
    if (vm->bytes > vm->collect_at_bytes) {
        lua_gc(lua, LUA_GCCOLLECT, 0);
        plan_collection(vm);
    }
    if (lua_gethookcount(lua) != POLL_INSTRUCTIONS)
        watch(lua, POLL_INSTRUCTIONS);
}

/* Calls count too, since a C function such as table.sort may do nothing but call another. */
static void watch(lua_State *lua, int instructions)
{
    lua_sethook(lua, hook, LUA_MASKCOUNT | LUA_MASKCALL, instructions);
}

static void *allocate(void *context, void *old, size_t old_bytes, size_t bytes)
{
    struct rkv_vm *vm = context;
    uint64_t after = vm->bytes - old_bytes + bytes;
    if (!bytes) {
        free(old);
        vm->bytes = after;
        return NULL;
    }
    if (bytes > old_bytes && after > rkv_min(vm->collect_at_bytes, vm->bytes_max)) {
        watch(vm->lua, 1);
        if (after > vm->bytes_max)
            vm->stop = RKV_VM_OUT_OF_MEMORY;
        if (after > vm->bytes_max + vm->grace_bytes)
            return NULL;
    }
    void *made = old ? realloc(old, bytes) : malloc(bytes);
    if (made)
        vm->bytes = after;
    else
        vm->stop = RKV_VM_OUT_OF_MEMORY;
    return made;
}

/* For an error outside any lua_pcall(), where only memory can fail. */
static int panic(lua_State *lua)
{
    rkv_vm_stop(lua, RKV_VM_OUT_OF_MEMORY);
}

bool rkv_vm_open(struct rkv_vm *vm)
{
    struct timespec tick;
    RKV_ASSERT(clock_getres(CLOCK_MONOTONIC_COARSE, &tick) == 0);
    *vm = (struct rkv_vm){
        .bytes_max = UINT64_MAX, .collect_at_bytes = UINT64_MAX, .tick_ns = (uint64_t)tick.tv_nsec};
    vm->lua = lua_newstate(allocate, vm);
    if (!vm->lua)
        return false;
    lua_atpanic(vm->lua, panic);
    watch(vm->lua, POLL_INSTRUCTIONS);
    return true;
}

void rkv_vm_close(struct rkv_vm *vm)
{
    /* The libraries' finalizers must be able to run. */
    vm->bytes_max = vm->collect_at_bytes = UINT64_MAX;
    lua_sethook(vm->lua, NULL, 0, 0);
    lua_close(vm->lua);
}

enum rkv_vm_stop rkv_vm_run(struct rkv_vm *vm, const struct rkv_vm_limits *limits,
                            void (*body)(lua_State *lua, void *context))
{
    vm->limits = *limits;
    vm->grace_bytes = 0;
    vm->bytes_max = vm->bytes + limits->bytes;
    vm->started_ns = coarse_ns();
    vm->ran_ns = 0;
    plan_collection(vm);
    if (!setjmp(vm->exit))
        body(vm->lua, vm->limits.context);
    vm->spoiled |= vm->stop != RKV_VM_RAN;
    return vm->stop;
}

/* Some sources take quadratic time to compile. A jump from here would leak the parser's buffer, so
 * at a limit the source just ends. */
static const char *read_piece(lua_State *lua, void *context, size_t *bytes)
{
    struct rkv_bytes *rest = context;
    const char *piece = rest->data;
    *bytes = must_stop(rkv_vm_of(lua)) ? 0 : rkv_min(rest->size, SOURCE_PIECE_BYTES);
    if (!*bytes)
        return NULL;
    *rest = (struct rkv_bytes){piece + *bytes, rest->size - *bytes};
    return piece;
}

int rkv_vm_compile(lua_State *lua, struct rkv_bytes source, const char *name)
{
    if (source.size && *(const char *)source.data == LUA_SIGNATURE[0]) {
        lua_pushliteral(lua, "a script may not load bytecode");
        return LUA_ERRSYNTAX;
    }
    /* The parser forgets to keep the name from the collector (CVE-2025-49844). */
    lua_pushstring(lua, name);
    int code = lua_load(lua, read_piece, &source, name);
    rkv_vm_poll(lua);
    lua_remove(lua, -2);
    return code;
}
