#include "server/config/settings.h"

#include "common/base/util.h"
#include "common/cluster/map.h"
#include "server/disk/copies.h"
#include "server/net/worker.h"
#include "server/cache/arena.h"

#define FIELD(name) offsetof(struct rkv_config, name)
#define DAY_MS 86400000

const struct rkv_setting rkv_settings[] = {
    {"bind", RKV_SETTING_LIST, FIELD(bind), "ADDR[,ADDR...]", NULL, 0, 0,
     "Addresses for RDMA and TCP; each selects its RDMA device. Default: loopback"},
    {"port", RKV_SETTING_COUNT, FIELD(port), "N", "7477", 1, 65535,
     "The port of both RDMA and TCP"},
    {"resp-port", RKV_SETTING_COUNT, FIELD(resp_port), "N", NULL, 0, 65535,
     "A port for Redis clients, on the same addresses. Default: 0, which is off"},
    {"resp-memory", RKV_SETTING_SIZE, FIELD(resp_memory), "SIZE", "2G", 16 * RKV_MIB,
     RKV_ARENA_BYTES_MAX,
     "Heap for Redis clients' unfinished requests and unread replies, taken only as needed; one "
     "pipeline may have half"},
    {"socket", RKV_SETTING_TEXT, FIELD(socket), "PATH", NULL, 0, 0,
     "The Unix socket for local clients. Default: /tmp/rdmakv-UID/PORT.sock"},
    {"secret-file", RKV_SETTING_TEXT, FIELD(secret_file), "FILE", NULL, 0, 0,
     "Every client must know a line of this file. SIGHUP reads it again"},
    {"read-only-secret-file", RKV_SETTING_TEXT, FIELD(read_only_secret_file), "FILE", NULL, 0, 0,
     "Likewise, for clients that may not write, flush or back up"},
    {"insecure", RKV_SETTING_SWITCH, FIELD(insecure), "", NULL, 0, 1,
     "Listen beyond loopback with no secret: anyone who can connect may read and write"},
    {"traffic-class", RKV_SETTING_COUNT, FIELD(traffic_class), "N", "0", 0, 255,
     "The RoCE traffic class of what the server sends: the DSCP times four; 0 is each client's"},
    {"memory", RKV_SETTING_SIZE, FIELD(memory), "SIZE", "256M", RKV_ARENA_BYTES_MIN,
     RKV_ARENA_BYTES_MAX,
     "The arena: values and index. RDMA locks all of it, once for each device"},
    {"slice-size", RKV_SETTING_POWER_OF_TWO, FIELD(slice_size), "SIZE", NULL, RKV_PAGE_BYTES,
     RKV_ARENA_BYTES_MAX, "Each memory region; a power of two. Default: 1G, or more above 512G"},
    {"huge-pages", RKV_SETTING_CHOICE, FIELD(huge_pages), "off|transparent|hugetlb", "transparent",
     0, 0, "Pages of 2 MiB for the arena: where the kernel has them, or from its reserved pool"},
    {"when-full", RKV_SETTING_CHOICE, FIELD(when_full), "refuse|evict", "evict", 0, 0,
     "What a write to a full arena does, with --durability none"},
    {"durability", RKV_SETTING_CHOICE, FIELD(durability), "none|async|sync", "sync", 0, 0,
     "No files; a crash may lose the last writes; or reply only after the sync"},
    {"data-dir", RKV_SETTING_TEXT, FIELD(data_dir), "DIR", NULL, 0, 0,
     "Created if absent. Default: ~/.local/share/rdmakv/PORT, or under $XDG_DATA_HOME"},
    {"backup-dir", RKV_SETTING_TEXT, FIELD(backup_dir), "DIR", NULL, 0, 0,
     "Where kvctl backup puts its copies. Default: backups, in the data directory"},
    {"log-size", RKV_SETTING_SIZE, FIELD(log_size), "SIZE", NULL, 256 * RKV_KIB, 16 * RKV_GIB,
     "Bounds the write-ahead log, and memory for writes awaiting a checkpoint. "
     "Default: 256M, or an eighth of a small file system"},
    {"disk-budget", RKV_SETTING_SIZE_OR_ZERO, FIELD(disk_budget), "SIZE", NULL, 4 * RKV_MIB,
     RKV_GIB << 30, "Bounds the stored data. Default: 0, which is no bound"},
    {"when-disk-full", RKV_SETTING_CHOICE, FIELD(when_disk_full), "refuse|evict", "refuse", 0, 0,
     "What a write past the disk budget does"},
    {"shards", RKV_SETTING_LIST, FIELD(shards), "'HOST:PORT [resp PORT] [slots A-B...],...'", NULL,
     0, 0, "Every server of a sharded cluster, the same on each. Default: this one has all keys"},
    {"shard-self", RKV_SETTING_TEXT, FIELD(shard_self), "HOST:PORT", NULL, 0, 0,
     "Which of the shards this server is. Default: the one that matches its port and address"},
    {"etcd", RKV_SETTING_LIST, FIELD(etcd), "URL[,URL...]", NULL, 0, 0,
     "Joins a replicated cluster, which these members of etcd keep. Default: none"},
    {"etcd-ca-file", RKV_SETTING_TEXT, FIELD(etcd_ca_file), "FILE", NULL, 0, 0,
     "Vouches for etcd's certificates, with https. Default: the system's authorities"},
    {"etcd-cert-file", RKV_SETTING_TEXT, FIELD(etcd_cert_file), "FILE", NULL, 0, 0,
     "This server's certificate, for an etcd that asks for one"},
    {"etcd-key-file", RKV_SETTING_TEXT, FIELD(etcd_key_file), "FILE", NULL, 0, 0,
     "The key of that certificate"},
    {"etcd-user", RKV_SETTING_TEXT, FIELD(etcd_user), "NAME", NULL, 0, 0,
     "For an etcd with authentication"},
    {"etcd-password-file", RKV_SETTING_TEXT, FIELD(etcd_password_file), "FILE", NULL, 0, 0,
     "Holds that user's password"},
    {"cluster-name", RKV_SETTING_TEXT, FIELD(cluster_name), "NAME", "default", 0, 0,
     "Tells apart clusters that share an etcd"},
    {"advertise", RKV_SETTING_TEXT, FIELD(advertise), "HOST", NULL, 0, 0,
     "Where clients and other members reach this one. Default: the first of --bind"},
    {"min-copies", RKV_SETTING_COUNT, FIELD(min_copies), "N", NULL, 1, RKV_COPIES_MAX,
     "A primary refuses writes with fewer copies in sync, its own included. Default: 2 in a shard "
     "that has replicas, else 1"},
    {"backlog-size", RKV_SETTING_SIZE, FIELD(backlog_size), "SIZE", "64M", RKV_BACKLOG_BYTES_MIN,
     16 * RKV_GIB,
     "Recent writes kept in memory; a replica that is further behind needs a snapshot"},
    {"peer-transport", RKV_SETTING_CHOICE, FIELD(peer_transport), "auto|rdma|tcp", "auto", 0, 0,
     "How this member copies from others; auto is RDMA where it works"},
    {"threads", RKV_SETTING_COUNT, FIELD(threads), "N", NULL, 1, RKV_WORKERS_MAX,
     "Workers. Default: one for each of --cpus, or else half the processors, up to 8"},
    {"cpus", RKV_SETTING_CPUS, FIELD(cpus), "LIST", NULL, 0, 0,
     "Pins each worker to one of these processors, such as 0-3,8. Default: no pinning"},
    {"poll-us", RKV_SETTING_COUNT, FIELD(poll_us), "N", "200", 0, 1000000,
     "How long a worker polls after work before it sleeps"},
    {"io-uring", RKV_SETTING_CHOICE, FIELD(io_uring), "off|auto", "auto", 0, 0,
     "Use io_uring where it is allowed, or never"},
    {"max-connections", RKV_SETTING_COUNT, FIELD(max_connections), "N", "16384", 1, 1000000,
     "On all transports together"},
    {"heartbeat-ms", RKV_SETTING_COUNT, FIELD(heartbeat_ms), "N", "5000", 1, DAY_MS,
     "Silence after which the adapter of an RDMA client is probed"},
    {"stall-timeout-ms", RKV_SETTING_COUNT, FIELD(stall_timeout_ms), "N", "30000", 1, DAY_MS,
     "How long an upload, a reply or a worker may make no progress"},
    {"log-level", RKV_SETTING_CHOICE, FIELD(log_level), "debug|info|warning|error", "info", 0, 0,
     "The least that is reported on standard error"},
    {"log-format", RKV_SETTING_CHOICE, FIELD(log_format), "text|json", "text", 0, 0,
     "Plain lines, or a JSON object a line"},
    {"metrics-port", RKV_SETTING_COUNT, FIELD(metrics_port), "N", NULL, 0, 65535,
     "Serves /metrics, /healthz and /readyz over HTTP, with no secret. Default: 0, which is off"},
    {0},
};
_Static_assert(RKV_COUNT(rkv_settings) <= RKV_SETTINGS_MAX, "sources keep a bit for each");

const struct rkv_setting *rkv_setting_find(const char *name, struct rkv_error *error)
{
    const struct rkv_setting *nearest = rkv_settings;
    for (const struct rkv_setting *known = rkv_settings; known->name; known++)
        if (rkv_spelling_distance(name, known->name) < rkv_spelling_distance(name, nearest->name))
            nearest = known;
    if (rkv_spelling_distance(name, nearest->name) == 0)
        return nearest;
    rkv_fail(error, RKV_INVALID, "there is no setting \"%.60s\"; the nearest is \"%s\"", name,
             nearest->name);
    return NULL;
}
