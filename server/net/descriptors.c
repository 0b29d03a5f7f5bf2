#include "server/net/descriptors.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/util.h"
#include "server/runtime/report.h"
#include "server/storage/disk.h"

/* For a moment each: a peer that is being refused, the check of its user, a secret file. */
#define PASSING_DESCRIPTORS 12
/* Connections to etcd and to another member, and the resolver's. */
#define MEMBER_DESCRIPTORS 40

#define METRICS_CONNECTIONS_MIN 4
#define LIMIT_PER_METRICS_CONNECTION 16

/* Read anew each time, since prlimit can raise it under a running server. */
static uint64_t limit(void)
{
    struct rlimit files;
    RKV_ASSERT(getrlimit(RLIMIT_NOFILE, &files) == 0);
    return files.rlim_cur;
}

unsigned rkv_descriptors_for_metrics(void)
{
    return (unsigned)rkv_min(
        rkv_max(limit() / LIMIT_PER_METRICS_CONNECTION, METRICS_CONNECTIONS_MIN),
        RKV_METRICS_CONNECTIONS_MAX);
}

static uint64_t reserved(const struct rkv_config *config)
{
    /* A worker holds the rings of one local client until it has passed them on. The metrics port
     * also has connections that it has dismissed and not yet closed. */
    return PASSING_DESCRIPTORS + config->threads +
           (config->durability != RKV_DURABILITY_NONE
                ? rkv_disk_descriptors_max((unsigned)config->threads + 1)
                : 0) +
           (*config->etcd ? MEMBER_DESCRIPTORS : 0) +
           (config->metrics_port ? 2 * rkv_descriptors_for_metrics() : 0);
}

enum rkv_status rkv_descriptors_admit(const struct rkv_config *config, int fd,
                                      struct rkv_error *error)
{
    uint64_t files = limit();
    if ((uint64_t)fd + reserved(config) < files)
        return RKV_OK;
    return rkv_fail(error, RKV_NO_RESOURCES,
                    "the server has all the connections that its limit of %" PRIu64
                    " file descriptors allows; raise its `ulimit -n`",
                    files);
}

/* The disk and the metrics port each take a share of the limit, and so more of a higher one. */
static uint64_t limit_for(const struct rkv_config *config, uint64_t needed_now)
{
    uint64_t more = needed_now - limit();
    return needed_now + (config->durability != RKV_DURABILITY_NONE ? more / 15 + 1 : 0) +
           (config->metrics_port
                ? 3 * (uint64_t)(RKV_METRICS_CONNECTIONS_MAX - rkv_descriptors_for_metrics())
                : 0);
}

enum rkv_status rkv_descriptors_check(const struct rkv_config *config, struct rkv_error *error)
{
    int lowest_free = eventfd(0, EFD_CLOEXEC);
    if (lowest_free < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno,
                              "no file descriptor is left for a client; raise `ulimit -n`");
    close(lowest_free);
    uint64_t files = limit(), own = (uint64_t)lowest_free + reserved(config);
    if (files <= own)
        return rkv_fail(error, RKV_NO_RESOURCES,
                        "the limit of %" PRIu64 " file descriptors leaves none for clients, since "
                        "the server needs %" PRIu64 " itself; raise `ulimit -n`",
                        files, own);
    if (files - own < config->max_connections)
        rkv_report(RKV_INFO,
                   "the limit of %" PRIu64 " file descriptors leaves room for %" PRIu64
                   " connections; for all of --max-connections, raise `ulimit -n` to %" PRIu64,
                   files, files - own, limit_for(config, own + config->max_connections));
    return RKV_OK;
}
