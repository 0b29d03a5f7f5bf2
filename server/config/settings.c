#include "server/config/settings.h"

#include <ctype.h>
#include <inttypes.h>
#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/net/worker.h"
#include "server/store/memory/arena.h"

#define FIELD(name) offsetof(struct rkv_config, name)
#define WORD_BYTES_MAX 40
#define DAY_MS 86400000

const struct rkv_setting rkv_settings[] = {
    {"bind", RKV_SETTING_LIST, FIELD(bind), "ADDR[,ADDR...]", NULL, 0, 0,
     "Addresses for RDMA and TCP; each selects its RDMA device. Default: loopback"},
    {"port", RKV_SETTING_COUNT, FIELD(port), "N", "7477", 1, 65535,
     "The port of both RDMA and TCP"},
    {"resp-port", RKV_SETTING_COUNT, FIELD(resp_port), "N", NULL, 0, 65535,
     "A port for Redis clients, on the same addresses. Default: none"},
    {"socket", RKV_SETTING_TEXT, FIELD(socket), "PATH", NULL, 0, 0,
     "The Unix socket for local clients. Default: /tmp/rdmakv-UID/PORT.sock"},
    {"insecure", RKV_SETTING_SWITCH, FIELD(insecure), "", NULL, 0, 1,
     "Listen beyond loopback, where anyone who can connect may read and write"},
    {"memory", RKV_SETTING_SIZE, FIELD(memory), "SIZE", "256M", RKV_ARENA_BYTES_MIN,
     RKV_ARENA_BYTES_MAX,
     "The arena: values and index. RDMA locks all of it, once for each device"},
    {"slice-size", RKV_SETTING_SIZE, FIELD(slice_size), "SIZE", NULL, RKV_PAGE_BYTES,
     RKV_ARENA_BYTES_MAX, "Each memory region; a power of two. Default: 1G, or more above 512G"},
    {"when-full", RKV_SETTING_CHOICE, FIELD(when_full), "refuse|evict", "evict", 0, 0,
     "What a write to a full arena does, with --durability none"},
    {"durability", RKV_SETTING_CHOICE, FIELD(durability), "none|async|sync", "sync", 0, 0,
     "No files; a crash may lose the last writes; or reply only after the sync"},
    {"data-dir", RKV_SETTING_TEXT, FIELD(data_dir), "DIR", NULL, 0, 0,
     "Created if absent. Default: ~/.local/share/rdmakv/PORT, or under $XDG_DATA_HOME"},
    {"backup-dir", RKV_SETTING_TEXT, FIELD(backup_dir), "DIR", NULL, 0, 0,
     "Where kvctl backup puts its copies. Default: backups, in the data directory"},
    {"log-size", RKV_SETTING_SIZE, FIELD(log_size), "SIZE", NULL, 256 * RKV_KIB, 16 * RKV_GIB,
     "Bounds the log, and memory for writes awaiting a checkpoint. Default: 256M"},
    {"disk-budget", RKV_SETTING_SIZE, FIELD(disk_budget), "SIZE", NULL, 4 * RKV_MIB, RKV_GIB << 30,
     "Bounds the stored data. Default: no bound"},
    {"when-disk-full", RKV_SETTING_CHOICE, FIELD(when_disk_full), "refuse|evict", "refuse", 0, 0,
     "What a write past the disk budget does"},
    {"shards", RKV_SETTING_LIST, FIELD(shards), "'HOST:PORT [resp PORT] [slots A-B...],...'", NULL,
     0, 0, "Every server of a sharded cluster, the same on each. Default: this one has all keys"},
    {"shard-self", RKV_SETTING_TEXT, FIELD(shard_self), "HOST:PORT", NULL, 0, 0,
     "Which of the shards this server is. Default: the one that matches its port and address"},
    {"threads", RKV_SETTING_COUNT, FIELD(threads), "N", NULL, 1, RKV_WORKERS_MAX,
     "Workers. Default: half the processors, up to 8"},
    {"poll-us", RKV_SETTING_COUNT, FIELD(poll_us), "N", "200", 0, 1000000,
     "How long a worker polls after work before it sleeps"},
    {"io-uring", RKV_SETTING_CHOICE, FIELD(io_uring), "off|auto", "auto", 0, 0,
     "Use io_uring where it is allowed, or never"},
    {"max-connections", RKV_SETTING_COUNT, FIELD(max_connections), "N", "16384", 1, 1000000,
     "On all transports together"},
    {"heartbeat-ms", RKV_SETTING_COUNT, FIELD(heartbeat_ms), "N", "5000", 1, DAY_MS,
     "Silence after which the adapter of an RDMA client is probed"},
    {"stall-timeout-ms", RKV_SETTING_COUNT, FIELD(stall_timeout_ms), "N", "30000", 1, DAY_MS,
     "How long an upload or a reply may make no progress"},
    {"log-level", RKV_SETTING_CHOICE, FIELD(log_level), "debug|info|warning|error", "info", 0, 0,
     "The least that is reported on standard error"},
    {0},
};
_Static_assert(RKV_COUNT(rkv_settings) <= RKV_SETTINGS_MAX, "sources keep a bit for each");

static int fold(char letter)
{
    return letter == '_' ? '-' : tolower((unsigned char)letter);
}

/* Letters to add, drop or change. `known` has at most WORD_BYTES_MAX. */
static size_t distance(const char *typed, const char *known)
{
    size_t length = rkv_min(strlen(known), WORD_BYTES_MAX), row[WORD_BYTES_MAX + 1];
    for (size_t j = 0; j <= WORD_BYTES_MAX; j++)
        row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t change = diagonal + (fold(*typed) != known[j - 1]);
            diagonal = row[j];
            row[j] = rkv_min(change, rkv_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

const struct rkv_setting *rkv_setting_find(const char *name, struct rkv_error *error)
{
    const struct rkv_setting *nearest = rkv_settings;
    for (const struct rkv_setting *known = rkv_settings; known->name; known++)
        if (distance(name, known->name) < distance(name, nearest->name))
            nearest = known;
    if (distance(name, nearest->name) == 0)
        return nearest;
    rkv_fail(error, RKV_INVALID, "there is no setting \"%.60s\"; the nearest is \"%s\"", name,
             nearest->name);
    return NULL;
}

static bool find_word(const char *words, const char *value, uint64_t *index)
{
    for (*index = 0; *words; ++*index) {
        size_t length = strcspn(words, "|");
        if (strlen(value) == length && strncasecmp(words, value, length) == 0)
            return true;
        words += length + (words[length] == '|');
    }
    return false;
}

static enum rkv_status apply_text(const struct rkv_setting *setting, const char *value, bool again,
                                  char *text, struct rkv_error *error)
{
    size_t used = again && setting->type == RKV_SETTING_LIST ? strlen(text) : 0;
    if (used + 1 + strlen(value) >= RKV_SETTING_BYTES)
        return rkv_fail(error, RKV_INVALID, "%s is over %d bytes long", setting->name,
                        RKV_SETTING_BYTES - 2);
    rkv_format(text + used, RKV_SETTING_BYTES - used, "%s%s", used ? "," : "", value);
    return RKV_OK;
}

enum rkv_status rkv_setting_apply(const struct rkv_setting *setting, const char *value, bool again,
                                  struct rkv_config *config, struct rkv_error *error)
{
    void *field = (char *)config + setting->offset;
    const char *name = setting->name;
    uint64_t number = 0;
    if (!*value)
        return rkv_fail(error, RKV_INVALID, "%s needs a value", name);
    switch (setting->type) {
    case RKV_SETTING_TEXT:
    case RKV_SETTING_LIST:
        return apply_text(setting, value, again, field, error);
    case RKV_SETTING_COUNT:
        if (!rkv_parse_count(value, &number) || number < setting->min || number > setting->max)
            return rkv_fail(error, RKV_INVALID,
                            "%s is \"%.60s\"; use a whole number from %" PRIu64 " to %" PRIu64,
                            name, value, setting->min, setting->max);
        break;
    case RKV_SETTING_SIZE:
        if (!rkv_parse_size(value, &number) || number < setting->min || number > setting->max)
            return rkv_fail(error, RKV_INVALID,
                            "%s is \"%.60s\"; use a size from %s to %s, such as 512M or 4GiB", name,
                            value, rkv_size_text(setting->min).text,
                            rkv_size_text(setting->max).text);
        break;
    case RKV_SETTING_CHOICE:
        if (!find_word(setting->form, value, &number))
            return rkv_fail(error, RKV_INVALID, "%s is \"%.60s\"; use one of %s", name, value,
                            setting->form);
        break;
    case RKV_SETTING_SWITCH:
        if (!find_word("no|yes|false|true|off|on|0|1", value, &number))
            return rkv_fail(error, RKV_INVALID, "%s is \"%.60s\"; use yes or no", name, value);
        number %= 2;
        break;
    }
    *(uint64_t *)field = number;
    return RKV_OK;
}
