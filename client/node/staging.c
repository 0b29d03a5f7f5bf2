#include "client/node/staging.h"

#include <stdlib.h>

#define GRANTS_MAX (RKV_RAILS_MAX * RKV_RAIL_RECEIVES)

struct staged_put {
    struct rkv_client_task *task;
    unsigned rails; /* a bit for each that the server may choose */
    uint32_t chunks, granted, posted;
    uint32_t last_sends[RKV_RAILS_MAX]; /* each rail's count, after its last chunk there */
    struct rkv_outgoing sent;
    bool confirmed; /* the server has the very bytes */
};

/* A stage's id is its place in the count of all that the connection has had. */
struct rkv_staging {
    uint32_t since_abort, oldest, next; /* ids */
    struct staged_put puts[RKV_STAGES_MAX];
    bool owes_abort;

    unsigned rails;                      /* that any of those may use, */
    uint32_t generations[RKV_RAILS_MAX]; /* as they were then */

    /* The rail of each chunk that has been asked for and not yet posted. */
    uint32_t grants_added, grants_taken;
    uint8_t grants[GRANTS_MAX];

    uint32_t rail_numbers[RKV_RAILS_MAX]; /* the data of the frame that is due */
};

static struct staged_put *put_at(const struct rkv_staging *staging, uint32_t id)
{
    return (struct staged_put *)&staging->puts[id % RKV_STAGES_MAX];
}

static bool is_mostly_registered(const struct rkv_devices *devices,
                                 const struct rkv_client_task *task)
{
    const struct rkv_bytes *piece = rkv_op_pieces(task->op);
    size_t registered = 0;
    for (size_t seen = 0; seen < task->value_bytes; seen += piece++->size)
        registered += rkv_devices_find(devices, *piece) < RKV_REGIONS_MAX ? piece->size : 0;
    return registered >= task->value_bytes / 2;
}

/* Whether the put goes by the rails. It waits for one that is connecting, but not for long. */
static bool suits(struct rkv_node *node, struct rkv_client_task *task, uint64_t now_ns)
{
    if (!node->rails || task->type != RKV_FRAME_PUT || task->value_bytes <= RKV_INLINE_BYTES_MAX ||
        task->way == RKV_PUT_IN_PIECES)
        return false;
    if (task->way == RKV_PUT_STAGED)
        return true;
    if (task->way == RKV_PUT_UNDECIDED)
        task->way = task->value_bytes <= node->session.welcome.value_bytes_max &&
                            is_mostly_registered(node->devices, task)
                        ? RKV_PUT_AWAITS_RAILS
                        : RKV_PUT_IN_PIECES;
    if (task->way == RKV_PUT_IN_PIECES)
        return false;
    rkv_rails_open_more(node->rails, now_ns);
    if (!node->staging)
        node->staging = calloc(1, sizeof *node->staging);
    if (node->staging &&
        (rkv_rails_usable(node->rails) || rkv_rails_are_coming(node->rails, now_ns)))
        return true;
    task->way = RKV_PUT_IN_PIECES;
    return false;
}

/* ---- Giving up */

static void give_up(struct rkv_node *node, bool may_be_granted)
{
    struct rkv_staging *staging = node->staging;
    for (; staging->oldest != staging->next; staging->oldest++) {
        struct staged_put *put = put_at(staging, staging->oldest);
        may_be_granted |= put->granted > 0;
        put->task->way = RKV_PUT_UNDECIDED;
    }
    /* The server has receives posted there, which nothing else can take back. */
    for (unsigned i = 0; may_be_granted && i < node->rails->count; i++)
        if (staging->rails & 1U << i &&
            node->rails->slots[i].rail.generation == staging->generations[i])
            rkv_rails_drop(node->rails, i, false);
    staging->rails = 0;
    staging->grants_taken = staging->grants_added;
    staging->since_abort = staging->next;
    staging->owes_abort = node->unfinished = true;
}

void rkv_staging_reset(struct rkv_node *node)
{
    if (node->staging && node->staging->oldest != node->staging->next)
        give_up(node, true);
}

void rkv_staging_leave(struct rkv_node *node, const struct rkv_buffer *region)
{
    const struct rkv_staging *staging = node->staging;
    bool reads = false;
    for (uint32_t id = staging ? staging->oldest : 0; staging && id != staging->next; id++) {
        const struct rkv_client_task *task = put_at(staging, id)->task;
        const struct rkv_bytes *piece = rkv_op_pieces(task->op);
        for (size_t seen = 0; seen < task->value_bytes; seen += piece++->size)
            reads |= rkv_region_overlaps(region, piece->data, piece->size);
    }
    if (reads)
        give_up(node, true);
}

void rkv_staging_close(struct rkv_node *node)
{
    free(node->staging);
    node->staging = NULL;
}

static bool has_lost_a_rail(const struct rkv_node *node)
{
    const struct rkv_staging *staging = node->staging;
    for (unsigned i = 0; i < node->rails->count; i++)
        if (staging->rails & 1U << i &&
            node->rails->slots[i].rail.generation != staging->generations[i])
            return true;
    return false;
}

/* ---- Frames */

/* The first write that is not staged, or NULL. */
static struct rkv_client_task *next_write(struct rkv_node *node)
{
    const struct rkv_staging *staging = node->staging;
    struct rkv_list *link = staging && staging->oldest != staging->next
                                ? put_at(staging, staging->next - 1)->task->order.next
                                : node->writes.next;
    return link == &node->writes ? NULL : RKV_CONTAINER(link, struct rkv_client_task, order);
}

bool rkv_staging_next_frame(struct rkv_node *node, bool may_begin, uint64_t now_ns,
                            struct rkv_frame *frame)
{
    if (node->staging && has_lost_a_rail(node))
        rkv_staging_reset(node);
    *frame = (struct rkv_frame){.header = {.type = RKV_FRAME_STAGE, .flags = RKV_FRAME_ABORT}};
    if (node->staging && node->staging->owes_abort)
        return true;
    struct rkv_client_task *task = may_begin ? next_write(node) : NULL;
    if (!task || task->probing || !suits(node, task, now_ns))
        return false;
    struct rkv_staging *staging = node->staging;
    RKV_ASSERT(staging);
    unsigned usable = rkv_rails_usable(node->rails), count = 0;
    if (!usable || staging->next - staging->oldest == RKV_STAGES_MAX)
        return false;
    for (unsigned i = 0; i < node->rails->count; i++)
        if (usable & 1U << i)
            staging->rail_numbers[count++] = rkv_rail_number(&node->rails->slots[i].rail);
    *frame = (struct rkv_frame){
        .header = {.type = RKV_FRAME_STAGE, .id = staging->next, .size = task->value_bytes},
        .key = task->op->key,
        .data = {staging->rail_numbers, count * sizeof *staging->rail_numbers}};
    return true;
}

void rkv_staging_frame_sent(struct rkv_node *node)
{
    struct rkv_staging *staging = node->staging;
    if (staging->owes_abort) {
        staging->owes_abort = false;
        return;
    }
    struct rkv_client_task *task = next_write(node);
    RKV_ASSERT(task);
    struct staged_put *put = put_at(staging, staging->next++);
    *put = (struct staged_put){.task = task,
                               .rails = rkv_rails_usable(node->rails),
                               .chunks = rkv_chunk_count(task->value_bytes),
                               .sent.cursor = {rkv_op_pieces(task->op), 0}};
    task->way = RKV_PUT_STAGED;
    staging->rails |= put->rails;
    for (unsigned i = 0; i < node->rails->count; i++) {
        const struct rkv_rail *rail = &node->rails->slots[i].rail;
        put->last_sends[i] = rail->sends_done;
        if (put->rails & 1U << i)
            staging->generations[i] = rail->generation;
    }
}

/* The rail that is at `place` in the frame's list, or RKV_RAILS_MAX. */
static unsigned rail_at(unsigned rails, unsigned place)
{
    unsigned index = 0;
    while (index < RKV_RAILS_MAX && (!(rails & 1U << index) || place-- > 0))
        index++;
    return index;
}

enum rkv_status rkv_staging_take_reply(struct rkv_node *node, const struct rkv_frame *frame,
                                       struct rkv_error *error)
{
    struct rkv_staging *staging = node->staging;
    uint32_t id = frame->header.id;
    if (!staging)
        return rkv_fail(error, RKV_PROTOCOL, "the server asks for a value that was not offered");
    if (id - staging->since_abort >= staging->next - staging->since_abort)
        return RKV_OK; /* it was given up meanwhile */
    bool is_live = id - staging->oldest < staging->next - staging->oldest;
    struct staged_put *put = put_at(staging, id);
    bool confirms = frame->header.status == RKV_OK && frame->data.size == 0;
    if (confirms && (!is_live || put->posted < put->chunks))
        return rkv_fail(error, RKV_PROTOCOL, "the server confirms a value that was not sent");
    if (confirms && (put->confirmed = frame->header.version == put->sent.digest))
        return RKV_OK;
    if (confirms || frame->header.status != RKV_OK) {
        /* In pieces, it gets the refusal again with its cause, or waits for room. And it is right
         * even if the caller's memory now has other pages than those that were registered. */
        struct rkv_client_task *refused =
            is_live && frame->header.status != RKV_TIMEOUT ? put->task : NULL;
        give_up(node, false);
        if (refused)
            refused->way = RKV_PUT_IN_PIECES;
        return RKV_OK;
    }
    const struct staged_put *before = put_at(staging, id - 1);
    if (!is_live || (id != staging->oldest && before->granted < before->chunks) ||
        frame->data.size > put->chunks - put->granted ||
        frame->data.size > GRANTS_MAX - (staging->grants_added - staging->grants_taken))
        return rkv_fail(error, RKV_PROTOCOL, "the server asks for chunks that are not due");
    for (size_t i = 0; i < frame->data.size; i++, put->granted++) {
        unsigned index = rail_at(put->rails, ((const uint8_t *)frame->data.data)[i]);
        if (index == RKV_RAILS_MAX)
            return rkv_fail(error, RKV_PROTOCOL, "the server asks for a chunk on no rail");
        staging->grants[staging->grants_added++ % GRANTS_MAX] = (uint8_t)index;
    }
    return RKV_OK;
}

/* ---- Chunks */

void rkv_staging_step(struct rkv_node *node)
{
    struct rkv_staging *staging = node->staging;
    if (has_lost_a_rail(node))
        rkv_staging_reset(node);
    for (uint32_t id = staging->oldest; staging->grants_taken != staging->grants_added;) {
        struct staged_put *put = put_at(staging, id);
        if (put->posted == put->chunks) {
            id++;
            continue;
        }
        unsigned index = staging->grants[staging->grants_taken % GRANTS_MAX];
        struct rkv_rail *rail = &node->rails->slots[index].rail;
        enum rkv_status status = rkv_rail_send(
            rail, &put->sent, rkv_chunk_bytes(put->task->value_bytes, put->posted), NULL);
        if (status == RKV_BUSY)
            return;
        if (status != RKV_OK) {
            struct rkv_client_task *task = put->task;
            rkv_rails_drop(node->rails, index, true);
            rkv_staging_reset(node);
            task->way = RKV_PUT_IN_PIECES;
            return;
        }
        put->last_sends[index] = rail->sends_posted;
        put->posted++;
        staging->grants_taken++;
        node->moved = true;
    }
}

bool rkv_staging_is_whole(const struct rkv_node *node)
{
    const struct rkv_staging *staging = node->staging;
    const struct staged_put *put = put_at(staging, staging->oldest);
    bool whole = staging->oldest != staging->next && put->confirmed && !has_lost_a_rail(node);
    for (unsigned i = 0; whole && i < node->rails->count; i++)
        whole = !(put->rails & 1U << i) ||
                (int32_t)(node->rails->slots[i].rail.sends_done - put->last_sends[i]) >= 0;
    return whole;
}

uint32_t rkv_staging_claim(struct rkv_node *node)
{
    struct rkv_staging *staging = node->staging;
    struct staged_put *put = put_at(staging, staging->oldest);
    node->stats.direct_sent_bytes += put->sent.direct_bytes;
    put->task->way = RKV_PUT_UNDECIDED; /* should it have to go again */
    if (staging->oldest + 1 == staging->next)
        staging->rails = 0;
    return staging->oldest++;
}
