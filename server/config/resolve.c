#include "server/config/resolve.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/format/layout.h"
#include "common/verbs/cm.h"
#include "server/config/cgroup.h"
#include "server/config/cpus.h"
#include "server/config/directories.h"
#include "server/config/memory.h"
#include "server/config/tls.h"

#define DEFAULT_THREADS_MAX 8

static uint64_t default_threads(uint64_t quota)
{
    cpu_set_t allowed;
    int processors = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    return rkv_min(rkv_max(rkv_min((uint64_t)processors, quota) / 2, 1), DEFAULT_THREADS_MAX);
}

enum rkv_status rkv_config_resolve(struct rkv_config *config, struct rkv_error *error)
{
    struct rkv_cgroup_limits limits = rkv_cgroup_limits();
    struct rkv_cpus cpus;
    RKV_ASSERT(rkv_cpus_parse(config->cpus, &cpus));
    if (!config->threads)
        config->threads = cpus.count ? cpus.count : default_threads(limits.processors);
    if (!config->slice_size)
        for (config->slice_size = RKV_GIB; config->slice_size * RKV_SLICES_MAX < config->memory;)
            config->slice_size *= 2;
    enum rkv_status status = config->durability == RKV_DURABILITY_NONE
                                 ? RKV_OK
                                 : rkv_config_resolve_directories(config, error);
    return status == RKV_OK ? rkv_config_fit_memory(config, limits.memory_bytes, error) : status;
}

static enum rkv_status default_socket(struct rkv_config *config, struct rkv_error *error)
{
    char folder[64];
    struct stat status;
    rkv_format(folder, sizeof folder, "/tmp/rdmakv-%u", geteuid());
    if ((mkdir(folder, 0700) && errno != EEXIST) || lstat(folder, &status))
        return rkv_fail_errno(error, RKV_IO, errno, "create %s for the socket (or give --socket)",
                              folder);
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid())
        return rkv_fail(error, RKV_DENIED,
                        "%s is not this user's folder; remove it, or give --socket", folder);
    rkv_format(config->socket, sizeof config->socket, "%s/%" PRIu64 ".sock", folder, config->port);
    return RKV_OK;
}

enum rkv_status rkv_config_resolve_socket(struct rkv_config *config, struct rkv_error *error)
{
    if (!*config->socket)
        return default_socket(config, error);
    if (*config->socket == '/')
        return RKV_OK;
    char path[RKV_SETTING_BYTES];
    if (!getcwd(path, sizeof path))
        return rkv_fail_errno(error, RKV_IO, errno, "find the working directory");
    size_t used = strlen(path);
    rkv_format(path + used, sizeof path - used, "/%s", config->socket);
    memcpy(config->socket, path, sizeof path);
    return RKV_OK;
}

static enum rkv_status add_address(const struct rkv_config *config, const struct addrinfo *found,
                                   struct rkv_addresses *addresses, struct rkv_error *error)
{
    struct sockaddr_storage address = {0};
    memcpy(&address, found->ai_addr, found->ai_addrlen);
    for (unsigned i = 0; i < addresses->count; i++)
        if (memcmp((const uint8_t *)&addresses->list[i], (const uint8_t *)&address,
                   found->ai_addrlen) == 0)
            return RKV_OK;
    if (!rkv_config_admits_remote(config) && !rkv_cm_is_loopback(found->ai_addr))
        return rkv_fail(
            error, RKV_INVALID,
            "--bind %s is beyond loopback, where anyone who can connect may read and write "
            "every key; add --secret-file FILE to keep strangers out, or --insecure"
            " to allow that",
            rkv_cm_name(found->ai_addr).host);
    if (addresses->count == RKV_ADDRESSES_MAX)
        return rkv_fail(error, RKV_INVALID, "--bind has more than %d addresses", RKV_ADDRESSES_MAX);
    addresses->list[addresses->count++] = address;
    return RKV_OK;
}

static bool is_host_name(const char *host)
{
    while (isalnum((unsigned char)*host) || (*host && strchr("-_.", *host)))
        host++;
    return !*host;
}

/* Without `look_up` it passes over host names. */
static enum rkv_status find_addresses(const struct rkv_config *config, bool look_up,
                                      struct rkv_addresses *addresses, struct rkv_error *error)
{
    char hosts[RKV_SETTING_BYTES], port[8], *rest = hosts;
    rkv_format(hosts, sizeof hosts, "%s", *config->bind ? config->bind : "127.0.0.1,::1");
    rkv_format(port, sizeof port, "%" PRIu64, config->port);
    addresses->count = 0;
    bool named = false;
    enum rkv_status status = RKV_OK;
    for (char *host; status == RKV_OK && (host = strtok_r(rest, ", \t", &rest));) {
        size_t length = strlen(host);
        if (host[0] == '[' && host[length - 1] == ']')
            host++ [length - 1] = '\0';
        named = true;
        bool is_name = is_host_name(host);
        const struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                                       .ai_flags = AI_NUMERICSERV |
                                                   (look_up && is_name ? 0 : AI_NUMERICHOST)};
        struct addrinfo *all;
        int code = getaddrinfo(host, port, &hints, &all);
        if (code && is_name && !look_up)
            continue;
        /* An outage of DNS is no bad setting, and a service manager must try again. */
        if (code)
            return rkv_fail(error, code == EAI_AGAIN ? RKV_UNAVAILABLE : RKV_INVALID,
                            "--bind %.80s: %s; give an address or a host name, without a port",
                            host, gai_strerror(code));
        for (const struct addrinfo *found = all; found && status == RKV_OK; found = found->ai_next)
            status = add_address(config, found, addresses, error);
        freeaddrinfo(all);
    }
    return named ? status : rkv_fail(error, RKV_INVALID, "--bind names no address");
}

enum rkv_status rkv_config_addresses(const struct rkv_config *config,
                                     struct rkv_addresses *addresses, struct rkv_error *error)
{
    return find_addresses(config, true, addresses, error);
}

enum rkv_status rkv_config_check_bind(const struct rkv_config *config, struct rkv_error *error)
{
    struct rkv_addresses addresses;
    return find_addresses(config, false, &addresses, error);
}
