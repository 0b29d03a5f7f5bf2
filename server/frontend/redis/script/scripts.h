/* Lua scripts, as the Redis port sees them: where one runs, and what happens at its limits.
 *
 * A script is part of a transaction's decision. It first runs on its client's worker. If it is slow
 * there, or keeps needing keys from the disk, the transaction starts again with its keys claimed,
 * and the script runs on a runner while the worker serves others. */
#ifndef RKV_SERVER_SCRIPT_SCRIPTS_H
#define RKV_SERVER_SCRIPT_SCRIPTS_H

#include "server/frontend/redis/script/runners.h"

struct rkv_scripts {
    struct rkv_script_cache *cache;
    struct rkv_runners *runners;
    struct rkv_worker_scripts {
        _Alignas(64) struct rkv_interpreter *interpreter;
        struct rkv_script_id slow; /* the latest that was; it goes straight to a runner */
        uint64_t seed;
    } workers[RKV_WORKERS_MAX];
};

/* NULL if there is no memory. */
struct rkv_scripts *rkv_scripts_open(uint64_t seed);

/* Accepts NULL. */
void rkv_scripts_close(struct rkv_scripts *scripts);

/* For EVAL and its like, within their transaction. `run` has its command, its id, its source if the
 * command gives that, and what the command says of its keys and of writing. */
void rkv_scripts_run(struct rkv_script_run *run);

/* For SCRIPT LOAD, likewise, but in no transaction. */
void rkv_scripts_load(struct rkv_script_run *run);

#endif
