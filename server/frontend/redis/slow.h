/* Redis commands on their way into the slow log. */
#ifndef RKV_SERVER_RESP_SLOW_H
#define RKV_SERVER_RESP_SLOW_H

#include "server/frontend/redis/call.h"

/* For a command that was answered as it was dispatched, and for one whose call has waited. */
void rkv_slow_note_command(const struct rkv_command *command, uint64_t duration_ns)
    __attribute__((cold, noinline));
void rkv_slow_note_call(const struct rkv_resp_call *call, uint64_t duration_ns)
    __attribute__((cold, noinline));

#endif
