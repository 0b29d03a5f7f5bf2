/* With no secret and no --insecure, the permissions of the Unix socket say who may use any port. */
#ifndef RKV_SERVER_LOCAL_USERS_H
#define RKV_SERVER_LOCAL_USERS_H

#include "common/base/error.h"
#include "server/config/config.h"

/* For a TCP socket that has just been accepted. RKV_DENIED, with words for the peer, unless the
 * server has a secret, is insecure, or the peer's user could open the socket. RKV_NOT_FOUND if the
 * peer has closed its end, which leaves no trace of whose it was. */
enum rkv_status rkv_local_users_admit(const struct rkv_config *config, int fd,
                                      struct rkv_error *error);

#endif
