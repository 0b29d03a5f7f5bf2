/* When the server gives up on a client. These are its connection's callbacks. */
#ifndef RKV_SERVER_RESP_DEADLINES_H
#define RKV_SERVER_RESP_DEADLINES_H

#include "server/frontend/redis/turn.h"

void rkv_client_tick(struct rkv_connection *connection);
void rkv_client_wind_down(struct rkv_connection *connection);

#endif
