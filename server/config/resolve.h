/* What the settings leave to be worked out from this machine. */
#ifndef RKV_SERVER_RESOLVE_H
#define RKV_SERVER_RESOLVE_H

#include <sys/socket.h>

#include "server/config/config.h"

#define RKV_ADDRESSES_MAX 32

struct rkv_addresses {
    struct sockaddr_storage list[RKV_ADDRESSES_MAX];
    unsigned count;
};

/* Fills in the defaults that depend on other settings, on the user or on the cgroup. RKV_INVALID
 * if the settings cannot fit the cgroup's memory. */
enum rkv_status rkv_config_resolve(struct rkv_config *config, struct rkv_error *error);

/* Makes the socket's path absolute, since clients are told it. Creates the default one's folder. */
enum rkv_status rkv_config_resolve_socket(struct rkv_config *config, struct rkv_error *error);

enum rkv_status rkv_config_addresses(const struct rkv_config *config,
                                     struct rkv_addresses *addresses, struct rkv_error *error);

/* What rkv_config_addresses() refuses, short of looking up names. */
enum rkv_status rkv_config_check_bind(const struct rkv_config *config, struct rkv_error *error);

#endif
