#include "client/tools/kvctl/cluster/backup.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/connect/url.h"
#include "client/tools/kvctl/output_file.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "common/format/catalog.h"
#include "common/format/layout.h"

#define MANIFEST "backup.json"
#define FORMAT 1
#define FOLDER_BYTES_MAX (PATH_MAX - RKV_NAMESPACE_NAME_BYTES_MAX - 16)

struct backup_path {
    char text[PATH_MAX];
};

static struct backup_path path_of(const struct rkv_ctl *ctl, const char *name, const char *ending)
{
    struct backup_path path;
    rkv_format(path.text, sizeof path.text, "%s/%s%s", ctl->operands[1].text, name, ending);
    return path;
}

static enum rkv_status check_usage(struct rkv_ctl *ctl, bool takes_force)
{
    bool valid = ctl->operand_count == 2 && ctl->operands[1].size &&
                 ctl->operands[1].size == strnlen(ctl->operands[1].text, FOLDER_BYTES_MAX);
    for (unsigned option = 0; option < RKV_CTL_OPTIONS; option++)
        valid &= !ctl->options[option].given || (takes_force && option == RKV_CTL_FORCE);
    if (!valid)
        return rkv_fail(&ctl->error, RKV_INVALID, "usage: cluster %s DIR%s", ctl->operands[0].text,
                        takes_force ? " [--force]" : "");
    if (ctl->url[rkv_url_bytes_before_namespace(ctl->url)])
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "a cluster's backup has every namespace, so the address must name none, "
                        "and have no other parameter");
    struct rkv_url_list list = {0};
    enum rkv_status status = rkv_url_list_parse(ctl->url, &list, &ctl->error);
    free(list.urls);
    if (status == RKV_OK && list.alone)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "this address reaches one shard alone, and a cluster's backup has them "
                        "all; give -s rkv://HOST:PORT");
    return status;
}

/* Runs a command in that namespace, with its dump's path as the operand. */
static enum rkv_status run_in(struct rkv_ctl *ctl, const char *name, rkv_ctl_command *command)
{
    struct backup_path path = path_of(ctl, name, ".jsonl");
    struct rkv_word operand = {.text = path.text, .size = strlen(path.text)};
    char *url;
    if (asprintf(&url, "%s?namespace=%s", ctl->url, name) < 0)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    struct rkv_ctl part = {.url = url,
                           .connection = ctl->connection,
                           .line_mode = ctl->line_mode,
                           .operands = &operand,
                           .operand_count = 1};
    enum rkv_status status = rkv_ctl_connect(&part);
    if (status == RKV_OK)
        status = command(&part);
    rkv_close(part.client);
    free(url);
    return status == RKV_OK
               ? RKV_OK
               : rkv_fail(&ctl->error, status, "namespace %s: %s", name, part.error.text);
}

static const char *name_at(const json_t *namespaces, size_t index)
{
    return json_string_value(json_object_get(json_array_get(namespaces, index), "name"));
}

/* For the caller to free; NULL after a failure. */
static json_t *list_namespaces(struct rkv_ctl *ctl, enum rkv_status *status)
{
    const struct rkv_namespace *all;
    size_t count;
    if ((*status = rkv_ctl_check(ctl, rkv_list_namespaces(ctl->client, &all, &count))) != RKV_OK)
        return NULL;
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        json_t *one = json_pack("{ss sI sI}", "name", all[i].name, "id", (json_int_t)all[i].id,
                                "memory_bytes", (json_int_t)(all[i].id ? all[i].memory_bytes : 0));
        if (json_array_append_new(list, one) != 0) {
            json_decref(list);
            *status = rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
            return NULL;
        }
    }
    return list;
}

/* ---- Backing up */

static enum rkv_status write_manifest(struct rkv_ctl *ctl, json_t *namespaces, bool damaged)
{
    enum rkv_status status;
    json_t *now = list_namespaces(ctl, &status);
    if (now && !json_equal(now, namespaces))
        status =
            rkv_fail(&ctl->error, RKV_BUSY, "the namespaces have changed meanwhile; try again");
    json_decref(now);
    struct rkv_output_file file;
    if (status != RKV_OK ||
        (status = rkv_output_open(&file, path_of(ctl, MANIFEST, "").text, &ctl->error)) != RKV_OK)
        return status;
    json_t *manifest =
        json_pack("{si sb sO}", "format", FORMAT, "damaged", damaged, "namespaces", namespaces);
    if (!manifest || json_dumpf(manifest, file.stream, JSON_INDENT(2)) != 0)
        status = rkv_fail_errno(&ctl->error, RKV_IO, errno, "write " MANIFEST);
    json_decref(manifest);
    return rkv_output_close(&file, status, &ctl->error);
}

static enum rkv_status dump_all(struct rkv_ctl *ctl, json_t *namespaces)
{
    struct rkv_error damage = {""};
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < json_array_size(namespaces); i++) {
        const char *name = name_at(namespaces, i);
        struct backup_path path = path_of(ctl, name, ".jsonl");
        rkv_ctl_named_item(ctl, "namespace", name);
        status = run_in(ctl, name, rkv_ctl_dump);
        /* A dump is kept if it lacks only damaged values, and so is the backup. */
        if (status == RKV_CORRUPT && access(path.text, F_OK) == 0) {
            damage = ctl->error;
            status = RKV_OK;
        }
    }
    if (status == RKV_OK)
        status = write_manifest(ctl, namespaces, *damage.text);
    if (status != RKV_OK)
        return rkv_fail_within(&ctl->error, status, "the backup is incomplete");
    return *damage.text ? rkv_fail(&ctl->error, RKV_CORRUPT, "%s", damage.text) : RKV_OK;
}

enum rkv_status rkv_ctl_cluster_backup(struct rkv_ctl *ctl)
{
    enum rkv_status status = check_usage(ctl, false);
    if (status != RKV_OK)
        return status;
    const char *folder = ctl->operands[1].text;
    if (mkdir(folder, S_IRWXU) != 0)
        return rkv_fail_errno(&ctl->error, RKV_IO, errno, "make the new folder %.300s", folder);
    json_t *namespaces = list_namespaces(ctl, &status);
    if (namespaces)
        status = dump_all(ctl, namespaces);
    json_decref(namespaces);
    if (status != RKV_OK)
        (void)rmdir(folder); /* which fails unless it is empty */
    return status;
}

/* ---- Restoring */

static enum rkv_status check_manifest(struct rkv_ctl *ctl, const json_t *manifest)
{
    const json_t *namespaces = json_object_get(manifest, "namespaces");
    if (json_integer_value(json_object_get(manifest, "format")) != FORMAT ||
        !json_array_size(namespaces))
        return rkv_fail(&ctl->error, RKV_INVALID,
                        MANIFEST " is not of format %d, which this kvctl reads", FORMAT);
    for (size_t i = 0; i < json_array_size(namespaces); i++) {
        const char *name = name_at(namespaces, i);
        if (rkv_namespace_name_parse(rkv_text_bytes(name ? name : ""),
                                     &(struct rkv_namespace_name){""}, &ctl->error) != RKV_OK)
            return rkv_fail_within(&ctl->error, RKV_INVALID, MANIFEST);
        struct backup_path path = path_of(ctl, name, ".jsonl");
        if (access(path.text, R_OK) != 0)
            return rkv_fail_errno(&ctl->error, RKV_IO, errno, "read %.300s", path.text);
    }
    return RKV_OK;
}

static enum rkv_status check_empty(struct rkv_ctl *ctl)
{
    struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
    options.flags = RKV_SCAN_ANY_ORDER | RKV_SCAN_KEYS_ONLY;
    struct rkv_scan *scan = NULL;
    struct rkv_bytes key;
    struct rkv_result item;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_scan_open(ctl->client, &options, &scan));
    if (status == RKV_OK)
        status = rkv_ctl_check(ctl, rkv_scan_next(scan, &key, &item));
    rkv_scan_close(scan);
    if (status == RKV_OK)
        return rkv_fail(
            &ctl->error, RKV_INVALID,
            "it has keys, so nothing was restored; --force overwrites those that the backup has");
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

static bool lists(const json_t *namespaces, const char *name)
{
    for (size_t i = 0; i < json_array_size(namespaces); i++)
        if (strcmp(name_at(namespaces, i), name) == 0)
            return true;
    return false;
}

/* One that was swapped with a database had no quota. It gets room for its keys, or as much of that
 * as is left. A key takes at most about three times its line of the dump. */
static enum rkv_status create_to_fit(struct rkv_ctl *ctl, const char *name)
{
    struct stat dump;
    uint64_t bytes =
        stat(path_of(ctl, name, ".jsonl").text, &dump) == 0 ? 3 * (uint64_t)dump.st_size : 0;
    enum rkv_status status;
    do {
        bytes = rkv_max(bytes, RKV_QUOTA_BYTES_MIN);
        status = rkv_create_namespace(ctl->client, name, rkv_min(bytes, RKV_ARENA_BYTES_MAX));
    } while (status == RKV_FULL && bytes > RKV_QUOTA_BYTES_MIN && (bytes -= bytes / 4));
    return status;
}

static enum rkv_status create(struct rkv_ctl *ctl, const json_t *namespaces, size_t index)
{
    const char *name = name_at(namespaces, index);
    json_int_t bytes =
        json_integer_value(json_object_get(json_array_get(namespaces, index), "memory_bytes"));
    if (!bytes && rkv_database_named(name))
        return RKV_OK;
    enum rkv_status status =
        bytes ? rkv_create_namespace(ctl->client, name, (uint64_t)bytes) : create_to_fit(ctl, name);
    return status == RKV_OK
               ? RKV_OK
               : rkv_fail(&ctl->error, status == RKV_CONDITION_FAILED ? RKV_BUSY : status,
                          "create the namespace %s: %s", name, rkv_last_error());
}

/* All that can be refused is refused before the first key is written. */
static enum rkv_status load_all(struct rkv_ctl *ctl, const json_t *namespaces)
{
    enum rkv_status status;
    json_t *present = list_namespaces(ctl, &status);
    size_t count = json_array_size(namespaces);
    for (size_t i = 0; status == RKV_OK && i < count; i++)
        if (!ctl->options[RKV_CTL_FORCE].given && lists(present, name_at(namespaces, i)))
            status = run_in(ctl, name_at(namespaces, i), check_empty);
    for (size_t i = 0; status == RKV_OK && i < count; i++)
        if (!lists(present, name_at(namespaces, i)))
            status = create(ctl, namespaces, i);
    json_decref(present);
    for (size_t i = 0; status == RKV_OK && i < count; i++) {
        rkv_ctl_named_item(ctl, "namespace", name_at(namespaces, i));
        if ((status = run_in(ctl, name_at(namespaces, i), rkv_ctl_load)) != RKV_OK)
            rkv_fail_within(&ctl->error, status,
                            "the restore is incomplete, and --force repeats it");
    }
    return status;
}

enum rkv_status rkv_ctl_cluster_restore(struct rkv_ctl *ctl)
{
    enum rkv_status status = check_usage(ctl, true);
    if (status != RKV_OK)
        return status;
    json_error_t why;
    json_t *manifest = json_load_file(path_of(ctl, MANIFEST, "").text, 0, &why);
    if (!manifest)
        return rkv_fail(&ctl->error, RKV_INVALID, "%.250s has no finished backup: %s",
                        ctl->operands[1].text, why.text);
    status = check_manifest(ctl, manifest);
    if (status == RKV_OK)
        status = load_all(ctl, json_object_get(manifest, "namespaces"));
    if (status == RKV_OK && json_is_true(json_object_get(manifest, "damaged")))
        status = rkv_fail(&ctl->error, RKV_CORRUPT,
                          "the backup has been restored, but it lacks keys whose values were "
                          "damaged when it was made");
    json_decref(manifest);
    return status;
}
