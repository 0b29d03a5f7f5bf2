#include "server/config/namespaces.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/format/checksum.h"

static char *trim(char *text)
{
    text += strspn(text, " \t");
    for (size_t bytes = strlen(text); bytes && strchr(" \t", text[bytes - 1]);)
        text[--bytes] = '\0';
    return text;
}

static enum rkv_status add(char *item, struct rkv_catalog *catalog, struct rkv_error *error)
{
    const char *text = trim(strsep(&item, "="));
    struct rkv_namespace_name name;
    uint64_t bytes;
    if (rkv_namespace_name_parse((struct rkv_bytes){text, strlen(text)}, &name, error) != RKV_OK)
        return RKV_INVALID;
    if (strcmp(text, RKV_DEFAULT_NAMESPACE) == 0)
        return rkv_fail(error, RKV_INVALID, "the default namespace has what the others leave");
    if (rkv_catalog_find(catalog, text))
        return rkv_fail(error, RKV_INVALID, "%s is listed twice", text);
    if (!item || !rkv_parse_size(trim(item), &bytes))
        return rkv_fail(error, RKV_INVALID, "give %s a size, as in %s=4G", text, text);
    if (rkv_check_quota(bytes, error) != RKV_OK)
        return RKV_INVALID;
    /* The same on each shard, and after each start. */
    uint32_t id = (uint32_t)rkv_checksum(text, strlen(text), 0);
    return rkv_catalog_add(catalog, &name, bytes, id, error);
}

static int compare_items(const void *left, const void *right)
{
    const char *a = *(char *const *)left, *b = *(char *const *)right;
    return rkv_bytes_compare((struct rkv_bytes){a, strcspn(a, " \t=")},
                             (struct rkv_bytes){b, strcspn(b, " \t=")});
}

enum rkv_status rkv_config_namespaces(const struct rkv_config *config, struct rkv_catalog *catalog,
                                      struct rkv_error *error)
{
    memset(catalog, 0, sizeof *catalog);
    if (*config->namespaces && config->durability != RKV_DURABILITY_NONE)
        return rkv_fail(error, RKV_INVALID,
                        "--namespaces is for --durability none; a server with a disk keeps those "
                        "that `kvctl namespace create` makes");
    char list[sizeof config->namespaces];
    memcpy(list, config->namespaces, sizeof list);
    char *items[sizeof list / 2];
    size_t count = 0;
    for (char *rest = list, *item; (item = strsep(&rest, ","));)
        if (*trim(item))
            items[count++] = trim(item);
    /* So that the ids are the same in whatever order each shard lists them. */
    qsort(items, count, sizeof *items, compare_items);
    for (size_t i = 0; i < count; i++)
        if (add(items[i], catalog, error) != RKV_OK)
            return rkv_fail_within(error, RKV_INVALID, "--namespaces");
    if (rkv_catalog_quota_bytes(catalog) > config->memory)
        return rkv_fail(error, RKV_INVALID, "--namespaces add up to %s, which is over --memory %s",
                        rkv_size_text(rkv_catalog_quota_bytes(catalog)).text,
                        rkv_size_text(config->memory).text);
    return RKV_OK;
}
