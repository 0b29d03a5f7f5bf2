/* The setting --namespaces. */
#ifndef RKV_SERVER_CONFIG_NAMESPACES_H
#define RKV_SERVER_CONFIG_NAMESPACES_H

#include "common/format/catalog.h"
#include "server/config/config.h"

/* The catalog that it stands for, which has the generation 0, so any client's change replaces it.
 */
enum rkv_status rkv_config_namespaces(const struct rkv_config *config, struct rkv_catalog *catalog,
                                      struct rkv_error *error);

#endif
