/* Notices that the machine's IP addresses or RDMA devices may have changed. */
#ifndef RKV_SERVER_RDMA_CHANGES_H
#define RKV_SERVER_RDMA_CHANGES_H

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

struct rkv_changes {
    int fd;           /* readable when an address has changed; -1 if not open */
    uint64_t devices; /* a sum over those that there were at the last look */
};

enum rkv_status rkv_changes_open(struct rkv_changes *changes, struct rkv_error *error);
void rkv_changes_close(struct rkv_changes *changes);

/* Whether there has been one since the last call. Nothing announces a new device to a process in a
 * container, so call it now and then too. */
bool rkv_changes_look(struct rkv_changes *changes);

#endif
