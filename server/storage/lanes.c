#include "server/storage/lanes.h"

#include <errno.h>
#include <sys/eventfd.h>

#include "server/runtime/thread.h"

#define NO_TICKET UINT64_MAX

struct ticket_lane {
    RKV_APART pthread_mutex_t mutex; /* guards `queued`, and changes of `oldest_end` */
    struct rkv_list queued;
    pthread_cond_t advanced;
    _Atomic uint64_t oldest_end; /* no ticket that ends before it has yet to return */

    /* Held while tickets are called. No thread holds two lanes'. */
    pthread_mutex_t calling;
    struct rkv_list due; /* taken from `queued`, so that appends go on during the calls */
    struct rkv_ticket_place
        blocker; /* what the first of them has named, until it is called again */
    int signal_fd;
};

struct rkv_lanes {
    unsigned count;
    struct ticket_lane lane[];
};

/* Tickets up to `committed` are called with RKV_OK, and any later ones with the cause. */
struct ticket_outcome {
    uint64_t committed;
    const char *cause;
};

enum rkv_status rkv_lanes_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_lanes *lanes = disk->lanes =
        rkv_part_allocate(sizeof *lanes + disk->options.lanes * sizeof *lanes->lane, error);
    if (!lanes)
        return RKV_NO_RESOURCES;
    while (lanes->count < disk->options.lanes) {
        struct ticket_lane *lane = &lanes->lane[lanes->count++];
        rkv_mutex_init(&lane->mutex);
        rkv_mutex_init(&lane->calling);
        rkv_condition_init(&lane->advanced);
        rkv_list_init(&lane->queued);
        rkv_list_init(&lane->due);
        lane->oldest_end = NO_TICKET;
        lane->signal_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        if (lane->signal_fd < 0)
            return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create an eventfd");
    }
    return RKV_OK;
}

void rkv_lanes_close(struct rkv_lanes *lanes)
{
    for (unsigned i = 0; lanes && i < lanes->count; i++) {
        RKV_ASSERT(rkv_list_empty(&lanes->lane[i].queued) && rkv_list_empty(&lanes->lane[i].due));
        rkv_file_close(&lanes->lane[i].signal_fd);
    }
    free(lanes);
}

void rkv_lane_lock(struct rkv_lanes *lanes, unsigned lane)
{
    rkv_lock(&lanes->lane[lane].mutex);
}

void rkv_lane_unlock(struct rkv_lanes *lanes, unsigned lane)
{
    rkv_unlock(&lanes->lane[lane].mutex);
}

void rkv_lane_queue(struct rkv_lanes *lanes, struct rkv_ticket *ticket)
{
    struct ticket_lane *lane = &lanes->lane[ticket->lane];
    rkv_list_append(&lane->queued, &ticket->node);
    if (lane->oldest_end == NO_TICKET)
        lane->oldest_end = ticket->end;
}

static uint64_t first_end(const struct rkv_list *tickets)
{
    return rkv_list_empty(tickets) ? NO_TICKET
                                   : RKV_CONTAINER(tickets->next, struct rkv_ticket, node)->end;
}

/* Holding `calling`. Stops early at a ticket that must wait for another lane, and returns the place
 * that it waits for. Whichever thread comes next finds that in `blocker` too. */
static struct rkv_ticket_place call_due(const struct rkv_lanes *lanes, struct ticket_lane *lane,
                                        uint64_t end, const struct ticket_outcome *outcome)
{
    rkv_lock(&lane->mutex);
    while (first_end(&lane->queued) <= end)
        rkv_list_append(&lane->due, rkv_list_take(&lane->queued));
    rkv_unlock(&lane->mutex);

    struct rkv_ticket_place earlier = {0};
    while (first_end(&lane->due) <= end) {
        if (lane->blocker.end && lanes->lane[lane->blocker.lane].oldest_end <= lane->blocker.end) {
            earlier = lane->blocker;
            break;
        }
        struct rkv_ticket *ticket =
            RKV_CONTAINER(rkv_list_take(&lane->due), struct rkv_ticket, node);
        lane->blocker = ticket->end <= outcome->committed
                            ? ticket->committed(ticket, RKV_OK, "")
                            : ticket->committed(ticket, RKV_OUTCOME_UNKNOWN, outcome->cause);
        if (lane->blocker.end) {
            RKV_ASSERT(lane->blocker.lane < lanes->count);
            lane->blocker.end = rkv_min(lane->blocker.end, ticket->end - 1);
            rkv_list_append(lane->due.next, &ticket->node); /* back to the front */
        }
    }

    rkv_lock(&lane->mutex);
    lane->oldest_end = rkv_min(first_end(&lane->due), first_end(&lane->queued));
    rkv_wake_all(&lane->advanced);
    rkv_unlock(&lane->mutex);
    return earlier;
}

/* Each level of the recursion is at an earlier position, so no lane is in it twice. */
static void call_up_to(struct rkv_lanes *lanes, struct rkv_ticket_place place,
                       const struct ticket_outcome *outcome, bool may_wait)
{
    struct ticket_lane *lane = &lanes->lane[place.lane];
    while (lane->oldest_end <= place.end) {
        if (may_wait)
            rkv_lock(&lane->calling);
        else if (pthread_mutex_trylock(&lane->calling) != 0)
            return;
        struct rkv_ticket_place earlier = call_due(lanes, lane, place.end, outcome);
        rkv_unlock(&lane->calling);
        if (earlier.end)
            call_up_to(lanes, earlier, outcome, true);
    }
}

bool rkv_lane_poll(struct rkv_lanes *lanes, unsigned lane, uint64_t committed)
{
    if (lanes->lane[lane].oldest_end > committed)
        return false;
    call_up_to(lanes, (struct rkv_ticket_place){lane, committed},
               &(struct ticket_outcome){committed, ""}, false);
    return true;
}

void rkv_lanes_abandon(struct rkv_lanes *lanes, uint64_t committed, uint64_t end, const char *cause)
{
    for (unsigned i = 0; i < lanes->count; i++)
        call_up_to(lanes, (struct rkv_ticket_place){i, end},
                   &(struct ticket_outcome){committed, cause}, true);
}

void rkv_lanes_unconfirm(struct rkv_lanes *lanes, uint64_t committed, const char *cause)
{
    for (struct ticket_lane *lane = lanes->lane; lane < lanes->lane + lanes->count; lane++) {
        rkv_lock(&lane->mutex);
        RKV_LIST_EACH (node, &lane->queued) {
            struct rkv_ticket *ticket = RKV_CONTAINER(node, struct rkv_ticket, node);
            if (ticket->end > committed)
                ticket->unconfirmed = cause;
        }
        rkv_unlock(&lane->mutex);
    }
}

void rkv_lanes_await(struct rkv_lanes *lanes, uint64_t position)
{
    for (struct ticket_lane *lane = lanes->lane; lane < lanes->lane + lanes->count; lane++) {
        if (lane->oldest_end > position)
            continue;
        rkv_lock(&lane->mutex);
        while (lane->oldest_end <= position)
            rkv_wait(&lane->advanced, &lane->mutex);
        rkv_unlock(&lane->mutex);
    }
}

void rkv_lane_signal(const struct rkv_lanes *lanes, unsigned lane)
{
    RKV_ASSERT(eventfd_write(lanes->lane[lane].signal_fd, 1) == 0);
}

void rkv_lanes_signal_due(const struct rkv_lanes *lanes, uint64_t committed, unsigned own_lane)
{
    unsigned last = lanes->count - 1;
    for (unsigned i = 0; i <= last; i++) {
        bool served = i == own_lane || (i == last && own_lane == 0);
        if (served || lanes->lane[i].oldest_end > committed)
            continue;
        rkv_lane_signal(lanes, i);
        if (i == last)
            rkv_lane_signal(lanes, 0);
    }
}

int rkv_disk_descriptor(const struct rkv_disk *disk, unsigned lane)
{
    return disk->lanes->lane[lane].signal_fd;
}
