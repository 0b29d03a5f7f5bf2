/* A connection's namespace: binding its name at the greeting, and putting the prefix on its keys.
 */
#ifndef RKV_SERVER_NATIVE_NAMESPACES_H
#define RKV_SERVER_NATIVE_NAMESPACES_H

#include "server/frontend/native/call.h"

/* For a HELLO, before it is answered. It parks the connection while the name is changing. */
enum rkv_status rkv_bind_namespace(struct rkv_native_connection *connection,
                                   const struct rkv_frame *hello, struct rkv_error *error);

/* The connection's is_renamed(); see context.h. If so, it is `leaving` from then on. */
bool rkv_connection_is_renamed(struct rkv_connection *base);

static inline bool rkv_has_namespace(const struct rkv_native_connection *connection)
{
    return connection->binding.naming != RKV_NAMING_DEFAULT;
}

/* Why it has no keys to serve, or RKV_OK. */
enum rkv_status rkv_check_binding(const struct rkv_native_connection *connection,
                                  struct rkv_error *error);

/* Checks a prefix or a bound that a client has sent, and sets *stored to what stands for it. */
enum rkv_status rkv_store_prefix(const struct rkv_native_connection *connection,
                                 struct rkv_bytes prefix, struct rkv_stored_key *space,
                                 struct rkv_bytes *stored, struct rkv_error *error);

#endif
