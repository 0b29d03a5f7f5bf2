/* The server's TLS certificate, and the authorities that vouch for its clients. Any thread may ask.
 */
#ifndef RKV_SERVER_CERTIFICATE_H
#define RKV_SERVER_CERTIFICATE_H

#include "common/link/tls_stream.h"
#include "server/config/config.h"

struct rkv_certificate;

/* `config` outlives it. Without TLS, *certificate is NULL, which every function here accepts.
 * RKV_INVALID for a file that will not do. */
enum rkv_status rkv_certificate_open(const struct rkv_config *config,
                                     struct rkv_certificate **certificate, struct rkv_error *error);
void rkv_certificate_close(struct rkv_certificate *certificate);

/* Reads the files again, for connections to come, and reports the outcome. Unless all are good,
 * nothing changes. */
void rkv_certificate_reload(struct rkv_certificate *certificate);

/* rkv_tls_accept(), with the files that are in force. Without TLS, *stream is NULL. */
enum rkv_status rkv_certificate_accept(struct rkv_certificate *certificate, int fd,
                                       enum rkv_protocol own, uint16_t iwarp_port,
                                       struct rkv_tls_stream **stream, struct rkv_error *error);

/* rkv_tls_close(). It counts a stream on which TLS has failed. */
void rkv_certificate_release(struct rkv_certificate *certificate, struct rkv_tls_stream *stream);

/* Appends lines of "name value", and returns their length. */
size_t rkv_certificate_stats(struct rkv_certificate *certificate, char *out, size_t capacity);

#endif
