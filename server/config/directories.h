/* Where the data and the backups go by default. */
#ifndef RKV_SERVER_CONFIG_DIRECTORIES_H
#define RKV_SERVER_CONFIG_DIRECTORIES_H

#include "server/config/config.h"

/* For a durable server: fills in data_dir and backup_dir where they are empty. Creates nothing. */
enum rkv_status rkv_config_resolve_directories(struct rkv_config *config, struct rkv_error *error);

/* Sets `more` to the data directories after the first, and a NULL. */
void rkv_config_list_drives(const struct rkv_config *config, const char *more[RKV_PATHS_MAX]);

/* Where --repair puts what it salvages: beside the data directory. */
void rkv_config_name_repaired(const struct rkv_config *config, char path[RKV_SETTING_BYTES]);

/* The default data directory is named for the port. RKV_INVALID if it is yet to be made, while a
 * stopped server's beside it has this server's slots: most likely the port was changed. */
enum rkv_status rkv_config_check_port_change(const struct rkv_config *config,
                                             struct rkv_error *error);

/* `path`, or else the nearest folder above it that exists. */
void rkv_nearest_existing(const char *path, char found[RKV_SETTING_BYTES]);

#endif
