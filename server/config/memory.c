#include "server/config/memory.h"

#include <inttypes.h>
#include <sys/statvfs.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cache/huge_pages.h"
#include "server/config/directories.h"
#include "server/config/settings.h"

/* The program, its libraries, its threads' stacks and the disk's buffers. */
#define PROCESS_BYTES (16 * RKV_MIB)
#define WORKER_BYTES (256 * RKV_KIB)

/* Defaults leave a quarter of the limit, up to this, for connections and the page cache. */
#define SPARE_BYTES_MAX (256 * RKV_MIB)

#define LOG_BYTES_DEFAULT (256 * RKV_MIB)

enum {
    ARENA,
    LOG,
    BACKLOG,
    RESP,
    PARTS
};

struct part {
    const char *setting;
    uint64_t bytes;  /* 0 if this server has none */
    uint64_t weight; /* of the defaults, the one with the most bytes times this is halved first */
};

/* The tables beside the arena take 1/32 of it, and the kernel's for its pages 1/256. Pages from the
 * hugetlb pool are not charged to the memory controller. */
static uint64_t need_of(const struct rkv_config *config, const struct part parts[PARTS])
{
    uint64_t arena = parts[ARENA].bytes;
    return PROCESS_BYTES + config->threads * WORKER_BYTES + arena / 32 + arena / 256 +
           (config->huge_pages == RKV_HUGE_PAGES_HUGETLB ? 0 : arena) + parts[LOG].bytes +
           parts[BACKLOG].bytes + parts[RESP].bytes;
}

/* Returns false if no default can be lowered. The arena keeps an eighth of the limit, and the
 * others a 64th, since less would cost much and free little. */
static bool halve_a_default(const struct rkv_config *config, uint64_t limit_bytes,
                            struct part parts[PARTS])
{
    struct part *chosen = NULL;
    for (struct part *part = parts; part < parts + PARTS; part++) {
        const struct rkv_setting *setting = rkv_setting_find(part->setting, NULL);
        if (!rkv_setting_is_given(setting, config) &&
            part->bytes / 2 >=
                rkv_max(setting->min, limit_bytes / (part == &parts[ARENA] ? 8 : 64)) &&
            (!chosen || part->bytes * part->weight > chosen->bytes * chosen->weight))
            chosen = part;
    }
    if (chosen)
        chosen->bytes /= 2;
    return chosen;
}

/* Blames the largest part that was given, and says how large it may be. */
static enum rkv_status refuse(const struct rkv_config *config, uint64_t limit_bytes,
                              struct part parts[PARTS], struct rkv_error *error)
{
    struct part *largest = NULL;
    for (struct part *part = parts; part < parts + PARTS; part++)
        if (part->bytes && rkv_setting_is_given(rkv_setting_find(part->setting, NULL), config) &&
            (!largest || part->bytes > largest->bytes))
            largest = part;
    uint64_t need = need_of(config, parts);
    if (!largest)
        return rkv_fail(
            error, RKV_INVALID,
            "even with a lower default for --memory the server needs %s, but its cgroup's "
            "memory limit is %s; raise that",
            rkv_size_text(need).text, rkv_size_text(limit_bytes).text);

    uint64_t given = largest->bytes;
    for (largest->bytes -= given % RKV_MIB; largest->bytes && need_of(config, parts) > limit_bytes;)
        largest->bytes -= RKV_MIB;
    char advice[80] = "lower it and the other sizes";
    if (largest->bytes >= rkv_setting_find(largest->setting, NULL)->min)
        rkv_format(advice, sizeof advice, "lower it to %" PRIu64 "M or less",
                   largest->bytes / RKV_MIB);
    return rkv_fail(error, RKV_INVALID,
                    "--%s is %s, with which the server needs %s, but its cgroup's memory limit is "
                    "%s; %s, or raise the limit",
                    largest->setting, rkv_size_text(given).text, rkv_size_text(need).text,
                    rkv_size_text(limit_bytes).text, advice);
}

/* A lowered default must still be no more than the disk's own, an eighth of its file system. */
static uint64_t fit_log_to_disk(const struct rkv_config *config, uint64_t bytes)
{
    char folder[RKV_SETTING_BYTES];
    struct statvfs about;
    rkv_nearest_existing(config->data_dir, folder);
    if (statvfs(folder, &about) != 0 || about.f_blocks == 0)
        return bytes;
    return rkv_max(rkv_min(bytes, (uint64_t)about.f_blocks * about.f_frsize / 8),
                   rkv_setting_find("log-size", NULL)->min);
}

enum rkv_status rkv_config_fit_memory(struct rkv_config *config, uint64_t limit_bytes,
                                      struct rkv_error *error)
{
    if (limit_bytes == UINT64_MAX)
        return RKV_OK;
    uint64_t log_bytes = config->log_size ? config->log_size : LOG_BYTES_DEFAULT;
    if (config->durability == RKV_DURABILITY_NONE)
        log_bytes = 0;
    const struct rkv_setting *resp = rkv_setting_find("resp-memory", NULL);
    bool resp_given = rkv_setting_is_given(resp, config);
    struct part parts[PARTS] = {
        [ARENA] = {"memory", config->memory, 1},
        [LOG] = {"log-size", log_bytes, 3},
        [BACKLOG] = {"backlog-size", *config->etcd ? config->backlog_size : 0, 5},
        [RESP] = {"resp-memory", config->resp_port && resp_given ? config->resp_memory : 0, 0},
    };
    uint64_t target_bytes = limit_bytes - rkv_min(limit_bytes / 4, SPARE_BYTES_MAX);
    while (need_of(config, parts) > target_bytes && halve_a_default(config, limit_bytes, parts))
        config->memory_limit = limit_bytes;
    if (need_of(config, parts) > limit_bytes)
        return refuse(config, limit_bytes, parts, error);

    /* The Redis port takes its buffers only as needed, so by default they share what is spare. */
    uint64_t spare_mib = (limit_bytes - need_of(config, parts)) / RKV_MIB;
    if (!resp_given)
        config->resp_memory =
            rkv_max(rkv_min(config->resp_memory, spare_mib * 3 / 4 * RKV_MIB), resp->min);
    config->memory = parts[ARENA].bytes;
    if (parts[LOG].bytes < log_bytes)
        config->log_size = fit_log_to_disk(config, parts[LOG].bytes);
    if (*config->etcd)
        config->backlog_size = parts[BACKLOG].bytes;
    return RKV_OK;
}
