/* The native port: turns the frames of local, TCP and RDMA peers into requests of the engine. */
#ifndef RKV_SERVER_NATIVE_PORT_H
#define RKV_SERVER_NATIVE_PORT_H

#include "server/frontend/context.h"
#include "server/net/peer.h"

/* Once the service has its contexts. */
struct rkv_frontend rkv_native_frontend(struct rkv_service *service);

#endif
