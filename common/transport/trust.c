#include "common/transport/trust.h"

#include <grp.h>
#include <pwd.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/transport/socket.h"

#define SERVICE_ACCOUNT "rdmakv"
#define DEFAULT_FOLDER_START "/tmp/rdmakv-" /* a user's id follows */
#define ENTRY_BYTES 16384

static bool is_trusted(uid_t user)
{
    if (user == 0 || user == geteuid())
        return true;
    char account_strings[ENTRY_BYTES], group_strings[ENTRY_BYTES];
    struct passwd account, *has_account = NULL;
    struct group group, *has_group = NULL;
    if (getpwuid_r(user, &account, account_strings, ENTRY_BYTES, &has_account) || !has_account)
        return false;
    if (strcmp(account.pw_name, SERVICE_ACCOUNT) == 0)
        return true;
    /* Someone has put us in that user's own group. One like `users`, which all share, says nothing.
     */
    return (account.pw_gid == getegid() || group_member(account.pw_gid)) &&
           getgrgid_r(account.pw_gid, &group, group_strings, ENTRY_BYTES, &has_group) == 0 &&
           has_group && strcmp(group.gr_name, account.pw_name) == 0;
}

enum rkv_status rkv_trust_loopback(struct rkv_transport *tcp, struct rkv_error *error)
{
    uid_t user;
    /* An end that no user here holds is gone, or lies where root's own rules forward the port. */
    if (rkv_socket_server_user(tcp, &user, NULL) != RKV_OK || is_trusted(user))
        return RKV_OK;
    return rkv_fail(
        error, RKV_DENIED,
        "the server on that port belongs to another user, with id %u, so it was sent no "
        "data; if it is the one that you mean, share a --secret-file with it, or name "
        "it with local:// or tcp://",
        user);
}

enum rkv_status rkv_trust_same_server(struct rkv_transport *local, struct rkv_transport *tcp,
                                      struct rkv_error *error)
{
    uid_t user, tcp_user;
    enum rkv_status status = rkv_socket_server_user(local, &user, error);
    if (status != RKV_OK || is_trusted(user) ||
        (rkv_socket_server_user(tcp, &tcp_user, NULL) == RKV_OK && tcp_user == user))
        return status;
    return rkv_fail(error, RKV_DENIED, "another user, with id %u, has that socket on this host",
                    user);
}

enum rkv_status rkv_trust_socket(struct rkv_transport *local, const char *path,
                                 struct rkv_error *error)
{
    size_t start_bytes = strlen(DEFAULT_FOLDER_START);
    if (strncmp(path, DEFAULT_FOLDER_START, start_bytes) != 0)
        return RKV_OK;
    char digits[16];
    uint64_t named;
    rkv_format(digits, sizeof digits, "%.*s", (int)strcspn(path + start_bytes, "/"),
               path + start_bytes);
    if (!rkv_parse_count(digits, &named))
        return RKV_OK;
    uid_t user;
    enum rkv_status status = rkv_socket_server_user(local, &user, error);
    if (status != RKV_OK || user == named || is_trusted(user))
        return status;
    return rkv_fail(error, RKV_DENIED,
                    "that folder is for the user with id %s, but the server there belongs to the "
                    "one with id %u, so it was sent no data",
                    digits, user);
}
