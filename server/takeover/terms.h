/* The settings that a server's memory and its listening sockets depend on. As text, they are a name
 * and a value for each, all ended by zero bytes. A name that either side lacks is not compared. */
#ifndef RKV_SERVER_TAKEOVER_TERMS_H
#define RKV_SERVER_TAKEOVER_TERMS_H

#include "server/config/config.h"
#include "server/runtime/image.h"

/* The caller frees the data, which is NULL if there is no memory. */
struct rkv_bytes rkv_terms_write(const struct rkv_config *config);

/* RKV_INVALID, naming the flag, if one differs that listeners or memory, as `kind` says, need. */
enum rkv_status rkv_terms_compare(struct rkv_bytes last, const struct rkv_config *config,
                                  enum rkv_kept kind, struct rkv_error *error);

#endif
