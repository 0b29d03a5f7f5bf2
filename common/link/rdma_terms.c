#include "common/link/rdma_terms.h"

#include "common/base/text.h"
#include "common/base/util.h"

#define RECEIVES_MIN (RKV_RDMA_SPARE_RECEIVES + 2)
#define MESSAGE_BYTES_MIN (sizeof(struct rkv_rdma_header) + RKV_FRAME_BYTES_MIN)

struct rkv_rdma_terms rkv_rdma_offer(void)
{
    return (struct rkv_rdma_terms){
        .magic = RKV_RDMA_MAGIC,
        .version = RKV_RDMA_VERSION,
        .receives = RKV_RDMA_RECEIVES,
        .message_bytes = RKV_RDMA_MESSAGE_BYTES,
    };
}

/* InfiniBand and RoCE pad private data with zeros, so it may be longer than what was sent. */
static enum rkv_status parse(struct rkv_bytes input, struct rkv_rdma_terms *terms,
                             struct rkv_error *error)
{
    *terms = (struct rkv_rdma_terms){0};
    if (input.size >= sizeof *terms)
        memcpy(terms, input.data, sizeof *terms);
    if (terms->magic != RKV_RDMA_MAGIC || terms->version == 0)
        return rkv_fail(error, RKV_PROTOCOL, "the peer does not speak rdmakv's RDMA protocol");
    if (terms->receives < RECEIVES_MIN || terms->message_bytes < MESSAGE_BYTES_MIN)
        return rkv_fail(error, RKV_PROTOCOL,
                        "%u receives of %u bytes are under the least, %d of %zu", terms->receives,
                        terms->message_bytes, RECEIVES_MIN, MESSAGE_BYTES_MIN);
    return RKV_OK;
}

enum rkv_status rkv_rdma_answer(struct rkv_bytes offer, struct rkv_rdma_terms *terms,
                                struct rkv_error *error)
{
    struct rkv_rdma_terms offered;
    enum rkv_status status = parse(offer, &offered, error);
    if (status != RKV_OK)
        return status;
    *terms = rkv_rdma_offer();
    terms->version = (uint16_t)rkv_min(terms->version, offered.version);
    terms->receives = (uint16_t)rkv_min(terms->receives, offered.receives);
    terms->message_bytes = (uint32_t)rkv_min(terms->message_bytes, offered.message_bytes);
    return RKV_OK;
}

enum rkv_status rkv_rdma_check_answer(struct rkv_bytes answer, struct rkv_rdma_acceptance *accepted,
                                      struct rkv_error *error)
{
    struct rkv_rdma_terms answered;
    enum rkv_status status = parse(answer, &answered, error);
    if (status != RKV_OK)
        return status;
    if (answered.version > RKV_RDMA_VERSION || answered.receives > RKV_RDMA_RECEIVES ||
        answered.message_bytes > RKV_RDMA_MESSAGE_BYTES)
        return rkv_fail(
            error, RKV_PROTOCOL,
            "the server chose version %u and %u receives of %u bytes, more than offered",
            answered.version, answered.receives, answered.message_bytes);
    /* That of 0.1 is shorter, and its greeting then says to upgrade it. */
    *accepted = (struct rkv_rdma_acceptance){0};
    memcpy(accepted, answer.data, rkv_min(answer.size, sizeof *accepted));
    if (accepted->other_count > RKV_COUNT(accepted->others))
        return rkv_fail(error, RKV_PROTOCOL, "the server claims %u other addresses",
                        accepted->other_count);
    return RKV_OK;
}

struct rkv_rdma_refusal rkv_rdma_refuse(enum rkv_status status, const char *reason)
{
    struct rkv_rdma_refusal refusal = {
        .magic = RKV_RDMA_MAGIC,
        .version = RKV_RDMA_VERSION,
        .kind = RKV_RDMA_REFUSED,
        .status = (uint8_t)status,
    };
    rkv_format(refusal.detail, sizeof refusal.detail, "%s", reason);
    return refusal;
}

struct rkv_rdma_refusal rkv_rdma_challenge(const struct rkv_rdma_challenge *challenge)
{
    struct rkv_rdma_refusal refusal = rkv_rdma_refuse(RKV_DENIED, "");
    refusal.kind = RKV_RDMA_CHALLENGED;
    memcpy(refusal.detail, challenge, sizeof *challenge);
    return refusal;
}

struct rkv_rdma_refusal rkv_rdma_redirect(uint16_t port)
{
    struct rkv_rdma_refusal refusal = rkv_rdma_refuse(RKV_UNAVAILABLE, "");
    refusal.kind = RKV_RDMA_REDIRECTED;
    memcpy(refusal.detail, &port, sizeof port);
    return refusal;
}

/* siw leaves four bytes of iWARP's own in front of a reject's private data. */
static bool find_refusal(struct rkv_bytes input, struct rkv_rdma_refusal *refusal)
{
    *refusal = (struct rkv_rdma_refusal){0};
    for (size_t at = 0; at <= 4 && at + sizeof *refusal <= input.size; at += 4) {
        memcpy(refusal, (const uint8_t *)input.data + at, sizeof *refusal);
        if (refusal->magic == RKV_RDMA_MAGIC)
            return true;
    }
    return false;
}

bool rkv_rdma_read_redirect(struct rkv_bytes input, uint16_t *port)
{
    struct rkv_rdma_refusal refusal;
    bool found = find_refusal(input, &refusal);
    memcpy(port, refusal.detail, sizeof *port);
    return found && refusal.kind == RKV_RDMA_REDIRECTED;
}

bool rkv_rdma_read_challenge(struct rkv_bytes input, struct rkv_rdma_challenge *challenge)
{
    struct rkv_rdma_refusal refusal;
    bool found = find_refusal(input, &refusal);
    memcpy(challenge, refusal.detail, sizeof *challenge);
    return found && refusal.kind == RKV_RDMA_CHALLENGED;
}

enum rkv_status rkv_rdma_read_refusal(struct rkv_bytes input, struct rkv_error *error)
{
    struct rkv_rdma_refusal refusal;
    if (!find_refusal(input, &refusal))
        return RKV_NOT_FOUND;
    if (refusal.kind == RKV_RDMA_REDIRECTED)
        return rkv_fail(error, RKV_PROTOCOL, "the server redirects the connection twice");
    if (refusal.kind == RKV_RDMA_CHALLENGED)
        return rkv_fail(error, RKV_DENIED, RKV_SECRET_NEEDED);
    if (refusal.kind != RKV_RDMA_REFUSED)
        return rkv_fail(error, RKV_DENIED,
                        "the server asks for a proof that this client cannot give; upgrade it");
    /* The text is bound for terminals and logs. */
    refusal.detail[sizeof refusal.detail - 1] = '\0';
    for (char *each = refusal.detail; *each; each++)
        if (*each < ' ' || *each > '~')
            *each = '?';
    /* Any other status would read as this machine's failure, or as a call's outcome. */
    bool telling = refusal.status == RKV_BUSY || refusal.status == RKV_DENIED ||
                   refusal.status == RKV_PROTOCOL;
    return rkv_fail(error, telling ? (enum rkv_status)refusal.status : RKV_UNAVAILABLE,
                    "the server refused the connection: %s", refusal.detail);
}
