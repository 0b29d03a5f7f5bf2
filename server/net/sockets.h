/* The server's listening sockets: TCP on each address, and one Unix socket. */
#ifndef RKV_SERVER_SOCKETS_H
#define RKV_SERVER_SOCKETS_H

#include <sys/socket.h>

#include "server/net/connection.h"

#define RKV_ADDRESSES_MAX 32

struct rkv_config;
struct rkv_resp;
struct rkv_sockets;

/* All of these run on a thread that is no worker. */

enum rkv_status rkv_sockets_open(struct rkv_sockets **sockets, struct rkv_error *error);

/* Before _start(). Who may connect, and how many, then follow `config`, which outlives the sockets.
 */
void rkv_sockets_configure(struct rkv_sockets *sockets, const struct rkv_config *config);

/* RKV_UNSUPPORTED if this machine has no such address. Clients wait in the backlog until _start().
 */
enum rkv_status rkv_sockets_listen_tcp(struct rkv_sockets *sockets,
                                       const struct sockaddr_storage *address,
                                       struct rkv_error *error);

/* The same for Redis clients, at another port of the address. */
enum rkv_status rkv_sockets_listen_resp(struct rkv_sockets *sockets,
                                        struct sockaddr_storage address, uint16_t port,
                                        struct rkv_error *error);

/* Replaces a socket that a dead server left, and nothing else. `path` outlives the sockets. */
enum rkv_status rkv_sockets_listen_unix(struct rkv_sockets *sockets, const char *path,
                                        struct rkv_error *error);

/* Accepts on the first worker, and deals the peers out to all of them. `resp` may be NULL. */
enum rkv_status rkv_sockets_start(struct rkv_sockets *sockets, struct rkv_service *service,
                                  struct rkv_resp *resp, struct rkv_worker *const *workers,
                                  unsigned worker_count, struct rkv_error *error);

/* Stops accepting, but keeps the addresses from a successor until _close(). Both accept NULL. */
void rkv_sockets_stop(struct rkv_sockets *sockets);
void rkv_sockets_close(struct rkv_sockets *sockets);

#endif
