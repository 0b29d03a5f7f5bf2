#include "server/config/shards.h"

#include <inttypes.h>
#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"

static bool is_bound(const struct rkv_config *config, const char *host)
{
    char hosts[RKV_SETTING_BYTES], *rest = hosts;
    rkv_format(hosts, sizeof hosts, "%s", *config->bind ? config->bind : "127.0.0.1,::1,localhost");
    for (const char *bound; (bound = strtok_r(rest, ", \t[]", &rest));)
        if (strcasecmp(bound, host) == 0)
            return true;
    return false;
}

static enum rkv_status find_named(const struct rkv_config *config,
                                  struct rkv_membership *membership, struct rkv_error *error)
{
    const struct rkv_map *map = &membership->map;
    struct rkv_shard self;
    if (rkv_shard_parse(config->shard_self, &self, error) != RKV_OK)
        return rkv_fail_within(error, RKV_INVALID, "--shard-self");
    for (membership->self = 0; membership->self < map->count; membership->self++)
        if (strcasecmp(map->shards[membership->self].name, self.name) == 0)
            return RKV_OK;
    return rkv_fail(error, RKV_INVALID, "--shard-self is %s, which --shards does not list",
                    self.name);
}

/* The only shard with this port, or else the only one of those with a host that is bound. */
static enum rkv_status find_by_address(const struct rkv_config *config,
                                       struct rkv_membership *membership, struct rkv_error *error)
{
    for (int by_host = 0; by_host <= 1; by_host++) {
        unsigned matches = 0;
        for (unsigned i = 0; i < membership->map.count; i++) {
            const struct rkv_shard *shard = &membership->map.shards[i];
            if (shard->port == config->port && (!by_host || is_bound(config, shard->host))) {
                membership->self = i;
                matches++;
            }
        }
        if (matches == 1)
            return RKV_OK;
    }
    return rkv_fail(error, RKV_INVALID,
                    "--bind and --port %" PRIu64 " do not single out one of --shards as this "
                    "server; correct them, or give --shard-self HOST:PORT",
                    config->port);
}

enum rkv_status rkv_config_membership(const struct rkv_config *config,
                                      struct rkv_membership *membership, struct rkv_error *error)
{
    if (rkv_map_parse(config->shards, &membership->map, error) != RKV_OK)
        return rkv_fail_within(error, RKV_INVALID, "--shards");
    if (rkv_map_has_replicas(&membership->map))
        return rkv_fail(error, RKV_INVALID,
                        "--shards names replicas, which need --etcd in its place");
    return *config->shard_self ? find_named(config, membership, error)
                               : find_by_address(config, membership, error);
}

enum rkv_status rkv_config_advertised(const struct rkv_config *config,
                                      char address[RKV_SHARD_NAME_BYTES], struct rkv_error *error)
{
    const char *flag = *config->advertise ? "--advertise" : "--bind";
    const char *host = *config->advertise ? config->advertise
                       : *config->bind    ? config->bind
                                          : "127.0.0.1";
    host += strspn(host, ", \t[");
    int length = (int)strcspn(host, *config->advertise ? "]" : ", \t]");
    const char *colon = memchr(host, ':', (size_t)length);
    char text[RKV_SETTING_BYTES + 16];
    rkv_format(text, sizeof text, colon ? "[%.*s]:%" PRIu64 : "%.*s:%" PRIu64, length, host,
               config->port);
    struct rkv_shard self;
    if ((colon && !strchr(colon + 1, ':')) || rkv_shard_parse(text, &self, NULL) != RKV_OK)
        return rkv_fail(error, RKV_INVALID,
                        "%s %.80s: give an address or a host name, without a port", flag, host);
    if (!self.host[strspn(self.host, "0.:")])
        return rkv_fail(error, RKV_INVALID,
                        "%s %s is no address that others can dial; give --advertise HOST", flag,
                        self.host);
    memcpy(address, self.name, sizeof self.name);
    return RKV_OK;
}
