#include "server/cluster/identity.h"

#include <errno.h>
#include <unistd.h>

#include "server/storage/directory.h"
#include "server/storage/format.h"

#define NAME "CLUSTER"

static enum rkv_status read_in(const struct rkv_folder *root, struct rkv_node_identity *identity,
                               struct rkv_error *error)
{
    int fd = -1;
    int code = rkv_file_open(root, NAME, O_RDONLY | O_NONBLOCK, &fd);
    if (!code)
        code = rkv_file_read(fd, identity, sizeof *identity, 0);
    rkv_file_close(&fd);
    if (code == ENOENT)
        return RKV_OK;
    if (code && code != ENODATA)
        return rkv_file_fail(error, code, "read", root, NAME);
    if (code || identity->sum != rkv_sum_of_rest(identity, sizeof *identity, 0))
        return rkv_fail(error, RKV_CORRUPT,
                        "%.300s/" NAME " is damaged; start this member on an empty directory, or "
                        "remove the file to open its keys with no --etcd",
                        root->path);
    return RKV_OK;
}

enum rkv_status rkv_identity_read(const char *directory, struct rkv_node_identity *identity,
                                  struct rkv_error *error)
{
    *identity = (struct rkv_node_identity){0};
    if (access(directory, R_OK | X_OK) != 0)
        return RKV_OK; /* opening the disk makes it, or says what is wrong */
    struct rkv_folder root = {.fd = -1};
    enum rkv_status status = rkv_folder_open(&root, directory, false, error);
    if (status == RKV_OK)
        status = rkv_directory_read_format(&root, &(uint64_t){0}, error);
    if (status == RKV_OK)
        status = read_in(&root, identity, error);
    else if (status == RKV_NOT_FOUND)
        status = RKV_OK; /* opening the disk sets it up, or refuses it as foreign */
    rkv_folder_close(&root);
    return status;
}

enum rkv_status rkv_identity_write(const char *directory, struct rkv_node_identity identity,
                                   struct rkv_error *error)
{
    struct rkv_folder root = {.fd = -1};
    identity.sum = rkv_sum_of_rest(&identity, sizeof identity, 0);
    enum rkv_status status = rkv_folder_open(&root, directory, false, error);
    int code = status == RKV_OK
                   ? rkv_file_replace(&root, NAME, (struct rkv_bytes){&identity, sizeof identity})
                   : 0;
    if (code)
        status = rkv_file_fail(error, code, "write", &root, NAME);
    rkv_folder_close(&root);
    return status;
}

enum rkv_status rkv_identity_check_absent(const char *directory, struct rkv_error *error)
{
    struct rkv_node_identity identity;
    enum rkv_status status = rkv_identity_read(directory, &identity, error);
    if (status != RKV_OK || !identity.cluster)
        return status;
    return rkv_fail(error, RKV_INVALID,
                    "%.250s belongs to a member of a cluster, so start it with --etcd. To take its "
                    "keys out of the cluster for good, remove the file " NAME " there",
                    directory);
}
