/* What the two ends of an RDMA connection agree in the connection manager's private data, before
 * either can send. docs/internals/rdma.md describes it. */
#ifndef RKV_COMMON_RDMA_TERMS_H
#define RKV_COMMON_RDMA_TERMS_H

#include "common/auth/secret.h"
#include "common/format/wire.h"

#define RKV_RDMA_MAGIC 0x52564b52 /* "RKVR" */
#define RKV_RDMA_VERSION 1

/* What this build offers, and so the most that it agrees to. */
#define RKV_RDMA_MESSAGE_BYTES 16384
#define RKV_RDMA_RECEIVES 16

/* Starts every message. Whole frames follow; a message with none only returns credits. */
struct rkv_rdma_header {
    uint32_t credits;  /* returned to the peer */
    uint16_t given_up; /* by a client: credits that it will not spend after all */
    uint16_t flags;
};
_Static_assert(sizeof(struct rkv_rdma_header) == 8, "wire format");

/* From a client: this message, or a later one, had to wait for a credit. */
#define RKV_RDMA_STARVED 1

/* Receives kept for messages without frames, which need no credit. */
#define RKV_RDMA_SPARE_RECEIVES 2

/* A client has this many credits until it is starved, and gives up all others once it has sent
 * nothing for RKV_RDMA_LAPSE_MS. So an idle one ties up little of the server's memory. */
#define RKV_RDMA_NARROW_WINDOW 2
#define RKV_RDMA_LAPSE_MS 1000

/* A rail is a further queue pair of a connection, which carries only the chunks of long values. */
#define RKV_RAILS_MAX 8
#define RKV_RAIL_RECEIVES 16 /* chunks that the server may be waiting for on one */

/* The client's offer, and the server's answer. Each holds for both directions. */
struct rkv_rdma_terms {
    uint32_t magic;
    uint16_t version;  /* an offer's is the newest that the client speaks */
    uint16_t receives; /* posted, the spare ones included */
    uint32_t message_bytes;
    /* In an offer, 0 for a new connection, or the number of the one that wants a rail. In an
     * answer, the number of the new connection or rail. */
    uint32_t number;
    uint64_t serial; /* of the challenge that an offer answers, or 0 */
    struct rkv_proof proof;
};
_Static_assert(sizeof(struct rkv_rdma_terms) == 56, "all that a connect can carry");

/* What an accept carries. */
struct rkv_rdma_acceptance {
    struct rkv_rdma_terms terms;
    uint64_t tokens_address; /* where to READ this device's rkv_token for each slice */
    uint32_t tokens_rkey;
    uint8_t shares_receives; /* 1 if a message may find no receive, and must then go again */
    uint8_t other_count;
    uint8_t reserved[2];
    /* An address of each of the server's other adapter ports, in the connection's family. */
    uint8_t others[RKV_RAILS_MAX - 1][16];
};
_Static_assert(sizeof(struct rkv_rdma_acceptance) == 184, "an accept can carry 196 bytes");

enum rkv_rdma_refusal_kind {
    RKV_RDMA_REFUSED = 1,    /* `detail` is text, padded with zeros */
    RKV_RDMA_CHALLENGED = 2, /* `detail` is an rkv_rdma_challenge, for the next offer to answer */
    RKV_RDMA_REDIRECTED = 3, /* `detail` is a uint16_t: the port to connect to in place of this */
};

struct rkv_rdma_challenge {
    uint64_t serial;
    struct rkv_challenge challenge;
};
_Static_assert(sizeof(struct rkv_rdma_challenge) == 40, "wire format");

struct rkv_rdma_refusal {
    uint32_t magic;
    uint16_t version;
    uint8_t kind;
    uint8_t status; /* enum rkv_status */
    char detail[140];
};
_Static_assert(sizeof(struct rkv_rdma_refusal) == 148, "all that a reject can carry");

struct rkv_rdma_terms rkv_rdma_offer(void);

/* The server's answer to an offer: the lesser of each term. */
enum rkv_status rkv_rdma_answer(struct rkv_bytes offer, struct rkv_rdma_terms *terms,
                                struct rkv_error *error);

/* The client's check that an answer lies within its offer. */
enum rkv_status rkv_rdma_check_answer(struct rkv_bytes answer, struct rkv_rdma_acceptance *accepted,
                                      struct rkv_error *error);

/* Cuts a `reason` that does not fit. */
struct rkv_rdma_refusal rkv_rdma_refuse(enum rkv_status status, const char *reason);

struct rkv_rdma_refusal rkv_rdma_challenge(const struct rkv_rdma_challenge *challenge);

struct rkv_rdma_refusal rkv_rdma_redirect(uint16_t port);

/* False unless a reject's private data is a challenge; or a redirection. */
bool rkv_rdma_read_redirect(struct rkv_bytes input, uint16_t *port);
bool rkv_rdma_read_challenge(struct rkv_bytes input, struct rkv_rdma_challenge *challenge);

/* The failure that a reject's private data stands for, or RKV_NOT_FOUND if it is not ours. */
enum rkv_status rkv_rdma_read_refusal(struct rkv_bytes input, struct rkv_error *error);

#endif
