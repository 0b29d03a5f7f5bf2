/* A setting's name as people write it. A wrong one is answered with what was likely meant. */
#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/settings.h"

#define ABBREVIATION_BYTES_MIN 3

/* Redis's well-known settings. They are not synonyms, since their values mean other things. */
static const struct redis_setting {
    const char *name;
    const char *counterpart; /* NULL if there is none */
    const char *remark;
} redis_settings[] = {
    {"requirepass", "secret-file", "which names a file that holds the password"},
    {"password", "secret-file", "which names a file that holds the password"},
    {"masterauth", "secret-file", "which all members of a cluster share"},
    {"aclfile", "read-only-secret-file", "for clients that may only read"},
    {"protected-mode", "insecure", "which is its opposite"},
    {"unixsocket", "socket", "which serves native clients"},
    {"maxclients", "max-connections", "which counts all transports together"},
    {"maxmemory", "memory", "the size of the arena"},
    {"maxmemory-policy", "when-full", "or \"when-disk-full\" on a durable server"},
    {"dir", "data-dir", "the folder of the server's files"},
    {"dbfilename", "data-dir", "the folder of the server's files"},
    {"appendonly", "durability", "which is none, async or sync"},
    {"appendfsync", "durability", "which is none, async or sync"},
    {"save", "durability", "and kvctl backup for a snapshot"},
    {"io-threads", "threads", "the number of workers"},
    {"server-cpulist", "cpus", "the processors for the workers"},
    {"loglevel", "log-level", "which is debug, info, warning or error"},
    {"slowlog-log-slower-than", "slowlog-us", "the threshold of the slow log"},
    {"slowlog-max-len", "slowlog-entries", "the length of the slow log"},
    {"replicaof", "etcd", "and kvctl cluster to choose the replicas"},
    {"slaveof", "etcd", "and kvctl cluster to choose the replicas"},
    {"cluster-enabled", "etcd", "or \"shards\" for a cluster with no replicas"},
    {"cluster-announce-ip", "advertise", "the host at which others reach this server"},
    {"min-replicas-to-write", "min-copies", "which counts the primary too"},
    {"repl-backlog-size", "backlog-size", "the recent writes kept for replicas"},
    {"lua-time-limit", "script-timeout-ms", "at which a script is ended"},
    {"busy-reply-threshold", "script-timeout-ms", "at which a script is ended"},
    {"daemonize", NULL, "kvserver stays in the foreground; run it as a service"},
    {"pidfile", NULL, "kvserver stays in the foreground; run it as a service"},
    {"logfile", NULL, "kvserver logs to standard error"},
    {"databases", NULL, "there are always 16"},
    {"tls-port", "tls-cert-file", "with which the usual ports speak TLS"},
    {"tls-ca-cert-file", "tls-ca-file", "which vouches for clients and other servers"},
    {"tls-replication", "tls-cert-file", "with which members speak TLS to each other"},
    {"tls-cluster", "tls-cert-file", "with which members speak TLS to each other"},
};

static bool is_same_letter(char typed, char known)
{
    return rkv_edit_distance((char[]){typed, '\0'}, (char[]){known, '\0'}) == 0;
}

static size_t shared_length(const char *typed, const char *known)
{
    size_t length = 0;
    while (typed[length] && is_same_letter(typed[length], known[length]))
        length++;
    return length;
}

static bool begins_with_a_swap(const char *typed, const char *known)
{
    return *typed && *known && is_same_letter(typed[0], known[1]) &&
           is_same_letter(typed[1], known[0]) && rkv_edit_distance(typed + 2, known + 2) == 0;
}

bool rkv_spelling_is_near(const char *typed, const char *known)
{
    size_t shared = shared_length(typed, known);
    return (shared >= ABBREVIATION_BYTES_MIN && (!typed[shared] || !known[shared])) ||
           begins_with_a_swap(typed + shared, known + shared) ||
           rkv_edit_distance(typed, known) <= rkv_max(strlen(typed), strlen(known)) / 3;
}

static const struct redis_setting *find_in_redis(const char *name)
{
    for (size_t i = 0; i < RKV_COUNT(redis_settings); i++)
        if (rkv_edit_distance(name, redis_settings[i].name) == 0)
            return &redis_settings[i];
    return NULL;
}

const struct rkv_setting *rkv_setting_meant(const char *name)
{
    const struct redis_setting *redis = find_in_redis(name);
    if (redis && !redis->counterpart)
        return NULL;
    const char *sought = redis ? redis->counterpart : name;
    const struct rkv_setting *nearest = NULL;
    size_t least = SIZE_MAX;
    for (const struct rkv_setting *known = rkv_settings; known->name; known++) {
        size_t distance = rkv_edit_distance(sought, known->name);
        if (!sought[shared_length(sought, known->name)])
            distance = rkv_min(distance, 1); /* "secret" is nearer "secret-file" than "socket" */
        if (distance < least && rkv_spelling_is_near(sought, known->name)) {
            nearest = known;
            least = distance;
        }
    }
    return nearest;
}

const struct rkv_setting *rkv_setting_find(const char *name, struct rkv_error *error)
{
    const struct rkv_setting *meant = rkv_setting_meant(name);
    if (meant && rkv_edit_distance(name, meant->name) == 0)
        return meant;
    const struct redis_setting *redis = find_in_redis(name);
    char advice[160] = "";
    if (redis && meant)
        rkv_format(advice, sizeof advice, "; use \"%s\", %s", meant->name, redis->remark);
    else if (redis)
        rkv_format(advice, sizeof advice, "; %s", redis->remark);
    else if (meant)
        rkv_format(advice, sizeof advice, "; the nearest is \"%s\"", meant->name);
    rkv_fail(error, RKV_INVALID, "there is no setting \"%.60s\"%s", name, advice);
    return NULL;
}
