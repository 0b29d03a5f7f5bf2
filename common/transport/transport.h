/* One connection, as the side that dials sees it: a link for frames, a way to read the arena if the
 * transport has one, and a descriptor to sleep on. No call waits for the peer. */
#ifndef RKV_COMMON_TRANSPORT_H
#define RKV_COMMON_TRANSPORT_H

#include <sys/socket.h>

#include "common/auth/secret.h"
#include "common/auth/tls_files.h"
#include "common/link/link.h"

struct rkv_devices;
struct rkv_transport;

/* Memory that READs may land in. */
struct rkv_landing;

struct rkv_read {
    uint64_t location; /* with `bytes`, within one slice: the caller has checked */
    uint32_t bytes;    /* 1 to 1 MiB */
    void *into;        /* within `landing` */
    const struct rkv_landing *landing;
    void *context;
};

struct rkv_transport_ops {
    /* Takes in completions, cheaply enough to spin on. With `woken`, it also handles whatever made
     * the descriptor readable, connection events included, which costs system calls. `link` is set
     * once connected. A failure is final, but the link still gives the frames that came before. */
    enum rkv_status (*progress)(struct rkv_transport *transport, bool woken,
                                struct rkv_error *error);
    /* Call before sleeping on the descriptor. Sets *idle to false if something came meanwhile. */
    enum rkv_status (*arm)(struct rkv_transport *transport, bool *idle, struct rkv_error *error);
    /* Takes in the rest of the greeting: `tokens` is what follows the socket's path. */
    enum rkv_status (*attach)(struct rkv_transport *transport, const struct rkv_geometry *geometry,
                              struct rkv_bytes tokens, struct rkv_error *error);
    /* On return the adapter touches no buffer any more, and every landing is gone. `inherited`
     * means a forked child, which frees its own copies and leaves the connection alone. */
    void (*close)(struct rkv_transport *transport, bool inherited);

    /* The rest is NULL without RDMA. */

    /* Queues a READ, or returns false while the send queue is full. */
    bool (*read)(struct rkv_transport *transport, const struct rkv_read *read);
    /* Posts the queued READs with one doorbell. */
    enum rkv_status (*ring)(struct rkv_transport *transport, struct rkv_error *error);
    /* Gives the contexts of READs that progress() found complete, oldest first. */
    size_t (*reap)(struct rkv_transport *transport, void **contexts, size_t capacity);
    /* All of those for one READ, while no other is unreaped, with a moment's polling. After false,
     * it is in flight like any other, or the transport has failed. */
    bool (*read_alone)(struct rkv_transport *transport, const struct rkv_read *read);
    /* The landing lasts as long as the transport. */
    enum rkv_status (*pin)(struct rkv_transport *transport, void *memory, size_t bytes,
                           struct rkv_landing **landing, struct rkv_error *error);
};

struct rkv_transport {
    const struct rkv_transport_ops *ops;
    const char *name;      /* "rdma", "local", "tcp" or "tls" */
    struct rkv_link *link; /* NULL while connecting */
    int fd;                /* after arm(), readable when progress() has work; never changes */
    /* For the server's challenge, or NULL. Set before the first progress(); it lasts until greeted.
     */
    const struct rkv_secret *secret;
    const struct rkv_namespace_name *namespace_name; /* likewise; NULL for the default one */
    uint64_t features;                               /* those to offer; by attach(), those agreed */
    /* Set by progress(): the peer answers from another core, with no help from this one's kernel.
     */
    bool peer_runs_apart;
    uint32_t busy_clients; /* likewise: the local clients that the peer is serving at present */
    /* Set by attach() where the arena is mapped. */
    const uint8_t *arena;
    const _Atomic uint32_t *life_word, *stale_word, *naming_words;
};

/* Each starts connecting, and sets *transport only on success. With no `devices`, the transport
 * opens one for itself alone. */
enum rkv_status rkv_rdma_transport_open(const struct sockaddr *server, uint64_t deadline_ns,
                                        struct rkv_devices *devices,
                                        struct rkv_transport **transport, struct rkv_error *error);
/* With `tls`, nothing is sent until the server has proved that it is `host`. */
enum rkv_status rkv_tcp_transport_open(const struct sockaddr *server, const char *host,
                                       const struct rkv_tls_files *tls,
                                       struct rkv_transport **transport, struct rkv_error *error);

#endif
