/* The settings taken together. */
#ifndef RKV_SERVER_CONFIG_CHECK_H
#define RKV_SERVER_CONFIG_CHECK_H

#include "server/config/config.h"

/* Refuses what no machine could serve. A start and --print-config both call it, on a resolved
 * configuration. It opens no file, and looks up no name. */
enum rkv_status rkv_config_check(const struct rkv_config *config, struct rkv_error *error);

/* Warns of settings that do not apply to this kind of server. They are no error, so that one file
 * can serve at every durability. */
void rkv_config_report_idle_settings(const struct rkv_config *config);

#endif
