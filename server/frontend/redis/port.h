/* The Redis-compatible port: RESP2 and RESP3, in front of the same store as the native protocol. */
#ifndef RKV_SERVER_RESP_PORT_H
#define RKV_SERVER_RESP_PORT_H

#include "server/frontend/native/service.h"

struct rkv_resp;

/* These three run on a thread that is no worker. It shares the workers, the limit on connections
 * and the options of `service`, which must outlive it. */
enum rkv_status rkv_resp_open(struct rkv_service *service,
                              const struct rkv_service_options *options, unsigned port,
                              struct rkv_resp **resp, struct rkv_error *error);

/* Starts no more commands, answers those that have begun, and closes each connection once its
 * replies have arrived. Both accept NULL. */
void rkv_resp_drain(struct rkv_resp *resp);
void rkv_resp_close(struct rkv_resp *resp);

struct rkv_frontend rkv_resp_frontend(struct rkv_resp *resp);

#endif
