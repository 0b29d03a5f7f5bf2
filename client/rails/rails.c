#include "client/rails/rails.h"

#include <stdlib.h>

#include "client/connect/descriptors.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "common/transport/rdma.h"

#define PATIENCE_NS RKV_NS_PER_S
/* Between steps while one connects, for a call that may stop waiting sooner. */
#define AWAITED_NS (10 * RKV_NS_PER_MS)
/* Between looks for such a rail's events, in a spin. */
#define LOOK_NS (100 * RKV_NS_PER_US)
/* While another way is left, a transfer does not wait the seconds of an adapter's retries. */
#define SILENT_NS RKV_NS_PER_S
#define BACKOFF_NS_MIN (250 * RKV_NS_PER_MS)
#define BACKOFF_NS_MAX (16 * RKV_NS_PER_S)

static enum rkv_status read_limit(uint64_t *limit, struct rkv_error *error)
{
    const char *text = getenv("RDMAKV_RAILS");
    *limit = RKV_RAILS_MAX;
    if (text && *text && (!rkv_parse_count(text, limit) || *limit < 1 || *limit > RKV_RAILS_MAX))
        return rkv_fail(error, RKV_INVALID,
                        "RDMAKV_RAILS is \"%.20s\"; use a whole number from 1 to %d", text,
                        RKV_RAILS_MAX);
    return RKV_OK;
}

enum rkv_status rkv_rails_open(const struct rkv_session *session, struct rkv_rails **rails,
                               struct rkv_error *error)
{
    struct rkv_rdma_connection *main = rkv_rdma_transport_connection(session->transport);
    uint64_t limit;
    enum rkv_status status = read_limit(&limit, error);
    if (status != RKV_OK)
        return status;
    unsigned count = limit > 1 ? 1U + main->accepted.other_count : 1;
    struct rkv_rails *made = calloc(1, sizeof *made + count * sizeof *made->slots);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a connection's rails");
    made->session = session;
    made->main = main;
    made->count = count;
    made->limit = (unsigned)limit;
    for (unsigned i = 0; i < count; i++) {
        made->slots[i].address = main->server;
        struct rkv_buffer host = rkv_cm_host((struct sockaddr *)&made->slots[i].address);
        if (i > 0)
            memcpy(host.data, main->accepted.others[i - 1], host.size);
    }
    /* On iWARP, the port that the connection was sent on to. */
    made->slots[0].address = rkv_cm_with_port((struct sockaddr *)&main->server, main->port);
    *rails = made;
    return RKV_OK;
}

static void close_slot(struct rkv_rails *rails, struct rkv_rail_slot *slot, bool inherited)
{
    /* First, so that closing the rail can close its device. */
    if (slot->device)
        slot->device->users--;
    slot->device = NULL;
    rkv_rail_close(&slot->rail, rails->main, inherited);
}

void rkv_rails_close(struct rkv_rails *rails, bool inherited)
{
    for (unsigned i = 0; rails && i < rails->count; i++)
        close_slot(rails, &rails->slots[i], inherited);
    free(rails);
}

void rkv_rails_drop(struct rkv_rails *rails, unsigned index, bool failed)
{
    struct rkv_rail_slot *slot = &rails->slots[index];
    /* One that connects and then moves nothing must not hold up transfers again and again. */
    if (slot->rail.reads_done || slot->rail.sends_done)
        slot->backoff_ns = 0;
    close_slot(rails, slot, false);
    if (!failed)
        return;
    slot->backoff_ns = rkv_next_backoff(slot->backoff_ns, BACKOFF_NS_MIN, BACKOFF_NS_MAX);
    slot->retry_ns = rkv_now_ns() + slot->backoff_ns;
}

/* Two rails through one port of this machine would only share its bandwidth. */
static bool find_own_port(struct rkv_rails *rails, struct rkv_rail_slot *slot)
{
    unsigned taken = 1;
    for (unsigned i = 1; i < rails->count; i++)
        taken += rails->slots[i].device != NULL;
    if (taken >= rails->limit ||
        rkv_rdma_route((struct sockaddr *)&slot->address, rails->main->devices, &slot->device,
                       &slot->port, NULL) != RKV_OK)
        return false;
    bool own = slot->device != rails->main->device || slot->port != rails->main->id->port_num;
    for (const struct rkv_rail_slot *other = rails->slots; other < rails->slots + rails->count;
         other++)
        own &= other == slot || other->device != slot->device || other->port != slot->port;
    return own;
}

void rkv_rails_open_more(struct rkv_rails *rails, uint64_t now_ns)
{
    const struct rkv_session *session = rails->session;
    for (unsigned i = 0; i < rails->count; i++) {
        struct rkv_rail_slot *slot = &rails->slots[i];
        if (slot->rail.state != RKV_RAIL_CLOSED || now_ns < slot->retry_ns)
            continue;
        rkv_fill_closed_streams();
        if ((i > 0 && !find_own_port(rails, slot)) ||
            rkv_rail_open(&slot->rail, rails->main, (struct sockaddr *)&slot->address,
                          session->has_secret ? &session->secret : NULL, &session->welcome.geometry,
                          NULL) != RKV_OK)
            rkv_rails_drop(rails, i, true);
        slot->moved_ns = rkv_now_ns();
    }
}

/* When the rail is given up on if it has had no completion, or UINT64_MAX. */
static uint64_t silent_ns(const struct rkv_rails *rails, unsigned index)
{
    /* The first shares the connection's cable. */
    bool has_other_way = index > 0 || rkv_rails_usable(rails) > 1;
    const struct rkv_rail_slot *slot = &rails->slots[index];
    return has_other_way && rkv_rail_is_busy(&slot->rail) ? slot->moved_ns + SILENT_NS : UINT64_MAX;
}

bool rkv_rails_step(struct rkv_rails *rails, uint64_t now_ns, bool woken, uint64_t *wake_ns)
{
    bool any = false;
    for (unsigned i = 0; i < rails->count; i++) {
        struct rkv_rail_slot *slot = &rails->slots[i];
        struct rkv_rail *rail = &slot->rail;
        if (rail->state == RKV_RAIL_CLOSED)
            continue;
        bool looks =
            woken || (rail->state == RKV_RAIL_CONNECTING && now_ns > slot->looked_ns + LOOK_NS);
        bool moved = false;
        if (looks)
            slot->looked_ns = now_ns;
        enum rkv_status status = rkv_rail_progress(rail, looks, wake_ns, &moved, NULL);
        /* Work that was posted since the last step has been waiting only since about now. */
        if (moved || (rail->state == RKV_RAIL_READY && !slot->was_busy))
            slot->moved_ns = now_ns;
        slot->was_busy = rkv_rail_is_busy(rail);
        slot->has_worked |= rail->state == RKV_RAIL_READY;
        if (status != RKV_OK || now_ns > silent_ns(rails, i)) {
            rkv_rails_drop(rails, i, true);
            moved = true;
        } else if (wake_ns && rail->state == RKV_RAIL_READY) {
            *wake_ns = rkv_min(*wake_ns, silent_ns(rails, i));
        } else if (wake_ns) {
            bool awaited = now_ns < slot->moved_ns + PATIENCE_NS;
            *wake_ns =
                rkv_min(*wake_ns, awaited ? now_ns + AWAITED_NS : rail->connection.deadline_ns);
        }
        any |= moved;
    }
    return any;
}

bool rkv_rails_are_coming(const struct rkv_rails *rails, uint64_t now_ns)
{
    for (const struct rkv_rail_slot *slot = rails->slots; slot < rails->slots + rails->count;
         slot++)
        if (slot->rail.state != RKV_RAIL_CLOSED && slot->rail.state != RKV_RAIL_READY &&
            !slot->backoff_ns && now_ns < slot->moved_ns + PATIENCE_NS)
            return true;
    return false;
}

unsigned rkv_rails_usable(const struct rkv_rails *rails)
{
    unsigned usable = 0;
    for (unsigned i = 0; i < rails->count; i++) {
        const struct rkv_rail *rail = &rails->slots[i].rail;
        const struct rkv_open_device *device = rail->connection.device;
        if (rail->state == RKV_RAIL_READY && !device->incomplete && !device->failed)
            usable |= 1U << i;
    }
    return usable;
}

const struct sockaddr *rkv_rails_other_address(const struct rkv_rails *rails)
{
    for (unsigned i = 1; i < rails->count; i++)
        if (rails->slots[i].has_worked)
            return (const struct sockaddr *)&rails->slots[i].address;
    return NULL;
}
