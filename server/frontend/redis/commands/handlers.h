/* The handlers of server_specs.c that commands.h does not list. */
#ifndef RKV_SERVER_RESP_HANDLERS_H
#define RKV_SERVER_RESP_HANDLERS_H

#include "server/frontend/redis/commands/commands.h"

/* keys.c */
rkv_run_fn rkv_run_move;
rkv_store_keys_fn rkv_store_keys_of_copy, rkv_store_keys_of_move;

/* flush.c */
rkv_run_fn rkv_run_swapdb;

/* replicas.c */
rkv_run_fn rkv_run_role, rkv_run_wait;

/* sentinel.c */
rkv_run_fn rkv_run_sentinel_masters, rkv_run_sentinel_master, rkv_run_sentinel_address,
    rkv_run_sentinel_replicas, rkv_run_sentinel_sentinels;

/* about.c */
rkv_run_fn rkv_run_latency_latest;

#endif
