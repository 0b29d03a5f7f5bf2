/* A thread's Lua state, with the scripts that it has compiled. */
#ifndef RKV_SERVER_SCRIPT_INTERPRETER_H
#define RKV_SERVER_SCRIPT_INTERPRETER_H

#include "server/frontend/redis/script/run.h"
#include "server/frontend/redis/script/vm.h"

struct rkv_interpreter;

struct rkv_script_outcome {
    enum rkv_vm_stop stop; /* unless it ran to its end, the reply is not whole */
    uint64_t ns;
};

/* Runs a script, and replies to its command. The context of `limits` is the run. *interpreter may
 * be NULL, before and after. */
struct rkv_script_outcome rkv_interpreter_run(struct rkv_interpreter **interpreter,
                                              const struct rkv_vm_limits *limits);

/* The same, but it only compiles the source, and replies with its id. */
struct rkv_script_outcome rkv_interpreter_load(struct rkv_interpreter **interpreter,
                                               const struct rkv_vm_limits *limits);

/* Accepts NULL. */
void rkv_interpreter_close(struct rkv_interpreter *interpreter);

#endif
