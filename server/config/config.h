/* The server's settings. */
#ifndef RKV_SERVER_CONFIG_H
#define RKV_SERVER_CONFIG_H

#include <stdbool.h>

#include "common/base/error.h"

#define RKV_SETTING_BYTES 4096
#define RKV_SETTINGS_MAX 64
#define RKV_SLOWLOG_US_MAX ((uint64_t)86400000000) /* a day, which stands for never */

/* The choices of each setting, in the order of its table entry. */
enum {
    RKV_DURABILITY_NONE,
    RKV_DURABILITY_ASYNC,
    RKV_DURABILITY_SYNC
};
enum {
    RKV_WHEN_FULL_REFUSE,
    RKV_WHEN_FULL_EVICT
};
enum {
    RKV_LOG_TEXT,
    RKV_LOG_JSON
};
enum {
    RKV_IO_URING_OFF,
    RKV_IO_URING_AUTO
};
enum {
    RKV_NUMA_OFF,
    RKV_NUMA_AUTO
};
enum {
    RKV_PEERS_AUTO,
    RKV_PEERS_RDMA,
    RKV_PEERS_TCP
};

#define RKV_PATHS_MAX 16

/* Empty or 0 where the default depends on other things. */
struct rkv_config {
    char bind[RKV_SETTING_BYTES], socket[RKV_SETTING_BYTES];
    union {
        char data_dir[RKV_SETTING_BYTES]; /* the first */
        char data_dirs[RKV_PATHS_MAX][RKV_SETTING_BYTES];
    };
    char backup_dir[RKV_SETTING_BYTES];
    char shards[RKV_SETTING_BYTES], shard_self[RKV_SETTING_BYTES];
    char etcd[RKV_SETTING_BYTES], etcd_user[RKV_SETTING_BYTES],
        etcd_password_file[RKV_SETTING_BYTES];
    char etcd_ca_file[RKV_SETTING_BYTES], etcd_cert_file[RKV_SETTING_BYTES];
    char etcd_key_file[RKV_SETTING_BYTES];
    char cluster_name[RKV_SETTING_BYTES], advertise[RKV_SETTING_BYTES];
    char zone[RKV_SETTING_BYTES];
    uint64_t replace_after_ms, min_copies, backlog_size, backlog_disk_size, peer_transport;
    char secret_file[RKV_SETTING_BYTES], read_only_secret_file[RKV_SETTING_BYTES];
    char tls_cert_file[RKV_SETTING_BYTES], tls_key_file[RKV_SETTING_BYTES];
    char tls_ca_file[RKV_SETTING_BYTES], tls_server_name[RKV_SETTING_BYTES];
    uint64_t tls_auth_clients, rdma;
    uint64_t port, insecure;
    uint64_t iwarp_port;
    uint64_t resp_port, resp_memory, script_timeout_ms, script_memory;
    uint64_t memory, slice_size, when_full, pin_percent;
    char namespaces[RKV_SETTING_BYTES];
    uint64_t durability, log_size, disk_budget, when_disk_full;
    uint64_t threads, poll_us, io_uring;
    uint64_t max_connections, heartbeat_ms, stall_timeout_ms;
    uint64_t log_level, log_format, metrics_port;
    uint64_t slowlog_us, slowlog_entries;
    char cpus[RKV_SETTING_BYTES];
    uint64_t numa, traffic_class, huge_pages;

    uint64_t memory_limit; /* the cgroup's, if it lowered a default; else 0 */

    const char *file;
    uint64_t given;                     /* a bit for each row of the table that a source set */
    unsigned line_of[RKV_SETTINGS_MAX]; /* by row of the table; 0 if the file did not decide it */
};

#endif
