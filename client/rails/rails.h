/* The rails of one RDMA connection: one beside it, and one to each other address of the server that
 * this machine's routes reach through a further adapter port. Each is opened when there is a use
 * for it, and again after a pause if it fails. Their users see a loss by the rail's generation. */
#ifndef RKV_CLIENT_RAILS_H
#define RKV_CLIENT_RAILS_H

#include "client/connect/session.h"
#include "client/rails/rail.h"

struct rkv_rail_slot {
    struct rkv_rail rail;
    struct sockaddr_storage address;
    struct rkv_open_device *device; /* that its route leads through, while it is not closed */
    uint8_t port;
    uint64_t moved_ns; /* when it was opened, was last idle, or last had a completion */
    bool was_busy, has_worked;
    uint64_t looked_ns, retry_ns, backoff_ns;
};

struct rkv_rails {
    const struct rkv_session *session;
    struct rkv_rdma_connection *main;
    unsigned count, limit; /* of slots; of those that may be open */
    struct rkv_rail_slot slots[];
};

/* `session` is greeted over RDMA. It outlives the rails, and may not move. */
enum rkv_status rkv_rails_open(const struct rkv_session *session, struct rkv_rails **rails,
                               struct rkv_error *error);

/* Accepts NULL. */
void rkv_rails_close(struct rkv_rails *rails, bool inherited);

/* Opens those that are closed, unless they failed of late. Their devices are open on return. */
void rkv_rails_open_more(struct rkv_rails *rails, uint64_t now_ns);

/* Closes one. Unless it has `failed`, it may be opened again at once. */
void rkv_rails_drop(struct rkv_rails *rails, unsigned index, bool failed);

/* Returns whether a rail has had a completion, or has been lost. With `wake_ns` it is for before a
 * sleep, and lowers that to when it must next be called. */
bool rkv_rails_step(struct rkv_rails *rails, uint64_t now_ns, bool woken, uint64_t *wake_ns);

/* Whether one is connecting that is worth waiting for: it has only just begun, and has not failed
 * of late. */
bool rkv_rails_are_coming(const struct rkv_rails *rails, uint64_t now_ns);

/* A bit for each that is ready, and whose device has all of the caller's registered memory. */
unsigned rkv_rails_usable(const struct rkv_rails *rails);

/* An address of the server, other than the connection's, that a rail has reached; or NULL. */
const struct sockaddr *rkv_rails_other_address(const struct rkv_rails *rails);

#endif
