/* Redis commands on their way into the slow log. */
#ifndef RKV_SERVER_RESP_SLOW_H
#define RKV_SERVER_RESP_SLOW_H

#include "server/frontend/redis/client.h"

/* Only as much of the words as may be shown. `spec` is NULL if they are just a name and a key. */
void rkv_slow_note(const struct rkv_resp_client *client, const struct rkv_command_spec *spec,
                   const struct rkv_bytes *words, size_t count, uint64_t duration_ns)
    __attribute__((cold, noinline));

#endif
