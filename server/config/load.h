/* Reads and prints the settings. Flags override the environment, which overrides the file. */
#ifndef RKV_SERVER_CONFIG_LOAD_H
#define RKV_SERVER_CONFIG_LOAD_H

#include <stdio.h>

#include "server/config/config.h"

enum rkv_action {
    RKV_ACTION_SERVE,
    RKV_ACTION_TAKE_OVER,
    RKV_ACTION_REPAIR,
    RKV_ACTION_CHECK,
    RKV_ACTION_PRINT,
    RKV_ACTION_HELP,
    RKV_ACTION_VERSION,
};

enum rkv_status rkv_config_load(int argc, char **argv, struct rkv_config *config,
                                enum rkv_action *action, struct rkv_error *error);

/* If the error begins with a setting's flag, and the file set that, puts the line in front. */
void rkv_config_locate(const struct rkv_config *config, struct rkv_error *error);

/* Refuses a configuration that would read back differently once it was printed. */
enum rkv_status rkv_config_check_printable(const struct rkv_config *config,
                                           struct rkv_error *error);

/* These stop at a failed write, which ferror(out) then shows. */
void rkv_config_print(const struct rkv_config *config, FILE *out);
void rkv_config_print_help(FILE *out);

#endif
