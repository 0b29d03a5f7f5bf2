/* Settings from the configuration file: lines of "key = value". */
#ifndef RKV_SERVER_CONFIG_FILE_H
#define RKV_SERVER_CONFIG_FILE_H

#include "server/config/config.h"

enum rkv_status rkv_config_read_file(const char *path, struct rkv_config *config,
                                     struct rkv_error *error);

#endif
