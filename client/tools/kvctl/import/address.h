/* Where a live source is, and how to get in: redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB]. */
#ifndef RKV_KVCTL_IMPORT_ADDRESS_H
#define RKV_KVCTL_IMPORT_ADDRESS_H

#include "client/tools/kvctl/command.h"
#include "common/auth/tls_files.h"

struct rkv_redis_endpoint {
    char host[256];
    uint16_t port;
};

struct rkv_redis_address {
    struct rkv_redis_endpoint endpoint;
    bool has_database;
    uint64_t database;

    /* The same for every server of a cluster. */
    char user[256], password[4096]; /* each may be empty */
    bool tls;
    struct rkv_tls_files tls_files;
    uint32_t timeout_ms;
};

/* From the command's operand and options. No message quotes the operand, and its password is
 * overwritten, so that `ps` no longer shows it. The caller wipes *address. */
enum rkv_status rkv_redis_address_parse(struct rkv_ctl *ctl, struct rkv_redis_address *address);

#endif
