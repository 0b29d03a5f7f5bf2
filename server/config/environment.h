/* Settings from the RDMAKV_ variables. */
#ifndef RKV_SERVER_CONFIG_ENVIRONMENT_H
#define RKV_SERVER_CONFIG_ENVIRONMENT_H

#include "server/config/config.h"

enum rkv_status rkv_config_read_environment(struct rkv_config *config, struct rkv_error *error);

/* Warns of each RDMAKV_ variable that is like no setting, and that nothing else is known to use. */
void rkv_config_report_unused_variables(void);

#endif
