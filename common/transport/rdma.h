/* What the rdma:// transport shows to the rails that go with it. */
#ifndef RKV_COMMON_TRANSPORT_RDMA_H
#define RKV_COMMON_TRANSPORT_RDMA_H

#include "common/transport/rdma_connection.h"
#include "common/transport/transport.h"

struct rkv_rdma_connection *rkv_rdma_transport_connection(struct rkv_transport *transport);

/* RKV_PROTOCOL unless there is one for each slice of the arena, which covers just that slice. */
enum rkv_status rkv_check_tokens(const struct rkv_geometry *geometry, struct rkv_bytes tokens,
                                 struct rkv_error *error);

#endif
