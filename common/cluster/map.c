#include "common/cluster/map.h"

#include <ctype.h>
#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"

#define UNOWNED UINT8_MAX
#define BLANKS " \t"
#define HOST_MARKS ".-_:%"

static bool parse_port(const char *text, uint16_t *port)
{
    uint64_t number;
    if (!rkv_parse_count(text, &number) || number < 1 || number > UINT16_MAX)
        return false;
    *port = (uint16_t)number;
    return true;
}

enum rkv_status rkv_shard_parse(const char *address, struct rkv_shard *shard,
                                struct rkv_error *error)
{
    bool bracketed = *address == '[';
    const char *host = address + bracketed;
    size_t length = strcspn(host, bracketed ? "]" : ":");
    bool valid = length && length < sizeof shard->host && (!bracketed || host[length]);
    *shard = (struct rkv_shard){.port = RKV_DEFAULT_PORT};
    for (size_t i = 0; valid && i < length; i++) {
        valid = isalnum((unsigned char)host[i]) || strchr(HOST_MARKS, host[i]);
        shard->host[i] = host[i];
    }
    const char *rest = valid ? host + length + bracketed : "";
    if (!valid || (*rest && (*rest != ':' || !parse_port(rest + 1, &shard->port))))
        return rkv_fail(error, RKV_INVALID,
                        "\"%.80s\" is not HOST:PORT; an IPv6 address goes in brackets", address);
    rkv_format(shard->name, sizeof shard->name, strchr(shard->host, ':') ? "[%s]:%u" : "%s:%u",
               shard->host, shard->port);
    return RKV_OK;
}

static enum rkv_status take_range(struct rkv_map *map, char *word, struct rkv_error *error)
{
    const char *name = map->shards[map->count].name;
    char *dash = strchr(word, '-');
    uint64_t first, last;
    if (dash)
        *dash = '\0';
    bool valid = rkv_parse_count(word, &first) && rkv_parse_count(dash ? dash + 1 : word, &last);
    if (dash)
        *dash = '-';
    if (!valid || first > last || last >= RKV_SLOTS)
        return rkv_fail(error, RKV_INVALID,
                        "%s has the slots \"%.40s\"; write FIRST-LAST, within 0-%d", name, word,
                        RKV_SLOTS - 1);
    for (uint64_t slot = first; slot <= last; slot++) {
        if (map->owners[slot] != UNOWNED)
            return rkv_fail(error, RKV_INVALID, "slot %u is given twice: to %s and to %s",
                            (unsigned)slot, map->shards[map->owners[slot]].name, name);
        map->owners[slot] = (uint8_t)map->count;
    }
    return RKV_OK;
}

static bool is_listed(const struct rkv_map *map, const char *name)
{
    for (unsigned i = 0; i <= map->count; i++) {
        if (strcasecmp(map->shards[i].name, name) == 0)
            return true;
        for (unsigned j = 0; j < map->replicas[i].count; j++)
            if (strcasecmp(map->replicas[i].servers[j].name, name) == 0)
                return true;
    }
    return false;
}

static enum rkv_status take_address(const struct rkv_map *map, const char *address,
                                    struct rkv_shard *server, struct rkv_error *error)
{
    struct rkv_shard parsed;
    enum rkv_status status = rkv_shard_parse(address, &parsed, error);
    if (status != RKV_OK)
        return status;
    if (is_listed(map, parsed.name))
        return rkv_fail(error, RKV_INVALID, "%s is listed twice", parsed.name);
    *server = parsed;
    return RKV_OK;
}

static enum rkv_status take_replica(struct rkv_map *map, const char *address,
                                    struct rkv_shard **server, struct rkv_error *error)
{
    struct rkv_replicas *replicas = &map->replicas[map->count];
    const char *name = map->shards[map->count].name;
    if (!address)
        return rkv_fail(error, RKV_INVALID, "%s needs an address after \"replica\"", name);
    if (replicas->count == RKV_COUNT(replicas->servers))
        return rkv_fail(error, RKV_INVALID, "%s has more than %u replicas", name, replicas->count);
    *server = &replicas->servers[replicas->count++];
    return take_address(map, address, *server, error);
}

/* What follows a shard's address. A Redis port is that of the server last named. */
static enum rkv_status take_words(struct rkv_map *map, char *rest, struct rkv_error *error)
{
    struct rkv_shard *shard = &map->shards[map->count];
    enum rkv_status status = RKV_OK;
    bool in_slots = false;
    for (char *word; status == RKV_OK && (word = strtok_r(rest, BLANKS, &rest));) {
        if (strcasecmp(word, "resp") == 0) {
            in_slots = false;
            word = strtok_r(rest, BLANKS, &rest);
            if (!word || !parse_port(word, &shard->resp_port))
                return rkv_fail(error, RKV_INVALID, "%s needs a port after \"resp\"", shard->name);
        } else if (strcasecmp(word, "slots") == 0) {
            in_slots = true;
            word = strtok_r(rest, BLANKS, &rest);
            status = word ? take_range(map, word, error)
                          : rkv_fail(error, RKV_INVALID, "%s needs a range after \"slots\"",
                                     shard->name);
        } else if (strcasecmp(word, "replica") == 0) {
            in_slots = false;
            status = take_replica(map, strtok_r(rest, BLANKS, &rest), &shard, error);
        } else if (in_slots) {
            status = take_range(map, word, error);
        } else {
            return rkv_fail(error, RKV_INVALID,
                            "\"%.60s\" follows %s; write each shard as HOST:PORT [resp PORT] "
                            "[slots FIRST-LAST...], with commas between shards",
                            word, shard->name);
        }
    }
    return status;
}

static enum rkv_status take_shard(struct rkv_map *map, char *entry, struct rkv_error *error)
{
    const char *address = strtok_r(entry, BLANKS, &entry);
    if (!address)
        return RKV_OK;
    if (map->count == RKV_SHARDS_MAX)
        return rkv_fail(error, RKV_INVALID, "there are more than %d shards", RKV_SHARDS_MAX);
    enum rkv_status status = take_address(map, address, &map->shards[map->count], error);
    if (status == RKV_OK)
        status = take_words(map, entry, error);
    map->count++;
    return status;
}

/* Rounded as redis-cli rounds, so that three shards get the ranges that people know. */
static void share_evenly(struct rkv_map *map)
{
    for (unsigned shard = 0, slot = 0; shard < map->count; shard++)
        while (slot < ((shard + 1) * RKV_SLOTS + map->count / 2) / map->count)
            map->owners[slot++] = (uint8_t)shard;
}

static enum rkv_status check_cover(const struct rkv_map *map, struct rkv_error *error)
{
    for (unsigned shard = 0; shard < map->count; shard++)
        if (!memchr(map->owners, (int)shard, RKV_SLOTS))
            return rkv_fail(error, RKV_INVALID,
                            "%s has no slots; give them for every shard, or for none",
                            map->shards[shard].name);
    const uint8_t *gap = memchr(map->owners, UNOWNED, RKV_SLOTS);
    if (!gap)
        return RKV_OK;
    unsigned first = (unsigned)(gap - map->owners);
    return rkv_fail(error, RKV_INVALID, "no shard has the slots %u-%u", first,
                    rkv_map_run_end(map, first));
}

static void sort_shards(struct rkv_map *map)
{
    for (unsigned slot = 0, placed = 0; slot < RKV_SLOTS; slot++) {
        unsigned found = map->owners[slot];
        if (found < placed)
            continue;
        struct rkv_shard displaced = map->shards[placed];
        map->shards[placed] = map->shards[found];
        map->shards[found] = displaced;
        struct rkv_replicas its_replicas = map->replicas[placed];
        map->replicas[placed] = map->replicas[found];
        map->replicas[found] = its_replicas;
        for (unsigned later = slot; found != placed && later < RKV_SLOTS; later++)
            if (map->owners[later] == found || map->owners[later] == placed)
                map->owners[later] = (uint8_t)(found + placed - map->owners[later]);
        placed++;
    }
}

enum rkv_status rkv_map_parse(const char *text, struct rkv_map *map, struct rkv_error *error)
{
    char copy[RKV_MAP_TEXT_BYTES], *rest = copy;
    bool fits = rkv_format(copy, sizeof copy, "%s", text) < sizeof copy - 1;
    memset(map, 0, sizeof *map);
    memset(map->owners, UNOWNED, RKV_SLOTS);
    enum rkv_status status = RKV_OK;
    for (char *entry; fits && status == RKV_OK && (entry = strtok_r(rest, ",", &rest));)
        status = take_shard(map, entry, error);
    if (status != RKV_OK)
        return status;
    if (fits && map->count == 0)
        return rkv_fail(error, RKV_INVALID, "no shard is named");
    if (map->owners[0] == UNOWNED && rkv_map_run_end(map, 0) == RKV_SLOTS - 1)
        share_evenly(map);
    if (!fits || rkv_map_format(map, copy, sizeof copy) == sizeof copy - 1)
        return rkv_fail(error, RKV_INVALID, "the map is over %d bytes long when written in full",
                        RKV_MAP_TEXT_BYTES - 2);
    status = check_cover(map, error);
    if (status == RKV_OK)
        sort_shards(map);
    return status;
}

bool rkv_map_has_replicas(const struct rkv_map *map)
{
    for (unsigned i = 0; i < map->count; i++)
        if (map->replicas[i].count > 0)
            return true;
    return false;
}

static bool servers_equal(const struct rkv_shard *a, const struct rkv_shard *b)
{
    return strcasecmp(a->name, b->name) == 0 && a->resp_port == b->resp_port;
}

bool rkv_map_equal(const struct rkv_map *a, const struct rkv_map *b)
{
    bool equal = a->epoch == b->epoch && a->count == b->count &&
                 memcmp(a->owners, b->owners, RKV_SLOTS) == 0;
    for (unsigned i = 0; equal && i < a->count; i++) {
        equal = servers_equal(&a->shards[i], &b->shards[i]) &&
                a->replicas[i].count == b->replicas[i].count;
        for (unsigned j = 0; equal && j < a->replicas[i].count; j++)
            equal = servers_equal(&a->replicas[i].servers[j], &b->replicas[i].servers[j]);
    }
    return equal;
}

unsigned rkv_map_run_end(const struct rkv_map *map, unsigned first)
{
    unsigned last = first;
    while (last + 1 < RKV_SLOTS && map->owners[last + 1] == map->owners[first])
        last++;
    return last;
}

size_t rkv_map_format_slots(const struct rkv_map *map, unsigned shard, char *out, size_t capacity)
{
    size_t used = 0;
    *out = '\0';
    for (unsigned first = 0, last; first < RKV_SLOTS; first = last + 1) {
        last = rkv_map_run_end(map, first);
        if (map->owners[first] != shard)
            continue;
        used += rkv_format(out + used, capacity - used, "%s%u", used ? " " : "", first);
        if (last > first)
            used += rkv_format(out + used, capacity - used, "-%u", last);
    }
    return used;
}

static size_t format_server(const char *lead, const struct rkv_shard *server, char *out,
                            size_t capacity)
{
    size_t used = rkv_format(out, capacity, "%s%s", lead, server->name);
    if (server->resp_port)
        used += rkv_format(out + used, capacity - used, " resp %u", server->resp_port);
    return used;
}

size_t rkv_map_format(const struct rkv_map *map, char *out, size_t capacity)
{
    size_t used = 0;
    *out = '\0';
    for (unsigned i = 0; i < map->count; i++) {
        used += format_server(i ? ", " : "", &map->shards[i], out + used, capacity - used);
        used += rkv_format(out + used, capacity - used, " slots ");
        used += rkv_map_format_slots(map, i, out + used, capacity - used);
        for (unsigned j = 0; j < map->replicas[i].count; j++)
            used += format_server(" replica ", &map->replicas[i].servers[j], out + used,
                                  capacity - used);
    }
    return used;
}
