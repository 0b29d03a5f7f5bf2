#include "common/format/catalog.h"

#include "common/base/text.h"
#include "common/format/layout.h"

/* Its name follows. */
struct __attribute__((packed)) stored_entry {
    uint32_t id;
    uint64_t quota_bytes;
    uint8_t state, name_bytes;
};
_Static_assert(sizeof(struct stored_entry) == RKV_CATALOG_ENTRY_BYTES, "disk and wire format");

struct rkv_bytes rkv_catalog_encode(const struct rkv_catalog *catalog,
                                    struct rkv_catalog_bytes *out)
{
    memcpy(out->data, &catalog->generation, sizeof catalog->generation);
    out->size = sizeof catalog->generation;
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++) {
        const struct rkv_catalog_entry *entry = &catalog->entries[number];
        if (entry->state == RKV_CATALOG_UNUSED)
            continue;
        struct stored_entry stored = {entry->id, entry->quota_bytes, (uint8_t)entry->state,
                                      (uint8_t)strlen(entry->name.text)};
        RKV_ASSERT(out->size + sizeof stored + stored.name_bytes <= sizeof out->data);
        memcpy(out->data + out->size, &stored, sizeof stored);
        memcpy(out->data + out->size + sizeof stored, entry->name.text, stored.name_bytes);
        out->size += sizeof stored + stored.name_bytes;
    }
    return (struct rkv_bytes){out->data, out->size};
}

static size_t name_bytes_of(const struct rkv_catalog *catalog)
{
    size_t bytes = 0;
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++)
        bytes += strlen(catalog->entries[number].name.text);
    return bytes;
}

static bool take_entry(struct stored_entry stored, struct rkv_bytes name,
                       struct rkv_catalog *catalog)
{
    unsigned number = rkv_namespace_number(stored.id);
    struct rkv_catalog_entry entry = {
        .state = stored.state, .id = stored.id, .quota_bytes = stored.quota_bytes};
    bool sound =
        rkv_entry_is_named(&entry)
            ? rkv_namespace_name_parse(name, &entry.name, NULL) == RKV_OK &&
                  strcmp(entry.name.text, RKV_DEFAULT_NAMESPACE) != 0 &&
                  !rkv_catalog_find(catalog, entry.name.text) &&
                  (!entry.quota_bytes || rkv_check_quota(entry.quota_bytes, NULL) == RKV_OK)
            : entry.state == RKV_CATALOG_DROPPED && !name.size && !entry.quota_bytes;
    if (!sound || number == 0 || number > RKV_NAMESPACES_MAX || catalog->entries[number].state)
        return false;
    catalog->entries[number] = entry;
    return true;
}

static bool take_entries(struct rkv_bytes bytes, struct rkv_catalog *catalog)
{
    const uint8_t *data = bytes.data;
    if (bytes.size < sizeof catalog->generation)
        return false;
    memcpy(&catalog->generation, data, sizeof catalog->generation);
    for (size_t at = sizeof catalog->generation; at < bytes.size;) {
        struct stored_entry stored;
        if (bytes.size - at < sizeof stored)
            return false;
        memcpy(&stored, data + at, sizeof stored);
        at += sizeof stored;
        if (bytes.size - at < stored.name_bytes ||
            !take_entry(stored, (struct rkv_bytes){data + at, stored.name_bytes}, catalog))
            return false;
        at += stored.name_bytes;
    }
    return catalog->generation <= INT64_MAX && name_bytes_of(catalog) <= RKV_CATALOG_NAME_BYTES_MAX;
}

bool rkv_catalog_decode(struct rkv_bytes bytes, struct rkv_catalog *catalog)
{
    memset(catalog, 0, sizeof *catalog);
    if (take_entries(bytes, catalog))
        return true;
    memset(catalog, 0, sizeof *catalog);
    return false;
}

unsigned rkv_catalog_find(const struct rkv_catalog *catalog, const char *name)
{
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++)
        if (rkv_entry_is_named(&catalog->entries[number]) &&
            strcmp(catalog->entries[number].name.text, name) == 0)
            return number;
    return 0;
}

struct rkv_catalog_entry rkv_catalog_entry_at(const struct rkv_catalog *catalog, unsigned number)
{
    unsigned database = rkv_database_at(number);
    if (catalog->entries[number].state || !database || database == RKV_DATABASES)
        return catalog->entries[number];
    struct rkv_catalog_entry home = {.state = RKV_CATALOG_LIVE,
                                     .id = rkv_database_home(database),
                                     .name = rkv_database_name(database)};
    return rkv_catalog_find(catalog, home.name.text) ? catalog->entries[number] : home;
}

struct rkv_catalog_entry rkv_catalog_entry_named(const struct rkv_catalog *catalog,
                                                 const char *name)
{
    unsigned number = rkv_catalog_find(catalog, name);
    unsigned home = rkv_namespace_number(rkv_database_home(rkv_database_named(name)));
    return rkv_catalog_entry_at(catalog, number || catalog->entries[home].state ? number : home);
}

bool rkv_catalog_has(const struct rkv_catalog *catalog, enum rkv_catalog_state state)
{
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++)
        if (catalog->entries[number].state == state)
            return true;
    return false;
}

uint64_t rkv_catalog_quota_bytes(const struct rkv_catalog *catalog)
{
    uint64_t bytes = 0;
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++)
        bytes += catalog->entries[number].quota_bytes;
    return bytes;
}

uint64_t rkv_catalog_quota_of(const struct rkv_catalog *catalog, unsigned number,
                              uint64_t room_bytes)
{
    return number ? catalog->entries[number].quota_bytes
                  : room_bytes - rkv_min(room_bytes, rkv_catalog_quota_bytes(catalog));
}

static enum rkv_status choose_id(const struct rkv_catalog *catalog, uint32_t random, uint32_t *id,
                                 struct rkv_error *error)
{
    unsigned number = random % RKV_ORDINARY_NUMBERS + 1, tried = 0;
    for (; tried < RKV_ORDINARY_NUMBERS && catalog->entries[number].state; tried++)
        number = number % RKV_ORDINARY_NUMBERS + 1;
    *id = random - rkv_namespace_number(random) + number;
    if (tried < RKV_ORDINARY_NUMBERS)
        return RKV_OK;
    return rkv_fail(error, RKV_FULL, "there may be %d namespaces beside the databases; %s",
                    RKV_ORDINARY_NUMBERS,
                    rkv_catalog_has(catalog, RKV_CATALOG_DROPPED)
                        ? "a dropped one counts until its keys have been deleted, so try again"
                        : "drop one first");
}

static void list(struct rkv_catalog *catalog, uint32_t id, const struct rkv_namespace_name *name,
                 uint64_t quota_bytes)
{
    catalog->entries[rkv_namespace_number(id)] = (struct rkv_catalog_entry){
        .state = RKV_CATALOG_LIVE, .id = id, .quota_bytes = quota_bytes, .name = *name};
}

enum rkv_status rkv_catalog_add(struct rkv_catalog *catalog, const struct rkv_namespace_name *name,
                                uint64_t quota_bytes, uint32_t random, struct rkv_error *error)
{
    uint32_t id = rkv_catalog_entry_named(catalog, name->text).id;
    if (!id && choose_id(catalog, random, &id, error) != RKV_OK)
        return RKV_FULL;
    if (name_bytes_of(catalog) + strlen(name->text) > RKV_CATALOG_NAME_BYTES_MAX)
        return rkv_fail(error, RKV_FULL,
                        "the names of all namespaces may have %d bytes together; drop one first",
                        RKV_CATALOG_NAME_BYTES_MAX);
    list(catalog, id, name, quota_bytes);
    return RKV_OK;
}

struct rkv_catalog_entry *rkv_catalog_edit(struct rkv_catalog *catalog,
                                           const struct rkv_namespace_name *name,
                                           enum rkv_status *status, struct rkv_error *error)
{
    uint32_t id = rkv_catalog_entry_named(catalog, name->text).id;
    struct rkv_catalog_entry *entry = &catalog->entries[rkv_namespace_number(id)];
    if (!id)
        *status = rkv_fail(error, RKV_NOT_FOUND, "there is no namespace \"%s\"", name->text);
    else
        *status = entry->state ? RKV_OK : rkv_catalog_add(catalog, name, 0, 0, error);
    return *status == RKV_OK ? entry : NULL;
}

enum rkv_status rkv_catalog_drop(struct rkv_catalog *catalog, struct rkv_catalog_entry *entry,
                                 uint32_t random, struct rkv_error *error)
{
    if (rkv_database_named(entry->name.text)) {
        uint32_t id;
        if (choose_id(catalog, random, &id, error) != RKV_OK)
            return RKV_FULL;
        list(catalog, id, &entry->name, 0);
    }
    *entry = (struct rkv_catalog_entry){.state = RKV_CATALOG_DROPPED, .id = entry->id};
    return RKV_OK;
}

enum rkv_status rkv_check_quota(uint64_t quota_bytes, struct rkv_error *error)
{
    if (quota_bytes >= RKV_QUOTA_BYTES_MIN && quota_bytes <= RKV_ARENA_BYTES_MAX)
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID, "a namespace's memory is %s; give %s to %s, such as 4G",
                    rkv_size_text(quota_bytes).text, rkv_size_text(RKV_QUOTA_BYTES_MIN).text,
                    rkv_size_text(RKV_ARENA_BYTES_MAX).text);
}
