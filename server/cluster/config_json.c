/* A cluster config and a presence as etcd stores them. Numbers of 64 bits are strings, since many
 * readers of JSON would round them. Unknown fields are ignored, and lost when an older member
 * rewrites the cluster config. So one that must last needs a new format, written only once every
 * member reads it. */
#include "server/cluster/config.h"

#include <inttypes.h>

#include "common/base/util.h"
#include "server/cluster/json.h"

static const char *const phase_names[] = {
    [RKV_MOVE_NONE] = "none",
    [RKV_MOVE_COPYING] = "copying",
    [RKV_MOVE_CLEANING] = "cleaning",
    [RKV_MOVE_UNDOING] = "undoing",
};

const char *rkv_move_phase_name(enum rkv_move_phase phase)
{
    return phase_names[phase];
}

/* ---- Writing ---- */

/* [[FIRST, LAST], ...] */
static json_t *ranges_json(const bool chosen[RKV_SLOTS])
{
    json_t *ranges = json_array();
    for (int slot = 0; slot < RKV_SLOTS; slot++) {
        if (!chosen[slot])
            continue;
        int first = slot;
        while (slot + 1 < RKV_SLOTS && chosen[slot + 1])
            slot++;
        rkv_json_append(&ranges, json_pack("[ii]", first, slot));
    }
    return ranges;
}

static json_t *share_json(const uint32_t ids[RKV_SLOTS], uint32_t id)
{
    bool chosen[RKV_SLOTS];
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        chosen[slot] = ids[slot] == id;
    return ranges_json(chosen);
}

static json_t *digits_unless_zero(uint64_t number)
{
    return number ? rkv_json_digits(number) : NULL;
}

static json_t *group_json(const struct rkv_cluster_config *config,
                          const struct rkv_replica_group *group)
{
    json_t *replicas = json_array();
    for (const struct rkv_replica *replica = group->replicas;
         replica < group->replicas + group->count; replica++)
        rkv_json_append(&replicas,
                        json_pack("{ss si so so*}", "address", replica->address, "resp_port",
                                  replica->resp_port, "boot", rkv_json_digits(replica->boot),
                                  "last_boot",
                                  digits_unless_zero(replica->boot ? 0 : replica->last_boot)));
    return json_pack(
        "{sI so so si so sb so* so* so* so* so so}", "id", (json_int_t)group->id, "term",
        rkv_json_digits(group->term), "seats", replicas, "primary", (int)group->primary,
        "successor", group->successor < 0 ? json_null() : json_integer(group->successor), "leaving",
        group->leaving, "seeding", group->seeding ? json_true() : NULL, "challenge",
        digits_unless_zero(group->challenge), "era", digits_unless_zero(group->era), "released",
        group->released ? json_true() : NULL, "slots", share_json(config->owners, group->id),
        "goal", share_json(config->goals, group->id));
}

static json_t *move_json(const struct rkv_move *move)
{
    if (move->phase == RKV_MOVE_NONE)
        return json_null();
    return json_pack("{ss sI sI so so}", "phase", phase_names[move->phase], "from",
                     (json_int_t)move->from, "to", (json_int_t)move->to, "attempt",
                     rkv_json_digits(move->attempt), "slots", ranges_json(move->slots));
}

char *rkv_cluster_config_format(const struct rkv_cluster_config *config)
{
    json_t *groups = json_array();
    for (unsigned i = 0; i < config->count; i++)
        rkv_json_append(&groups, group_json(config, &config->groups[i]));
    return rkv_json_finish(
        json_pack("{si so sI sI so sI so so}", "format", RKV_CLUSTER_CONFIG_FORMAT, "cluster",
                  rkv_json_digits(config->cluster), "epoch", (json_int_t)config->epoch, "lease_ms",
                  (json_int_t)config->lease_ms, "era", rkv_json_digits(config->era), "last_id",
                  (json_int_t)config->last_id, "shards", groups, "move", move_json(&config->move)));
}

char *rkv_presence_format(const struct rkv_presence *presence)
{
    return rkv_json_finish(json_pack(
        "{si ss si so sb sb so so so so so so so* ss*}", "format", RKV_PRESENCE_FORMAT, "address",
        presence->address, "resp_port", presence->resp_port, "boot",
        rkv_json_digits(presence->boot), "stranger", presence->stranger, "whole", presence->whole,
        "keys", rkv_json_digits(presence->keys), "version", rkv_json_digits(presence->version),
        "state", rkv_json_printable(presence->state), "done", rkv_json_digits(presence->done),
        "total", rkv_json_digits(presence->total), "trouble", rkv_json_printable(presence->trouble),
        "min_copies", presence->min_copies ? json_integer(presence->min_copies) : NULL, "zone",
        *presence->zone ? presence->zone : NULL));
}

/* ---- Reading ---- */

static void read_ranges(struct rkv_fields *fields, const json_t *object, const char *name,
                        bool chosen[RKV_SLOTS])
{
    const json_t *ranges = rkv_field_array(fields, object, name, RKV_SLOTS);
    json_int_t first, last, least = 0;
    memset(chosen, 0, RKV_SLOTS);
    for (size_t i = 0; i < json_array_size(ranges); i++, least = last + 1) {
        if (json_unpack(json_array_get(ranges, i), "[II!]", &first, &last) != 0 || first < least ||
            first > last || last >= RKV_SLOTS) {
            rkv_fields_reject(fields, name);
            return;
        }
        memset(chosen + first, true, (size_t)(last - first + 1));
    }
}

static void read_share(struct rkv_fields *fields, const json_t *object, const char *name,
                       uint32_t id, uint32_t ids[RKV_SLOTS])
{
    bool chosen[RKV_SLOTS];
    read_ranges(fields, object, name, chosen);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (chosen[slot] && ids[slot])
            rkv_fields_reject(fields, name);
        if (chosen[slot])
            ids[slot] = id;
    }
}

static void read_group(struct rkv_fields *fields, const json_t *object,
                       struct rkv_cluster_config *config)
{
    struct rkv_replica_group *group = &config->groups[config->count++];
    group->id = (uint32_t)rkv_field_number(fields, object, "id", UINT32_MAX);
    group->term = rkv_field_number(fields, object, "term", UINT64_MAX);
    const json_t *replicas = rkv_field_array(fields, object, "seats", RKV_COPIES_MAX);
    for (; group->count < json_array_size(replicas); group->count++) {
        const json_t *item = json_array_get(replicas, group->count);
        struct rkv_replica *replica = &group->replicas[group->count];
        rkv_field_text(fields, item, "address", replica->address, sizeof replica->address);
        replica->resp_port = (uint16_t)rkv_field_number(fields, item, "resp_port", UINT16_MAX);
        replica->boot = rkv_field_number(fields, item, "boot", UINT64_MAX);
        replica->last_boot = replica->boot ? replica->boot : rkv_field_or_zero(item, "last_boot");
    }
    group->primary = (unsigned)rkv_field_number(fields, object, "primary", RKV_COPIES_MAX);
    group->successor = json_is_null(json_object_get(object, "successor"))
                           ? -1
                           : (int)rkv_field_number(fields, object, "successor", RKV_COPIES_MAX);
    group->leaving = rkv_field_flag(fields, object, "leaving");
    /* It needs no new format, since losing it only makes writes wait for the replica. */
    group->seeding = json_is_true(json_object_get(object, "seeding"));
    /* Nor do these, since losing them only makes a failover wait longer. */
    group->challenge = rkv_field_or_zero(object, "challenge");
    group->era = rkv_field_or_zero(object, "era");
    group->released = json_is_true(json_object_get(object, "released"));
    read_share(fields, object, "slots", group->id, config->owners);
    read_share(fields, object, "goal", group->id, config->goals);
}

static void read_move(struct rkv_fields *fields, const json_t *object, struct rkv_move *move)
{
    char phase[16];
    if (json_is_null(object))
        return;
    if (!json_is_object(object))
        rkv_fields_reject(fields, "move");
    rkv_field_text(fields, object, "phase", phase, sizeof phase);
    for (unsigned i = 0; i < RKV_COUNT(phase_names); i++)
        if (strcmp(phase, phase_names[i]) == 0)
            move->phase = (enum rkv_move_phase)i;
    if (move->phase == RKV_MOVE_NONE)
        rkv_fields_reject(fields, "phase");
    move->from = (uint32_t)rkv_field_number(fields, object, "from", UINT32_MAX);
    move->to = (uint32_t)rkv_field_number(fields, object, "to", UINT32_MAX);
    move->attempt = rkv_field_number(fields, object, "attempt", UINT64_MAX);
    read_ranges(fields, object, "slots", move->slots);
}

static enum rkv_status load(struct rkv_bytes json, unsigned known, json_t **root,
                            struct rkv_error *error)
{
    json_error_t why;
    *root = json_loadb(json.size ? json.data : "", json.size, JSON_REJECT_DUPLICATES, &why);
    if (!*root)
        return rkv_fail(error, RKV_CORRUPT, "it is not JSON, at byte %d", why.position);
    uint64_t format = rkv_field_or_zero(*root, "format");
    if (format > known)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "it has format %" PRIu64 ", and this release reads %u; upgrade this server",
                        format, known);
    return format ? RKV_OK : rkv_fail(error, RKV_CORRUPT, "it names no \"format\"");
}

static enum rkv_status verdict(const struct rkv_fields *fields, struct rkv_error *error)
{
    if (fields->bad)
        return rkv_fail(error, RKV_CORRUPT, "\"%s\" is missing or malformed", fields->bad);
    return RKV_OK;
}

static enum rkv_status read_config(const json_t *root, struct rkv_cluster_config *config,
                                   struct rkv_error *error)
{
    struct rkv_fields fields = {0};
    memset(config, 0, sizeof *config);
    config->cluster = rkv_field_number(&fields, root, "cluster", UINT64_MAX);
    config->epoch = (uint32_t)rkv_field_number(&fields, root, "epoch", UINT32_MAX);
    config->lease_ms = (uint32_t)rkv_field_number(&fields, root, "lease_ms", UINT32_MAX);
    config->era = rkv_field_number(&fields, root, "era", UINT64_MAX);
    config->last_id = (uint32_t)rkv_field_number(&fields, root, "last_id", UINT32_MAX);
    const json_t *groups = rkv_field_array(&fields, root, "shards", RKV_SHARDS_MAX);
    for (size_t i = 0; i < json_array_size(groups); i++)
        read_group(&fields, json_array_get(groups, i), config);
    read_move(&fields, json_object_get(root, "move"), &config->move);
    enum rkv_status status = verdict(&fields, error);
    if (status == RKV_OK && rkv_cluster_config_check(config, error) != RKV_OK)
        return RKV_CORRUPT;
    return status;
}

enum rkv_status rkv_cluster_config_parse(struct rkv_bytes json, struct rkv_cluster_config *config,
                                         struct rkv_error *error)
{
    json_t *root;
    enum rkv_status status = load(json, RKV_CLUSTER_CONFIG_FORMAT, &root, error);
    if (status == RKV_OK)
        status = read_config(root, config, error);
    json_decref(root);
    return status == RKV_OK ? status : rkv_fail_within(error, status, "the cluster config");
}

static enum rkv_status read_presence(const json_t *root, struct rkv_presence *presence,
                                     struct rkv_error *error)
{
    struct rkv_fields fields = {0};
    memset(presence, 0, sizeof *presence);
    rkv_field_text(&fields, root, "address", presence->address, sizeof presence->address);
    if (!rkv_address_is_canonical(presence->address))
        rkv_fields_reject(&fields, "address");
    presence->resp_port = (uint16_t)rkv_field_number(&fields, root, "resp_port", UINT16_MAX);
    presence->boot = rkv_field_number(&fields, root, "boot", UINT64_MAX);
    if (!presence->boot)
        rkv_fields_reject(&fields, "boot");
    presence->stranger = rkv_field_flag(&fields, root, "stranger");
    presence->min_copies = (unsigned)rkv_min(rkv_field_or_zero(root, "min_copies"), RKV_COPIES_MAX);
    if (json_object_get(root, "zone"))
        rkv_field_words(&fields, root, "zone", presence->zone, sizeof presence->zone);
    presence->whole = rkv_field_flag(&fields, root, "whole");
    presence->keys = rkv_field_number(&fields, root, "keys", UINT64_MAX);
    presence->version = rkv_field_number(&fields, root, "version", UINT64_MAX);
    rkv_field_words(&fields, root, "state", presence->state, sizeof presence->state);
    presence->done = rkv_field_number(&fields, root, "done", UINT64_MAX);
    presence->total = rkv_field_number(&fields, root, "total", UINT64_MAX);
    rkv_field_words(&fields, root, "trouble", presence->trouble, sizeof presence->trouble);
    return verdict(&fields, error);
}

enum rkv_status rkv_presence_parse(struct rkv_bytes json, struct rkv_presence *presence,
                                   struct rkv_error *error)
{
    json_t *root;
    enum rkv_status status = load(json, RKV_PRESENCE_FORMAT, &root, error);
    if (status == RKV_OK)
        status = read_presence(root, presence, error);
    json_decref(root);
    return status == RKV_OK ? status : rkv_fail_within(error, status, "a server's presence");
}
