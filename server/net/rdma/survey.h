/* Which addresses the server listens on for RDMA, and which devices have its arena. A survey brings
 * both in line with the devices and addresses that the machine has now. It is for one thread. */
#ifndef RKV_SERVER_RDMA_SURVEY_H
#define RKV_SERVER_RDMA_SURVEY_H

#include "common/verbs/discovery.h"
#include "server/net/rdma/device.h"

#define RKV_SERVED_DEVICES_MAX 64

struct rkv_served_address {
    struct rdma_cm_id *id;        /* that listens; its context is NULL */
    struct rkv_device_address at; /* with the server's port */
    struct rkv_device *device;
    /* The machine has the address. One that has gone keeps its listener, since connections may
     * outlast the gap, and would then keep a new listener from the port. */
    bool present;
};

struct rkv_survey {
    /* The owner sets these. */
    const struct sockaddr_storage *wanted; /* with their ports; loopback and wildcards too */
    unsigned wanted_count;
    struct rkv_device_options device_options;
    bool has_secret;
    uint16_t iwarp_port; /* 0 until one has been chosen, unless it was given */
    /* Asked before a device gets the arena. After false, it is asked again at a later survey. */
    bool (*may_expose)(void *context);
    void *context;

    struct rdma_event_channel *events; /* NULL until the machine has had a device */
    unsigned address_count, device_count;
    struct rkv_served_address addresses[RKV_DISCOVERY_MAX];
    struct rkv_device *devices[RKV_SERVED_DEVICES_MAX]; /* those that are closing too */
    struct rkv_error loss;                              /* why an address last went unserved */
};

/* Having no device for an address is no failure: then it serves less, or nothing. A port in use and
 * too low a memlock limit are failures, after which it still serves what it can. The `first` also
 * reports why it serves no more, and the flags that would serve every other device. */
enum rkv_status rkv_survey_run(struct rkv_survey *survey, bool first, struct rkv_error *error);

/* Stops serving through a device, whose connections then end. */
void rkv_survey_drop_device(struct rkv_survey *survey, struct rkv_device *device, bool removed);

/* Closes the devices whose last connection has ended. Returns whether any is still closing. */
bool rkv_survey_reap(struct rkv_survey *survey);

/* No device may have users. */
void rkv_survey_close(struct rkv_survey *survey);

/* NULL if it does not listen with this id. */
struct rkv_served_address *rkv_survey_find(struct rkv_survey *survey, const struct rdma_cm_id *id);

#endif
