/* kvctl doctor: checks what RDMA needs, from the kernel up to a READ, and says how to mend it. */
#ifndef RKV_KVCTL_DOCTOR_H
#define RKV_KVCTL_DOCTOR_H

#include "client/connect/url.h"
#include "client/tools/kvctl/command.h"
#include "common/verbs/discovery.h"

#define RKV_DOCTOR_SMALL_BYTES 64
#define RKV_DOCTOR_LARGE_BYTES (1U << 20)

enum rkv_verdict {
    RKV_PASSED,
    RKV_SKIPPED,
    RKV_WARNED,
    RKV_FAILED,
};

/* Each of these has a fix for a shell, for systemd and for Docker. */
enum rkv_fix {
    RKV_FIX_MODULE,
    RKV_FIX_DEVICE,
    RKV_FIX_NODE,
    RKV_FIX_PERMISSION,
    RKV_FIX_PROVIDER,
    RKV_FIX_PORT,
    RKV_FIX_ADDRESS,
    RKV_FIX_ROUTE,
    RKV_FIX_SMALL_MTU,
    RKV_FIX_PATH_MTU,
    RKV_FIX_MEMLOCK,
    RKV_FIX_NAMESPACE,
    RKV_FIX_IO_URING,
    RKV_FIX_SERVER,
    RKV_FIX_LOCAL_SERVER,
    RKV_FIX_FABRIC,
};

struct rkv_doctor {
    struct rkv_ctl *ctl;
    uint64_t timeout_ns;
    unsigned failures;
    bool has_checked_cluster;
    struct rdma_event_channel *events; /* this and the next are NULL where RDMA cannot work */
    struct rkv_discovery *discovery;
};

/* report.c */

void rkv_doctor_say(struct rkv_doctor *doctor, enum rkv_verdict verdict, const char *check,
                    const char *format, ...) __attribute__((format(printf, 4, 5)));

/* `subject` is the interface, host or path that the fix names. */
void rkv_doctor_prescribe(struct rkv_doctor *doctor, enum rkv_fix fix, const char *subject);

/* machine.c */

struct rkv_file_line {
    char text[128];
};

/* The first line of the file whose path is formatted, or nothing. */
struct rkv_file_line rkv_doctor_file(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Module, device and provider. Sets `events` and `discovery` if they allow RDMA. */
void rkv_doctor_check_stack(struct rkv_doctor *doctor);

/* Returns whether a client can register its buffers. */
bool rkv_doctor_check_memlock(struct rkv_doctor *doctor);
void rkv_doctor_check_io_uring(struct rkv_doctor *doctor);

/* network.c */

/* Namespace, and each port's state, address and MTU. Returns whether any port is fit for use. */
bool rkv_doctor_check_ports(struct rkv_doctor *doctor);

/* The port through which this address is reached, or NULL once it has said why none is fit. */
const struct rkv_device_address *rkv_doctor_check_route(struct rkv_doctor *doctor,
                                                        const struct sockaddr *server);

/* reads.c */

/* Reads `bytes` into `landing`, and waits for them. */
typedef enum rkv_status rkv_doctor_read(void *context, void *landing, uint32_t bytes,
                                        struct rkv_error *error);

/* A small READ and a large one. `landing` has RKV_DOCTOR_LARGE_BYTES. */
void rkv_doctor_check_reads(struct rkv_doctor *doctor, const struct rkv_device_address *through,
                            const char *source, rkv_doctor_read *read, void *context,
                            uint64_t *landing);

/* Sleeps until the descriptor is readable. False once the deadline has passed. */
bool rkv_doctor_wait(int fd, uint64_t deadline_ns);

/* server.c. Returns whether this address is one for RDMA. Only RDMA that is `ready` is tried. */
bool rkv_doctor_check_server(struct rkv_doctor *doctor, struct rkv_url *url, bool ready);

/* cluster.c. It says nothing of a server that is in no etcd cluster. */
void rkv_doctor_check_member(struct rkv_doctor *doctor, const struct rkv_url *url);

/* self.c: the READs with no server, from a port to itself. */
void rkv_doctor_check_self(struct rkv_doctor *doctor, const struct rkv_device_address *port);

#endif
