/* kvserver. Exits 0 after SIGTERM or SIGINT, 1 on a failure, and 2 on a bad setting. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "server/config/resolve.h"
#include "server/disk/disk.h"
#include "server/notify.h"
#include "server/report.h"
#include "server/server.h"

#define EXIT_USAGE 2

/* If this fails, whatever meets the limit says how to raise it. */
static void raise_limit(unsigned resource)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit))
        return;
    limit.rlim_cur = limit.rlim_max;
    if (setrlimit(resource, &limit))
        rkv_report(RKV_DEBUG, "could not raise resource limit %u", resource);
}

/* No error, so that one file can serve at every durability. A default says nothing, since
 * --print-config writes those too. */
static void warn_of_idle_settings(const struct rkv_config *config)
{
    if (config->durability != RKV_DURABILITY_NONE) {
        if (config->when_full == RKV_WHEN_FULL_REFUSE)
            rkv_report(RKV_WARNING, "--when-full has no effect with a disk, which keeps what "
                                    "leaves memory; --disk-budget bounds the data");
        return;
    }
    const char *why = "has no effect with --durability none, which keeps no files";
    if (config->log_size)
        rkv_report(RKV_WARNING, "--log-size %s", why);
    if (config->disk_budget)
        rkv_report(RKV_WARNING, "--disk-budget %s; --memory bounds the data", why);
    if (config->when_disk_full == RKV_WHEN_FULL_EVICT)
        rkv_report(RKV_WARNING, "--when-disk-full %s; see --when-full", why);
}

static enum rkv_status serve(struct rkv_config *config, struct rkv_error *error)
{
    enum rkv_status status = rkv_report_start(error);
    if (status != RKV_OK)
        return status;
    /* Before any other thread starts, so that only this one takes them. */
    sigset_t awaited;
    RKV_ASSERT(!sigemptyset(&awaited) && !sigaddset(&awaited, SIGTERM) &&
               !sigaddset(&awaited, SIGINT) && !sigaddset(&awaited, SIGHUP));
    RKV_ASSERT(pthread_sigmask(SIG_BLOCK, &awaited, NULL) == 0);
    RKV_ASSERT(signal(SIGPIPE, SIG_IGN) != SIG_ERR && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    warn_of_idle_settings(config);

    struct rkv_server *server;
    status = rkv_server_start(config, &server, error);
    if (status != RKV_OK)
        return status;
    rkv_report(RKV_INFO, "ready");
    rkv_notify("READY=1");
    int number;
    for (;;) {
        RKV_ASSERT(sigwait(&awaited, &number) == 0);
        if (number != SIGHUP)
            break;
        rkv_server_reload(server);
    }
    rkv_report(RKV_INFO, "stopping on %s", number == SIGTERM ? "SIGTERM" : "SIGINT");
    rkv_notify("STOPPING=1");
    status = rkv_server_stop(server, error);
    if (status == RKV_OK)
        rkv_report(RKV_INFO, "stopped");
    return status;
}

int main(int argc, char **argv)
{
    static struct rkv_config config;
    struct rkv_error error;
    enum rkv_action action;
    enum rkv_status status = rkv_config_load(argc, argv, &config, &action, &error);
    if (status == RKV_OK && action == RKV_ACTION_HELP)
        return rkv_config_print_help(stdout) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (status == RKV_OK && action == RKV_ACTION_VERSION)
        return printf("kvserver %s\n", rkv_version()) > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    if (action == RKV_ACTION_CHECK)
        config.durability = RKV_DURABILITY_SYNC;
    if (status == RKV_OK && (status = rkv_config_resolve(&config, &error)) != RKV_OK)
        rkv_config_locate(&config, &error);
    if (status != RKV_OK) {
        (void)fprintf(stderr, "kvserver: %s\nSee kvserver --help.\n", error.text);
        return EXIT_USAGE;
    }
    if (action == RKV_ACTION_PRINT)
        return rkv_config_print(&config, stdout) ? EXIT_SUCCESS : EXIT_FAILURE;

    rkv_report_as_json(config.log_format == RKV_LOG_JSON);
    rkv_report_from((enum rkv_level)config.log_level);
    status = action == RKV_ACTION_CHECK ? rkv_disk_check(config.data_dir, &error)
                                        : serve(&config, &error);
    if (status == RKV_OK)
        return EXIT_SUCCESS;
    rkv_config_locate(&config, &error);
    rkv_report(RKV_ERROR, "%s", error.text);
    return status == RKV_INVALID ? EXIT_USAGE : EXIT_FAILURE;
}
