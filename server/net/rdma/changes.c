#include "server/net/rdma/changes.h"

#include <dirent.h>
#include <errno.h>
#include <linux/rtnetlink.h>
#include <sys/socket.h>
#include <unistd.h>

/* A device that is added again under the same name has a new inode. */
static uint64_t sum_devices(void)
{
    uint64_t sum = 0;
    DIR *folder = opendir("/sys/class/infiniband_verbs");
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        sum += entry->d_ino;
    if (folder)
        closedir(folder);
    return sum;
}

enum rkv_status rkv_changes_open(struct rkv_changes *changes, struct rkv_error *error)
{
    struct sockaddr_nl groups = {.nl_family = AF_NETLINK,
                                 .nl_groups = RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    changes->devices = sum_devices();
    changes->fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE);
    if (changes->fd < 0 || bind(changes->fd, (struct sockaddr *)&groups, sizeof groups) != 0)
        return rkv_fail_errno(error, RKV_IO, errno, "cannot watch the machine's addresses");
    return RKV_OK;
}

void rkv_changes_close(struct rkv_changes *changes)
{
    if (changes->fd >= 0)
        close(changes->fd);
}

bool rkv_changes_look(struct rkv_changes *changes)
{
    uint64_t before = changes->devices;
    changes->devices = sum_devices();
    bool changed = changes->devices != before;
    /* What the messages say does not matter, nor does it that some were lost. */
    char unread;
    while (recv(changes->fd, &unread, 1, 0) >= 0 || errno == ENOBUFS)
        changed = true;
    return changed;
}
