#include "server/frontend/redis/script/vm.h"

#include <stdlib.h>

#include "common/base/clock.h"

/* One instruction can take long, such as a comparison of long strings. */
#define POLL_INSTRUCTIONS 100
#define POLL_INSTRUCTIONS_WITH_LONG_BLOCKS 10
#define LONG_BLOCK_BYTES RKV_MIB

#define POLL_ALLOCATIONS 32
#define SPARE_BLOCKS_MAX 4096 /* of each size */
#define COLLECTOR_PAUSE_PERCENT 300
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
    if (lua_gethookcount(lua) != vm->poll_instructions)
        watch(lua, vm->poll_instructions);
}

/* Calls count too, since a C function such as table.sort may do nothing but call another. */
static void watch(lua_State *lua, int instructions)
{
    lua_sethook(lua, hook, LUA_MASKCOUNT | LUA_MASKCALL, instructions);
}

/* ---- Memory. A short script spends much of its time on short blocks, so those are used again. */

/* Sizes go up by 16 from 24, as malloc's do. */
static size_t size_of(size_t bytes)
{
    return bytes > 24 ? (bytes - 9) / 16 : 0;
}

static void *take_block(struct rkv_vm *vm, size_t bytes)
{
    size_t size = size_of(bytes);
    if (size >= RKV_VM_BLOCK_SIZES)
        return malloc(bytes);
    struct rkv_spare_blocks *spare = &vm->spare[size];
    void **block = spare->first;
    if (!block)
        return malloc(24 + 16 * size);
    spare->first = *block;
    spare->count--;
    return block;
}

static void give_block(struct rkv_vm *vm, void **block, size_t bytes)
{
    size_t size = size_of(bytes);
    if (!block || size >= RKV_VM_BLOCK_SIZES || vm->spare[size].count == SPARE_BLOCKS_MAX) {
        free(block);
        return;
    }
    *block = vm->spare[size].first;
    vm->spare[size].first = block;
    vm->spare[size].count++;
}

static void free_spare_blocks(struct rkv_vm *vm)
{
    for (size_t size = 0; size < RKV_VM_BLOCK_SIZES; size++)
        for (void **block; (block = vm->spare[size].first); free(block))
            vm->spare[size].first = *block;
}

/* Whether Lua's heap may grow to `after`, by a block of `bytes`. */
static bool may_grow(struct rkv_vm *vm, uint64_t after, size_t bytes)
{
    if (bytes >= LONG_BLOCK_BYTES)
        vm->poll_instructions = POLL_INSTRUCTIONS_WITH_LONG_BLOCKS;
    if (after > vm->bytes_max)
        vm->stop = RKV_VM_OUT_OF_MEMORY;
    if (vm->lua && (after > vm->collect_at_bytes || vm->stop))
        watch(vm->lua, 1);
    if (!vm->being_parsed.data)
        return after <= vm->bytes_max;
    if (vm->stop || (++vm->allocations % POLL_ALLOCATIONS == 0 && must_stop(vm))) {
        memset((void *)vm->being_parsed.data, 0, vm->being_parsed.size);
        vm->being_parsed.size = 0;
    }
    return true;
}

static void *allocate(void *context, void *old, size_t old_bytes, size_t bytes)
{
    struct rkv_vm *vm = context;
    uint64_t after = vm->bytes - old_bytes + bytes;
    void *made = NULL;
    if (bytes > old_bytes && !may_grow(vm, after, bytes))
        return NULL;
    if (!bytes)
        give_block(vm, old, old_bytes);
    else if (!old)
        made = take_block(vm, bytes);
    else
        made = realloc(old, size_of(bytes) < RKV_VM_BLOCK_SIZES ? 24 + 16 * size_of(bytes) : bytes);
    if (made || !bytes)
        vm->bytes = after;
    else
        vm->stop = RKV_VM_OUT_OF_MEMORY;
    return made;
}

/* ---- Runs */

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
    if (!vm->lua) {
        free_spare_blocks(vm);
        return false;
    }
    lua_atpanic(vm->lua, panic);
    lua_gc(vm->lua, LUA_GCSETPAUSE, COLLECTOR_PAUSE_PERCENT);
    watch(vm->lua, POLL_INSTRUCTIONS);
    return true;
}

void rkv_vm_close(struct rkv_vm *vm)
{
    /* The libraries' finalizers must be able to run. */
    vm->bytes_max = vm->collect_at_bytes = UINT64_MAX;
    vm->stop = RKV_VM_RAN;
    vm->being_parsed = (struct rkv_bytes){0};
    lua_sethook(vm->lua, NULL, 0, 0);
    lua_close(vm->lua);
    free_spare_blocks(vm);
}

enum rkv_vm_stop rkv_vm_run(struct rkv_vm *vm, const struct rkv_vm_limits *limits,
                            void (*body)(lua_State *lua, void *context))
{
    vm->limits = *limits;
    vm->poll_instructions = POLL_INSTRUCTIONS;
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
