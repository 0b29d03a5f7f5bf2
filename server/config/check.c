#include "server/config/check.h"

#include <sys/un.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/format/layout.h"
#include "server/cache/huge_pages.h"
#include "server/config/namespaces.h"
#include "server/config/resolve.h"
#include "server/config/settings.h"
#include "server/config/shards.h"
#include "server/config/tls.h"
#include "server/runtime/report.h"

/* The disk keeps room in a path for its own files' names. */
#define FOLDER_BYTES_MAX (RKV_SETTING_BYTES - 256)

/* Otherwise a server that was meant to be replicated would take writes alone. */
static enum rkv_status check_without_etcd(const struct rkv_config *config, struct rkv_error *error)
{
    const struct {
        const char *name;
        bool used;
    } settings[] = {
        {"min-copies", config->min_copies > 1},
        {"etcd-ca-file", *config->etcd_ca_file},
        {"etcd-cert-file", *config->etcd_cert_file},
        {"etcd-key-file", *config->etcd_key_file},
        {"etcd-user", *config->etcd_user},
        {"etcd-password-file", *config->etcd_password_file},
        {"cluster-name", strcmp(config->cluster_name, "default") != 0},
        {"advertise", *config->advertise},
        {"zone", *config->zone},
    };
    for (size_t i = 0; i < RKV_COUNT(settings); i++)
        if (settings[i].used)
            return rkv_fail(error, RKV_INVALID, "--%s needs --etcd", settings[i].name);
    struct rkv_membership cluster;
    return *config->shards ? rkv_config_membership(config, &cluster, error) : RKV_OK;
}

static enum rkv_status check_with_etcd(const struct rkv_config *config, struct rkv_error *error)
{
    if (*config->shards)
        return rkv_fail(error, RKV_INVALID,
                        "--shards cannot go with --etcd, which keeps the map of slots itself");
    if (config->durability != RKV_DURABILITY_SYNC)
        return rkv_fail(
            error, RKV_INVALID,
            "--durability must be sync with --etcd, since replicas copy the synced log");
    char address[RKV_SHARD_NAME_BYTES];
    return rkv_config_advertised(config, address, error);
}

static enum rkv_status check_network(const struct rkv_config *config, struct rkv_error *error)
{
    if (config->resp_port == config->port)
        return rkv_fail(error, RKV_INVALID,
                        "--resp-port is the same as --port; each protocol needs its own");
    if (config->metrics_port &&
        (config->metrics_port == config->port || config->metrics_port == config->resp_port))
        return rkv_fail(error, RKV_INVALID,
                        "--metrics-port is the same as --%s; each protocol needs its own",
                        config->metrics_port == config->port ? "port" : "resp-port");
    size_t socket_bytes_max = sizeof((struct sockaddr_un *)NULL)->sun_path - 1;
    if (strlen(config->socket) > socket_bytes_max)
        return rkv_fail(error, RKV_INVALID,
                        "--socket is over %zu bytes long; choose a shorter path", socket_bytes_max);
    if (*config->read_only_secret_file && !*config->secret_file)
        return rkv_fail(error, RKV_INVALID, "--read-only-secret-file needs a --secret-file too");
    if (!rkv_config_has_tls(config) && (*config->tls_key_file || *config->tls_ca_file))
        return rkv_fail(error, RKV_INVALID, "--%s needs a --tls-cert-file too",
                        *config->tls_key_file ? "tls-key-file" : "tls-ca-file");
    if (config->peer_transport == RKV_PEERS_RDMA && !rkv_config_serves_rdma(config))
        return rkv_fail(error, RKV_INVALID, "--peer-transport rdma %s",
                        config->rdma ? "needs a --secret-file, since RDMA asks for no certificate"
                                     : "cannot go with --rdma off");
    return rkv_config_check_bind(config, error);
}

static enum rkv_status check_storage(const struct rkv_config *config, struct rkv_error *error)
{
    if (config->huge_pages == RKV_HUGE_PAGES_HUGETLB && config->slice_size < RKV_HUGE_PAGE_BYTES)
        return rkv_fail(error, RKV_INVALID, "--slice-size must be 2M or more to hold a huge page");
    if (config->slice_size * RKV_SLICES_MAX < config->memory - config->memory % RKV_MIB)
        return rkv_fail(error, RKV_INVALID,
                        "--slice-size is %s, which cuts %s into more than %d slices; raise it",
                        rkv_size_text(config->slice_size).text, rkv_size_text(config->memory).text,
                        RKV_SLICES_MAX);
    if (config->durability == RKV_DURABILITY_NONE)
        return RKV_OK;
    if (config->when_disk_full == RKV_WHEN_FULL_EVICT && !config->disk_budget)
        return rkv_fail(error, RKV_INVALID, "--when-disk-full evict needs a --disk-budget");
    if (rkv_max(strlen(config->data_dir), strlen(config->backup_dir)) > FOLDER_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "--%s is over %d bytes long; choose a shorter path",
                        strlen(config->data_dir) > FOLDER_BYTES_MAX ? "data-dir" : "backup-dir",
                        FOLDER_BYTES_MAX);
    return RKV_OK;
}

enum rkv_status rkv_config_check(const struct rkv_config *config, struct rkv_error *error)
{
    if (*config->shard_self && !*config->shards)
        return rkv_fail(error, RKV_INVALID, "--shard-self needs --shards");
    enum rkv_status status =
        *config->etcd ? check_with_etcd(config, error) : check_without_etcd(config, error);
    if (status == RKV_OK)
        status = check_network(config, error);
    if (status == RKV_OK)
        status = rkv_config_namespaces(config, &(struct rkv_catalog){0}, error);
    return status == RKV_OK ? check_storage(config, error) : status;
}

/* A default says nothing, since --print-config writes those too. */
void rkv_config_report_idle_settings(const struct rkv_config *config)
{
    const char *no_files = "with --durability none, which keeps no files";
    bool durable = config->durability != RKV_DURABILITY_NONE;
    const struct {
        const char *name;
        bool idle;
        const char *why, *advice;
    } settings[] = {
        {"when-full", durable && config->when_full == RKV_WHEN_FULL_REFUSE,
         "with a disk, which keeps what leaves memory", "; --disk-budget bounds the data"},
        {"data-dir", !durable && *config->data_dir, no_files, ""},
        {"backup-dir", !durable && *config->backup_dir, no_files, ""},
        {"log-size", !durable && config->log_size, no_files, ""},
        {"disk-budget", !durable && config->disk_budget, no_files, "; --memory bounds the data"},
        {"when-disk-full", !durable && config->when_disk_full == RKV_WHEN_FULL_EVICT, no_files,
         "; see --when-full"},
        {"tls-server-name", !rkv_config_has_tls(config) && *config->tls_server_name,
         "without --tls-cert-file", ""},
        {"backlog-size", !*config->etcd && config->backlog_size != 64 * RKV_MIB, "without --etcd",
         ""},
        {"backlog-disk-size", !*config->etcd && config->backlog_disk_size != 4 * RKV_GIB,
         "without --etcd", ""},
        {"replace-after-ms", !*config->etcd && config->replace_after_ms != 600000, "without --etcd",
         ""},
        {"peer-transport", !*config->etcd && config->peer_transport != RKV_PEERS_AUTO,
         "without --etcd", ""},
    };
    for (size_t i = 0; i < RKV_COUNT(settings); i++)
        if (settings[i].idle)
            rkv_report(RKV_WARNING, "--%s has no effect %s%s", settings[i].name, settings[i].why,
                       settings[i].advice);
}
