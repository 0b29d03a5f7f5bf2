/* One run of a script, and the commands that it gives. They act on the transaction of its EVAL. */
#ifndef RKV_SERVER_SCRIPT_RUN_H
#define RKV_SERVER_SCRIPT_RUN_H

#include "server/frontend/redis/script/cache.h"
#include "server/frontend/redis/script/shebang.h"
#include "server/frontend/redis/transact.h"

#define RKV_NO_SCRIPT "NOSCRIPT No matching script. Please use EVAL."

#define RKV_SCRIPT_FIRST_KEY 3 /* among the words of EVAL */

struct rkv_script_run {
    struct rkv_command *command; /* the EVAL; a failure of the whole run becomes its status */
    struct rkv_script_cache *cache;
    struct rkv_script_id id;
    struct rkv_bytes source; /* NULL for data if the cache must have it */
    size_t key_count;
    uint64_t seed;
    bool read_only; /* by its command or its shebang */
    bool may_wait;  /* for the disk: its thread is no worker */
    bool waited;

    unsigned flags;           /* enum rkv_script_flag */
    unsigned database;        /* as SELECT has left it */
    int slot;                 /* of its keys so far */
    struct rkv_output *reply; /* of its latest command, in the protocol that the script chose */
};

/* The spec of a command, or NULL if there is none. */
const struct rkv_command_spec *rkv_script_find_spec(const struct rkv_bytes *words, size_t count);

/* Whether the client's secret allows it. */
bool rkv_script_is_permitted(const struct rkv_script_run *run, const struct rkv_command_spec *spec);

/* Runs a command, whose words need not last. After a failure, the script must end at once. */
enum rkv_status rkv_script_call(struct rkv_script_run *run, const struct rkv_bytes *words,
                                size_t count);

#endif
