/* Fits the settings that take memory into a limit. */
#ifndef RKV_SERVER_CONFIG_MEMORY_H
#define RKV_SERVER_CONFIG_MEMORY_H

#include "server/config/config.h"

/* Lowers the defaults of memory, log-size, backlog-size and resp-memory as far as `limit_bytes`
 * needs. RKV_INVALID if the values that were given cannot fit. UINT64_MAX is no limit. The threads
 * and the data directory are resolved already. */
enum rkv_status rkv_config_fit_memory(struct rkv_config *config, uint64_t limit_bytes,
                                      struct rkv_error *error);

#endif
