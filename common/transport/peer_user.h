/* Which user of this machine is at the other end of a connected socket. */
#ifndef RKV_COMMON_PEER_USER_H
#define RKV_COMMON_PEER_USER_H

#include <sys/types.h>

#include "common/base/error.h"

/* For a Unix or a TCP socket. RKV_NOT_FOUND if no process here holds the other end: it is on
 * another machine, has been closed, or has yet to be accepted. Any other failure means that the
 * kernel would not say. */
enum rkv_status rkv_peer_user(int fd, uid_t *user, struct rkv_error *error);

#endif
