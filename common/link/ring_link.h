/* A link through two rings in memory that a server shares with one local client. A Unix socket
 * beside them carries only wake-ups, and tells each end of the other's death. Neither end trusts
 * anything that it reads there. docs/internals/protocol.md describes the layout. */
#ifndef RKV_COMMON_RING_LINK_H
#define RKV_COMMON_RING_LINK_H

#include "common/link/link.h"

#define RKV_RING_BYTES 262144
#define RKV_RING_CONTROL_BYTES 4096
#define RKV_RINGS_BYTES (RKV_RING_CONTROL_BYTES + 2 * RKV_RING_BYTES)

/* The hashes of keys that a client has hit and not yet reported; 0 is none. The server may take
 * them out, since a client that goes idle reports nothing more. */
#define RKV_RECENT_HITS 408
struct rkv_recent_hits {
    _Atomic uint64_t hashes[RKV_RECENT_HITS];
};

/* The server's end. The caller passes *memory_fd to the client, and closes it. */
enum rkv_status rkv_ring_link_create(int socket, int *memory_fd, struct rkv_link **link,
                                     struct rkv_error *error);

/* The client's end. The caller has checked that the file keeps RKV_RINGS_BYTES. */
enum rkv_status rkv_ring_link_join(int socket, int memory_fd, struct rkv_link **link,
                                   struct rkv_error *error);

/* Leaves the socket open and the rings untouched, so a forked child may call it. Accepts NULL. */
void rkv_ring_link_close(struct rkv_link *link);

/* Whether frames have come since the last look, or the room that append() lacked. */
bool rkv_ring_link_poll(struct rkv_link *link);

/* Asks the peer to make the socket readable when there is such news, and then polls. */
bool rkv_ring_link_arm(struct rkv_link *link);

/* Withdraws that request, which spares the peer a system call. */
void rkv_ring_link_disarm(struct rkv_link *link);

/* Call it when the socket may be readable. It disarms. */
void rkv_ring_link_readable(struct rkv_link *link, bool hung_up);

/* Whether the peer last ran on this core, where spinning would only keep it waiting. */
bool rkv_ring_link_shares_core(struct rkv_link *link);

/* How many rings the server's worker is polling, by which a client judges how long to wait. */
void rkv_ring_link_show_busy_clients(struct rkv_link *link, uint32_t count);
uint32_t rkv_ring_link_busy_clients(struct rkv_link *link);

/* The client adds to these, and the server reads them. They last as long as the link. */
struct rkv_read_counts *rkv_ring_link_read_counts(struct rkv_link *link);
struct rkv_recent_hits *rkv_ring_link_recent_hits(struct rkv_link *link);

/* Gives back the memory that this end has no present use for. */
void rkv_ring_link_trim(struct rkv_link *link);

#endif
