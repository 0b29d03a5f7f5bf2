/* An open device with one protection domain. Any thread may make objects in it. */
#ifndef RKV_COMMON_VERBS_DOMAIN_H
#define RKV_COMMON_VERBS_DOMAIN_H

#include <infiniband/verbs.h>
#include <stdbool.h>

#include "common/base/error.h"

/* Each domain opens the device for itself. librdmacm's contexts belong to the process and are
 * shared with its forked children, whose objects would then outlive them and share doorbells. */
struct rkv_domain {
    struct ibv_context *context; /* its async_fd does not block */
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    const char *name;
    bool iwarp;
    uint8_t traffic_class; /* if not 0, what its queue pairs send in, whatever their path says */
};

enum rkv_status rkv_domain_open(struct ibv_device *device, struct rkv_domain **domain,
                                struct rkv_error *error);

/* Accepts NULL. Everything made in the domain must be closed. */
void rkv_domain_close(struct rkv_domain *domain);

/* Every _abandon() is _close() for a forked child: it drops the child's descriptors and memory,
 * and tells the kernel nothing, since the objects are still the parent's. Each accepts NULL. */
void rkv_domain_abandon(struct rkv_domain *domain);

/* RKV_NOT_FOUND when none is waiting. Pass each event to ibv_ack_async_event(). */
enum rkv_status rkv_domain_next_event(struct rkv_domain *domain, struct ibv_async_event *event,
                                      struct rkv_error *error);

/* For the files of this layer. */

/* Describes a failure with errno value `code`, of either sign since providers differ. */
enum rkv_status rkv_verbs_fail(struct rkv_error *error, int code, const char *action,
                               const char *device);
enum rkv_status rkv_verbs_unblock(int fd, struct rkv_error *error);

#endif
