/* Only root could ask the kernel on another user's behalf, so this follows acl(5) itself. The
 * groups are those of the user database, since TCP does not tell which process has connected. */
#include "server/auth/local_users.h"

#include <errno.h>
#include <grp.h>
#include <limits.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <pwd.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/transport/peer_user.h"
#include "server/config/tls.h"

#define ACL_ENTRIES_MAX 512
#define GROUPS_MAX 4096
#define ACCOUNT_BYTES 16384

struct user {
    uid_t id;
    bool knows_groups;
    int group_count;
    gid_t groups[GROUPS_MAX];
};

struct acl {
    struct posix_acl_xattr_header header;
    struct posix_acl_xattr_entry entries[ACL_ENTRIES_MAX];
};

/* A user with no account has no groups. Past GROUPS_MAX, the first ones count. */
static void find_groups(struct user *user)
{
    char strings[ACCOUNT_BYTES];
    struct passwd account, *found = NULL;
    user->knows_groups = true;
    if (getpwuid_r(user->id, &account, strings, sizeof strings, &found) != 0 || !found)
        return;
    user->group_count = GROUPS_MAX;
    if (getgrouplist(account.pw_name, account.pw_gid, user->groups, &user->group_count) < 0)
        user->group_count = user->group_count > GROUPS_MAX ? GROUPS_MAX : 0;
}

static bool is_in(struct user *user, gid_t group)
{
    if (!user->knows_groups)
        find_groups(user);
    for (int i = 0; i < user->group_count; i++)
        if (user->groups[i] == group)
            return true;
    return false;
}

/* Where a file has an ACL, the group's bits of its mode are the mask. */
static bool acl_allows(const struct acl *acl, size_t count, const struct stat *file,
                       struct user *user, unsigned right)
{
    bool in_a_group = false, a_group_may = false, masked = !(file->st_mode >> 3 & right);
    for (const struct posix_acl_xattr_entry *at = acl->entries; at < acl->entries + count; at++) {
        if (at->e_tag == ACL_USER && at->e_id == user->id)
            return at->e_perm & right && !masked;
        if ((at->e_tag == ACL_GROUP_OBJ && is_in(user, file->st_gid)) ||
            (at->e_tag == ACL_GROUP && is_in(user, at->e_id))) {
            in_a_group = true;
            a_group_may |= (at->e_perm & right) != 0;
        }
    }
    return in_a_group ? a_group_may && !masked : (file->st_mode & right) != 0;
}

/* `right` is ACL_WRITE or ACL_EXECUTE, which are also the mode's bits for others. */
static bool allows(const char *path, struct user *user, unsigned right)
{
    struct stat file;
    struct acl acl;
    if (stat(path, &file) != 0)
        return false;
    if (file.st_uid == user->id)
        return file.st_mode >> 6 & right;
    ssize_t bytes = getxattr(path, "system.posix_acl_access", &acl, sizeof acl);
    if (bytes > (ssize_t)sizeof acl.header)
        return acl_allows(&acl, ((size_t)bytes - sizeof acl.header) / sizeof *acl.entries, &file,
                          user, right);
    if (bytes < 0 && errno != ENODATA && errno != ENOTSUP)
        return false;
    /* The user database may be across a network, so it is asked only where groups matter. */
    bool group_may = file.st_mode >> 3 & right, others_may = file.st_mode & right;
    return group_may != others_may && is_in(user, file.st_gid) ? group_may : others_may;
}

static bool could_open(const char *socket_path, uid_t id)
{
    char path[PATH_MAX];
    struct user user = {.id = id};
    if (!realpath(socket_path, path) || !allows("/", &user, ACL_EXECUTE))
        return false;
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (!allows(path, &user, ACL_EXECUTE))
            return false;
    }
    return allows(path, &user, ACL_WRITE);
}

enum rkv_status rkv_local_users_admit(const struct rkv_config *config, int fd,
                                      struct rkv_error *error)
{
    if (rkv_config_admits_remote(config))
        return RKV_OK;
    uid_t user;
    enum rkv_status status = rkv_peer_user(fd, &user, error);
    if (status == RKV_NOT_FOUND)
        return rkv_fail(error, status,
                        "it closed the connection before its user could be checked; a client of a "
                        "server with no secret must wait for its reply");
    if (status != RKV_OK)
        return rkv_fail_within(error, RKV_DENIED,
                               "this server has no secret, and cannot tell which user is "
                               "connecting; use its Unix socket, or give it a --secret-file");
    if (user == 0 || user == geteuid() || could_open(config->socket, user))
        return RKV_OK;
    return rkv_fail(error, RKV_DENIED,
                    "this server has no secret, so it admits only users who can open its Unix "
                    "socket, and the user with id %u cannot; give that user access to the socket, "
                    "or give the server a --secret-file",
                    user);
}
