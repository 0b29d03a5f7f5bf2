/* The server's listening sockets: TCP on each address, and one Unix socket. */
#ifndef RKV_SERVER_SOCKETS_H
#define RKV_SERVER_SOCKETS_H

#include <sys/socket.h>

#include "server/config/resolve.h"
#include "server/net/peer.h"
#include "server/runtime/image.h"

struct rkv_sockets;

/* All of these run on a thread that is no worker. */

/* Who may connect, and how many, follow `config`, which outlives the sockets. An address that
 * `image` listens on is taken from there. That may be NULL, and lasts until _start(). */
enum rkv_status rkv_sockets_open(const struct rkv_config *config, const struct rkv_image *image,
                                 struct rkv_sockets **sockets, struct rkv_error *error);

/* RKV_UNSUPPORTED if this machine has no such address. `flag` is the one that sets the port.
 * Clients wait in the backlog until _start(), and `frontend` need not be filled in before then. */
enum rkv_status rkv_sockets_listen_tcp(struct rkv_sockets *sockets,
                                       const struct rkv_frontend *frontend,
                                       struct sockaddr_storage address, uint16_t port,
                                       const char *flag, struct rkv_error *error);

/* Replaces a socket that a dead server left, and nothing else. `path` outlives the sockets. */
enum rkv_status rkv_sockets_listen_unix(struct rkv_sockets *sockets,
                                        const struct rkv_frontend *frontend, const char *path,
                                        struct rkv_error *error);

/* Accepts on the first worker, and deals the peers out to all of them. */
enum rkv_status rkv_sockets_start(struct rkv_sockets *sockets, struct rkv_worker *const *workers,
                                  unsigned worker_count, struct rkv_error *error);

/* Stops accepting, but keeps the addresses from a successor until _close(). Both accept NULL. */
void rkv_sockets_stop(struct rkv_sockets *sockets);
void rkv_sockets_close(struct rkv_sockets *sockets);

/* Between those two: gives them to the image, so that clients wait for the next server. */
void rkv_sockets_save(struct rkv_sockets *sockets, struct rkv_image *image);

#endif
