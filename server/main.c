/* kvserver. Exits 0 after SIGTERM, SIGINT or a take-over, 1 on a failure, and 2 on a bad setting.
 */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/base/streams.h"
#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/config/check.h"
#include "server/config/directories.h"
#include "server/config/environment.h"
#include "server/config/load.h"
#include "server/config/resolve.h"
#include "server/process.h"
#include "server/runtime/report.h"
#include "server/storage/disk.h"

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

static void report_settings(const struct rkv_config *config)
{
    rkv_config_report_unused_variables();
    rkv_config_report_idle_settings(config);
    if (config->memory_limit)
        rkv_report(RKV_INFO,
                   "defaults were lowered to fit the cgroup's memory limit of %s; "
                   "--print-config shows them",
                   rkv_size_text(config->memory_limit).text);
}

static enum rkv_status serve(struct rkv_config *config, bool takes_over, struct rkv_error *error)
{
    enum rkv_status status = rkv_report_start(error);
    if (status != RKV_OK)
        return status;
    RKV_ASSERT(signal(SIGPIPE, SIG_IGN) != SIG_ERR && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    report_settings(config);
    status = rkv_config_check_port_change(config, error);
    return status == RKV_OK ? rkv_process_serve(config, takes_over, error) : status;
}

static enum rkv_status print_config(const struct rkv_config *config, struct rkv_error *error)
{
    enum rkv_status status = rkv_config_check_printable(config, error);
    if (status != RKV_OK)
        return status;
    report_settings(config);
    rkv_config_print(config, stdout);
    return rkv_stdout_close(error);
}

/* For the files of a server that is stopped. */
static enum rkv_status examine(enum rkv_action action, struct rkv_config *config,
                               struct rkv_error *error)
{
    enum rkv_status status = rkv_config_resolve_directories(config, error);
    if (status != RKV_OK)
        return status;
    const char *more[RKV_PATHS_MAX];
    rkv_config_list_drives(config, more);
    struct rkv_disk_options options = {.directory = config->data_dir, .more_directories = more};
    if (action == RKV_ACTION_CHECK)
        return rkv_disk_check(&options, error);
    char target[RKV_SETTING_BYTES];
    rkv_config_name_repaired(config, target);
    return rkv_disk_repair(&options, target, stdout, error);
}

static enum rkv_status act(enum rkv_action action, struct rkv_config *config,
                           struct rkv_error *error)
{
    if (action == RKV_ACTION_CHECK || action == RKV_ACTION_REPAIR)
        return examine(action, config, error);
    enum rkv_status status = rkv_config_resolve(config, error);
    if (status == RKV_OK)
        status = rkv_config_check(config, error);
    if (status == RKV_OK && *config->etcd)
        status = rkv_member_check(config, error);
    if (status != RKV_OK)
        return status;
    return action == RKV_ACTION_PRINT ? print_config(config, error)
                                      : serve(config, action == RKV_ACTION_TAKE_OVER, error);
}

/* For a failure that is answered to whoever typed the command, and not in the log's format. */
static int complain(enum rkv_status status, const struct rkv_error *error)
{
    char text[RKV_ESCAPE_GROWTH * RKV_ERROR_BYTES];
    rkv_escape(text, sizeof text, (struct rkv_bytes){error->text, strlen(error->text)});
    (void)fprintf(stderr, "kvserver: %s\n%s", text,
                  status == RKV_INVALID ? "See kvserver --help.\n" : "");
    return status == RKV_INVALID ? EXIT_USAGE : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    static struct rkv_config config;
    struct rkv_error error;
    enum rkv_action action;
    enum rkv_status status = rkv_streams_reserve(&error);
    if (status == RKV_OK)
        status = rkv_config_load(argc, argv, &config, &action, &error);
    if (status != RKV_OK)
        return complain(status, &error);
    if (action == RKV_ACTION_HELP || action == RKV_ACTION_VERSION) {
        if (action == RKV_ACTION_HELP)
            rkv_config_print_help(stdout);
        else
            printf("kvserver %s\n", rkv_version());
        status = rkv_stdout_close(&error);
        return status == RKV_OK ? EXIT_SUCCESS : complain(status, &error);
    }

    rkv_report_as_json(config.log_format == RKV_LOG_JSON);
    rkv_report_from((enum rkv_level)config.log_level);
    status = act(action, &config, &error);
    if (status == RKV_OK)
        return EXIT_SUCCESS;
    rkv_config_locate(&config, &error);
    if (action == RKV_ACTION_PRINT)
        return complain(status, &error);
    rkv_report(RKV_ERROR, "%s", error.text);
    return status == RKV_INVALID ? EXIT_USAGE : EXIT_FAILURE;
}
