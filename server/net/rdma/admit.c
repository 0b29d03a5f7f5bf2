#include "server/net/rdma/admit.h"

#include "common/base/clock.h"
#include "common/base/util.h"
#include "server/net/rdma/endpoint.h"
#include "server/net/rdma/rail.h"

/* For an offer that rkv_rdma_answer() has accepted. RKV_NOT_FOUND if it answers no challenge. */
static enum rkv_status authenticate(struct rkv_rdma_admission *self,
                                    const struct rdma_cm_event *event, struct rkv_rdma_terms offer,
                                    struct rkv_endpoint_options *peer, struct rkv_error *error)
{
    peer->access = RKV_ACCESS_WRITE;
    if (!rkv_authenticator_required(self->authenticator))
        return RKV_OK;
    if (offer.serial == 0)
        return RKV_NOT_FOUND;
    struct rkv_challenge challenge;
    if (!rkv_challenges_recall(self->challenges, offer.serial,
                               rkv_cm_name(rdma_get_peer_addr(event->id)).host, rkv_now_ns(),
                               &challenge))
        return rkv_fail(error, RKV_TIMEOUT, "the challenge has expired or been used; connect anew");
    peer->access = rkv_authenticator_check_proof(self->authenticator, "rdma", &challenge,
                                                 &offer.proof, &peer->secret);
    if (peer->access == RKV_ACCESS_NONE)
        return rkv_fail(error, RKV_DENIED, RKV_WRONG_SECRET);
    rkv_challenges_spend(self->challenges, offer.serial);
    return RKV_OK;
}

static void send_challenge(struct rkv_rdma_admission *self, struct rdma_cm_id *id)
{
    struct rkv_rdma_challenge asked;
    asked.serial = rkv_challenges_issue(self->challenges, rkv_cm_name(rdma_get_peer_addr(id)).host,
                                        rkv_now_ns(), &asked.challenge);
    struct rkv_rdma_refusal refusal = rkv_rdma_challenge(&asked);
    (void)rdma_reject(id, &refusal, sizeof refusal); /* fails if the client has given up */
}

static bool same_port(const struct rkv_served_address *a, const struct rkv_served_address *b)
{
    return a->device == b->device && a->at.port == b->at.port;
}

/* One address for each other port that a rail could use. */
static void list_others(const struct rkv_survey *survey, const struct rkv_served_address *own,
                        struct rkv_rdma_acceptance *answer)
{
    const struct rkv_served_address *listed[RKV_RAILS_MAX] = {own};
    unsigned count = 1;
    for (unsigned i = 0; i < survey->address_count && count < RKV_RAILS_MAX; i++) {
        const struct rkv_served_address *other = &survey->addresses[i];
        bool is_new = other->present && other->at.address.ss_family == own->at.address.ss_family;
        for (unsigned j = 0; j < count; j++)
            is_new &= !same_port(other, listed[j]);
        if (!is_new)
            continue;
        struct rkv_buffer host = rkv_cm_host((const struct sockaddr *)&other->at.address);
        memcpy(answer->others[answer->other_count++], host.data, host.size);
        listed[count++] = other;
    }
}

/* No queue pair exists for a peer, and so no key is of use to it, until it has passed this. */
static enum rkv_status admit(struct rkv_rdma_admission *self, struct rkv_survey *survey,
                             const struct rdma_cm_event *event, struct rkv_endpoint_options *peer,
                             struct rkv_error *error)
{
    const struct rkv_served_address *served = rkv_survey_find(survey, event->listen_id);
    if (!served)
        return rkv_fail(error, RKV_UNAVAILABLE, "it no longer serves that address");
    struct rkv_device *device = served->device;
    struct rkv_end_request request = {
        .id = event->id,
        .answer = {.tokens_address = (uintptr_t)device->tokens->memory,
                   .tokens_rkey = device->tokens->mr->rkey},
        .reads_asked = event->param.conn.responder_resources,
        .users = &device->users,
    };
    enum rkv_status status =
        rkv_rdma_answer(rkv_cm_private_data(event), &request.answer.terms, error);
    if (status != RKV_OK)
        return status;
    struct rkv_rdma_terms offer;
    memcpy(&offer, event->param.conn.private_data, sizeof offer);
    status = authenticate(self, event, offer, peer, error);
    if (status != RKV_OK)
        return status;
    list_others(survey, served, &request.answer);

    /* A rail goes to its connection's worker, whom the number's low byte names. */
    unsigned worker = offer.number ? offer.number & 0xff : self->next_worker++;
    request.lane = &device->lanes[worker % device->options->worker_count];
    request.answer.terms.number = offer.number;
    if (offer.number)
        return rkv_rail_begin(&request, peer->access, device, error);
    if (self->connections >= self->connections_max)
        return rkv_fail(error, RKV_BUSY,
                        "it is at its limit of %u connections; raise --max-connections",
                        self->connections_max);
    peer->tokens = (const struct rkv_token *)(const void *)device->tokens->memory;
    return rkv_endpoint_begin(&request, peer, error);
}

void rkv_rdma_admit(struct rkv_rdma_admission *admission, struct rkv_survey *survey,
                    struct rdma_cm_event *event)
{
    struct rdma_cm_id *id = event->id;
    struct rkv_error error;
    struct rkv_endpoint_options peer = {.frontend = admission->frontend,
                                        .heartbeat_ticks = admission->heartbeat_ticks,
                                        .count = &admission->connections};
    enum rkv_status status = admit(admission, survey, event, &peer, &error);
    rkv_secret_wipe(&peer.secret, sizeof peer.secret);
    (void)rdma_ack_cm_event(event); /* destroying an id waits for this */
    if (status == RKV_OK)
        return;
    if (status == RKV_NOT_FOUND)
        send_challenge(admission, id);
    else
        rkv_end_refuse(id, status, error.text);
    (void)rdma_destroy_id(id);
}
