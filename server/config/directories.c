#include "server/config/directories.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pwd.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/settings.h"
#include "server/config/shards.h"

#define BACKUPS_SUFFIX "-backups"

_Static_assert(RKV_SETTING_BYTES >= PATH_MAX, "realpath() fills a setting");

/* Not the working directory: a server that is started from elsewhere must find its data. */
static bool find_default_data_dir(const struct rkv_config *config, char path[RKV_SETTING_BYTES])
{
    const char *base = getenv("XDG_DATA_HOME"), *below = "";
    if (!base || *base != '/') {
        base = getenv("HOME");
        below = "/.local/share";
    }
    if (!base || *base != '/') {
        const struct passwd *user = getpwuid(geteuid());
        base = user ? user->pw_dir : NULL;
    }
    if (base)
        rkv_format(path, RKV_SETTING_BYTES, "%s%s/rdmakv/%" PRIu64, base, below, config->port);
    return base;
}

void rkv_nearest_existing(const char *path, char found[RKV_SETTING_BYTES])
{
    rkv_format(found, RKV_SETTING_BYTES, "%s%s", *path == '/' ? "/." : "./", path);
    for (char *slash; access(found, F_OK) != 0 && (slash = strrchr(found, '/'));)
        *slash = '\0';
}

static bool may_create_in(const char *folder)
{
    char existing[RKV_SETTING_BYTES];
    rkv_nearest_existing(folder, existing);
    return access(existing, W_OK | X_OK) == 0;
}

/* A full path that ends in the folder's own name, even for "." or "kv/". */
static void name_in_full(const char *folder, char path[RKV_SETTING_BYTES])
{
    if (realpath(folder, path))
        return;
    char here[PATH_MAX] = "";
    if (*folder != '/' && !getcwd(here, sizeof here))
        *here = '\0';
    size_t length = rkv_format(path, RKV_SETTING_BYTES, "%s%s%s", here, *here ? "/" : "", folder);
    while (length > 1 && (path[length - 1] == '/' || strcmp(path + length - 2, "/.") == 0))
        path[--length] = '\0';
}

/* For a data directory whose parent is closed to the server, as a mount point's often is. */
static bool find_backups_at_home(const struct rkv_config *config, char path[RKV_SETTING_BYTES])
{
    const char *state = getenv("STATE_DIRECTORY"); /* systemd's, and perhaps a list */
    char data_dir[RKV_SETTING_BYTES];
    if (state && *state == '/')
        rkv_format(path, RKV_SETTING_BYTES, "%.*s/backups", (int)strcspn(state, ":"), state);
    else if (find_default_data_dir(config, data_dir))
        rkv_format(path, RKV_SETTING_BYTES, "%s" BACKUPS_SUFFIX, data_dir);
    else
        return false;
    return may_create_in(path);
}

/* Never inside the data directory, since whatever removes that would take the backups too. */
static void choose_backup_dir(struct rkv_config *config)
{
    char data_dir[RKV_SETTING_BYTES], at_home[RKV_SETTING_BYTES];
    name_in_full(config->data_dir, data_dir);
    rkv_format(config->backup_dir, sizeof config->backup_dir, "%s" BACKUPS_SUFFIX, data_dir);
    if (may_create_in(config->backup_dir) || !find_backups_at_home(config, at_home))
        return;
    size_t length = strlen(data_dir);
    if (strncmp(at_home, data_dir, length) != 0 || at_home[length] != '/')
        rkv_format(config->backup_dir, sizeof config->backup_dir, "%s", at_home);
}

void rkv_config_list_drives(const struct rkv_config *config, const char *more[RKV_PATHS_MAX])
{
    size_t count = 0;
    for (; count + 1 < RKV_PATHS_MAX && *config->data_dirs[count + 1]; count++)
        more[count] = config->data_dirs[count + 1];
    more[count] = NULL;
}

void rkv_config_name_repaired(const struct rkv_config *config, char path[RKV_SETTING_BYTES])
{
    char data_dir[RKV_SETTING_BYTES];
    name_in_full(config->data_dir, data_dir);
    rkv_format(path, RKV_SETTING_BYTES, "%s.repaired", data_dir);
}

enum rkv_status rkv_config_resolve_directories(struct rkv_config *config, struct rkv_error *error)
{
    if (!*config->data_dir && !find_default_data_dir(config, config->data_dir))
        return rkv_fail(error, RKV_INVALID, "this user has no home for the data; give --data-dir");
    if (!*config->backup_dir)
        choose_backup_dir(config);
    return RKV_OK;
}

/* ---- A change of port. docs/internals/storage.md describes the files that these look at. ---- */

/* `slots` is empty for a server that has them all. */
static bool has_slots(int directory, const char *slots)
{
    char had[RKV_MAP_TEXT_BYTES] = "";
    int fd = openat(directory, "SLOTS", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0) {
        ssize_t length = read(fd, had, sizeof had - 1);
        close(fd);
        if (length < 0)
            return false;
    }
    had[strcspn(had, "\n")] = '\0';
    return strcmp(had, slots) == 0;
}

static bool is_stopped_twin(DIR *parent, const char *name, const char *slots)
{
    uint64_t port;
    if (!rkv_parse_count(name, &port))
        return false;
    int fd = openat(dirfd(parent), name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return false;
    /* A server locks its directory before it writes FORMAT, so one that is being made, by a server
     * that was started together with this one, never counts. */
    bool twin = faccessat(fd, "FORMAT", F_OK, 0) == 0 && faccessat(fd, "CLUSTER", F_OK, 0) != 0 &&
                has_slots(fd, slots) && flock(fd, LOCK_SH | LOCK_NB) == 0;
    close(fd);
    return twin;
}

static enum rkv_status find_slots(const struct rkv_config *config, char slots[RKV_MAP_TEXT_BYTES],
                                  struct rkv_error *error)
{
    struct rkv_membership cluster;
    *slots = '\0';
    if (!*config->shards)
        return RKV_OK;
    enum rkv_status status = rkv_config_membership(config, &cluster, error);
    if (status == RKV_OK && cluster.map.count > 1)
        rkv_map_format_slots(&cluster.map, cluster.self, slots, RKV_MAP_TEXT_BYTES);
    return status;
}

enum rkv_status rkv_config_check_port_change(const struct rkv_config *config,
                                             struct rkv_error *error)
{
    /* Under a new port, a member of a cluster on etcd is a spare, and serves no keys. */
    if (config->durability == RKV_DURABILITY_NONE || *config->etcd ||
        rkv_setting_is_given(rkv_setting_find("data-dir", NULL), config) ||
        access(config->data_dir, F_OK) == 0)
        return RKV_OK;
    char slots[RKV_MAP_TEXT_BYTES], parent[RKV_SETTING_BYTES];
    enum rkv_status status = find_slots(config, slots, error);
    rkv_format(parent, sizeof parent, "%.*s",
               (int)(strrchr(config->data_dir, '/') - config->data_dir), config->data_dir);
    DIR *listing = opendir(parent);
    if (!listing)
        return status;
    for (const struct dirent *entry; status == RKV_OK && (entry = readdir(listing));)
        if (is_stopped_twin(listing, entry->d_name, slots))
            status = rkv_fail(error, RKV_INVALID,
                              "--port %" PRIu64 " has no data directory yet, and a stopped server "
                              "left its data under port %s. To serve that data, give --data-dir "
                              "%s/%s; to start empty, give --data-dir %s",
                              config->port, entry->d_name, parent, entry->d_name, config->data_dir);
    (void)closedir(listing); /* it was only read */
    return status;
}
