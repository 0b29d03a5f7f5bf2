/* A link over a non-blocking stream socket, TCP or Unix, with or without TLS. */
#ifndef RKV_COMMON_SOCKET_LINK_H
#define RKV_COMMON_SOCKET_LINK_H

#include "common/link/link.h"
#include "common/link/tls_stream.h"

#define RKV_SOCKET_FRAME_BYTES_MAX 131072
#define RKV_SOCKET_DESCRIPTORS_MAX (RKV_SLICES_MAX + 2)

/* Buffers grow with the traffic, to twice the longest frame each. Owns `fd` on success. */
enum rkv_status rkv_socket_link_open(int fd, struct rkv_link **link, struct rkv_error *error);

/* For the server's end: a client of another protocol is then refused in that protocol. */
void rkv_socket_link_mark_accepted(struct rkv_link *link, uint16_t iwarp_port);

/* Before any byte has moved. From now on all go through `tls`, which must outlive the link. NULL
 * changes nothing. */
void rkv_socket_link_encrypt(struct rkv_link *link, struct rkv_tls_stream *tls);

/* Closes the descriptor without shutting the socket down, so a forked child may call it. */
void rkv_socket_link_close(struct rkv_link *link);

/* peek() stops reading once it has drained the socket. Call this when there may be more; with
 * `hung_up`, it reads on to the end. */
void rkv_socket_link_readable(struct rkv_link *link, bool hung_up);

/* Gives back the memory of empty buffers. */
void rkv_socket_link_trim(struct rkv_link *link);

/* Passes the descriptors, which must outlive the link, along with the next frame appended. */
void rkv_socket_link_pass(struct rkv_link *link, const int *fds, size_t count);

/* From now on, descriptors that arrive are added to `fds` and counted in *count, and belong to the
 * caller. There must be room for RKV_SOCKET_DESCRIPTORS_MAX. NULL, as at first, discards them. */
void rkv_socket_link_collect(struct rkv_link *link, int *fds, size_t *count);

#endif
