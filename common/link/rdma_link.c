#include "common/link/rdma_link.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/util.h"

#define HEADER_BYTES ((uint32_t)sizeof(struct rkv_rdma_header))
#define SLOT_BYTES 256 /* a message up to this long is sent from its slot, inline if it may be */
#define LONE_READ_POLLS 128 /* a few microseconds, in which an adapter usually answers */

/* Slots and buffers come back only with a later signalled completion. Every half of the slots, and
 * this many buffers, one is asked for. So one is always on its way before either runs out. */
#define SIGNAL_BUFFERS (RKV_RDMA_SEND_BUFFERS / 3)

struct message {
    struct rkv_message_buffer *buffer; /* NULL for one without frames */
    uint32_t bytes;
};

/* Oldest first. The counts run on, as do all that index a ring here. */
struct message_queue {
    uint32_t added, taken;
    struct message messages[RKV_RDMA_RECEIVES];
};
_Static_assert(RKV_RDMA_SEND_BUFFERS <= RKV_RDMA_RECEIVES, "a queue holds either kind");

/* Each credit of the window is allowed, owed, or spent on a message that has arrived. */
struct inbox {
    struct rkv_receives *receives;
    uint32_t reserved; /* of those, for this link */
    struct message_queue arrived;
    uint32_t offset;       /* of the next frame in the oldest message */
    uint32_t peeked_bytes; /* of that frame, once it has been parsed */
    uint32_t window;
    uint32_t owed;    /* credits that the peer has yet to be given */
    uint32_t allowed; /* messages with frames that the peer may still send */
    bool changed;     /* since the last transmit() */
    bool heard, resting, peer_starved;
};

struct outbox {
    struct rkv_slice slots; /* SLOT_BYTES each */
    uint32_t slot_count, slot_mask;
    struct message_queue waiting; /* the newest still takes frames */
    uint32_t buffers;             /* waiting or held */
    uint32_t credits;
    uint32_t posted, completed;
    struct rkv_message_buffer *held[RKV_RDMA_SEND_SLOTS]; /* what each slot keeps busy */
    uint32_t unsignalled_slots, unsignalled_buffers;
    /* A client's. */
    bool starved;
    uint64_t sent_ns; /* 0 unless it may have more credits than a narrow window's */
};

struct reads {
    uint32_t queued, posted, completed, reaped;
    void *contexts[RKV_RDMA_READS_MAX];
    struct ibv_send_wr requests[RKV_RDMA_READS_MAX]; /* the chain being built */
    struct ibv_sge pieces[RKV_RDMA_READS_MAX];
};

struct rdma_link {
    struct rkv_link link;
    struct rkv_queue_pair *pair;
    struct rkv_region *region;
    struct rkv_rdma_counters *counters;
    struct rkv_buffer_pool *pool, own_pool;
    struct rkv_receives own_receives;
    uint32_t window_max; /* a server's credits, and the most that a client's can grow to */
    uint32_t message_bytes;
    struct inbox in;
    struct outbox out;
    struct reads *reads; /* NULL on a server */
    /* A peer that breaks a rule fails the link but leaves it unbroken, so it can be told why. */
    bool broken;
    enum rkv_status status;
    struct rkv_error failure;
};

static struct rdma_link *from_link(const struct rkv_link *link)
{
    return (struct rdma_link *)link;
}

static uint32_t queue_size(const struct message_queue *queue)
{
    return queue->added - queue->taken;
}

static struct message *queue_at(struct message_queue *queue, uint32_t number)
{
    return &queue->messages[number % RKV_COUNT(queue->messages)];
}

static bool is_client(const struct rdma_link *self)
{
    return self->reads != NULL;
}

/* A message without frames returns at least this many credits: half of a wide window, or all of a
 * narrow one. The peer posts a receive again before it spends them, so no more than two are ever
 * unread: the spare receives. */
static uint32_t credit_batch(uint32_t window)
{
    return (uint32_t)rkv_max((window + 1) / 2, RKV_RDMA_NARROW_WINDOW);
}

/* ---- Failure */

static void blame_peer(struct rdma_link *self, const struct rkv_error *error)
{
    if (self->status == RKV_OK)
        self->status = rkv_fail(&self->failure, RKV_PROTOCOL, "%s", error->text);
}

void rkv_rdma_link_fail(struct rkv_link *link, enum rkv_status status, const char *reason)
{
    struct rdma_link *self = from_link(link);
    self->broken = true;
    rkv_receives_release(self->in.receives, self->in.reserved);
    self->in.reserved = 0;
    if (self->status == RKV_OK)
        self->status = rkv_fail(&self->failure, status, "%s", reason);
}

enum rkv_status rkv_rdma_link_status(const struct rkv_link *link, struct rkv_error *error)
{
    const struct rdma_link *self = from_link(link);
    return self->status == RKV_OK ? RKV_OK
                                  : rkv_fail(error, self->status, "%s", self->failure.text);
}

static void fail_completion(struct rdma_link *self, const struct ibv_wc *completion)
{
    struct rkv_error error;
    enum rkv_status status;
    const char *cause = ibv_wc_status_str(completion->status);
    if (completion->status == IBV_WC_WR_FLUSH_ERR)
        status = rkv_fail(&error, RKV_UNAVAILABLE, "the RDMA connection was broken");
    else if (completion->status == IBV_WC_RETRY_EXC_ERR)
        status = rkv_fail(&error, RKV_UNAVAILABLE, "the peer stopped answering (%s)", cause);
    else if (rkv_work_kind(completion) <= RKV_WORK_SHARED_RECEIVE)
        status = rkv_fail(&error, RKV_PROTOCOL,
                          "a message could not be received (%s); the limit is %u bytes", cause,
                          self->message_bytes);
    else
        status = rkv_fail(&error, RKV_UNAVAILABLE, "an RDMA %s failed (%s)",
                          rkv_work_kind(completion) == RKV_WORK_READ ? "READ" : "send", cause);
    rkv_bump(&self->counters->completion_errors, completion->status != IBV_WC_WR_FLUSH_ERR);
    rkv_rdma_link_fail(&self->link, status, error.text);
}

static void post(struct rdma_link *self, struct ibv_send_wr *chain)
{
    struct rkv_error error;
    rkv_bump(&self->counters->doorbells, 1);
    if (rkv_queue_pair_send(self->pair, chain, &error) != RKV_OK)
        rkv_rdma_link_fail(&self->link, RKV_UNAVAILABLE, error.text);
}

/* ---- Receiving */

/* How many messages the peer may send before it has more credits than it has been promised. */
static uint32_t receives_needed(const struct rdma_link *self)
{
    const struct inbox *in = &self->in;
    uint32_t with_frames = in->allowed + in->owed;
    if (is_client(self))
        return with_frames + RKV_RDMA_SPARE_RECEIVES;
    if (in->resting)
        with_frames = (uint32_t)rkv_min(with_frames, RKV_RDMA_NARROW_WINDOW);
    return with_frames + (self->window_max - self->out.credits) / credit_batch(self->window_max);
}

static enum rkv_status reserve_receives(struct rdma_link *self, uint32_t count,
                                        struct rkv_error *error)
{
    struct inbox *in = &self->in;
    rkv_receives_release(in->receives, in->reserved);
    enum rkv_status status = rkv_receives_reserve(in->receives, count, error);
    in->reserved = status == RKV_OK ? count : 0;
    return status;
}

static void post_receives(struct rdma_link *self)
{
    struct rkv_error error;
    enum rkv_status status = reserve_receives(self, receives_needed(self), &error);
    if (status != RKV_OK)
        rkv_rdma_link_fail(&self->link, status, error.text);
}

/* Without the memory for it, the client makes do with the window that it has. */
static void widen(struct rdma_link *self)
{
    struct inbox *in = &self->in;
    uint32_t more = self->window_max - in->window;
    in->peer_starved = false;
    if (reserve_receives(self, receives_needed(self) + more, NULL) == RKV_OK) {
        in->window += more;
        in->owed += more;
    }
}

static enum rkv_status check_header(const struct rdma_link *self,
                                    const struct rkv_rdma_header *header, bool has_frames,
                                    struct rkv_error *error)
{
    const struct inbox *in = &self->in;
    bool may_ask = has_frames && !is_client(self);
    if (header->flags & ~(may_ask ? RKV_RDMA_STARVED : 0) ||
        header->given_up > (may_ask ? in->window - RKV_RDMA_NARROW_WINDOW : 0))
        return rkv_fail(error, RKV_PROTOCOL, "a message has a malformed header");
    if (header->credits > self->window_max - self->out.credits)
        return rkv_fail(error, RKV_PROTOCOL, "a message returns %u credits, but only %u are out",
                        header->credits, self->window_max - self->out.credits);
    uint32_t least = credit_batch(is_client(self) ? RKV_RDMA_NARROW_WINDOW : self->window_max);
    if (!has_frames && header->credits < least)
        return rkv_fail(error, RKV_PROTOCOL,
                        "a message without frames returns %u credits; the least is %u",
                        header->credits, least);
    if (has_frames && in->allowed <= header->given_up)
        return rkv_fail(error, RKV_PROTOCOL, "a message was sent without a credit");
    return RKV_OK;
}

/* Sets message->buffer to NULL if it keeps that. */
static enum rkv_status receive(struct rdma_link *self, const struct ibv_wc *completion,
                               struct message *message, struct rkv_error *error)
{
    struct inbox *in = &self->in;
    struct rkv_rdma_header header;
    in->heard = in->changed = true;
    rkv_bump(&self->counters->messages_in, 1);
    /* A WRITE with immediate data uses up a receive without filling it. */
    if (completion->opcode != IBV_WC_RECV)
        return rkv_fail(error, RKV_PROTOCOL, "a message came by something other than a SEND");
    if (message->bytes < HEADER_BYTES || message->bytes > self->message_bytes)
        return rkv_fail(error, RKV_PROTOCOL, "a message has %u bytes, not %u to %u", message->bytes,
                        HEADER_BYTES, self->message_bytes);
    memcpy(&header, message->buffer->memory, sizeof header);
    bool has_frames = message->bytes > HEADER_BYTES;
    enum rkv_status status = check_header(self, &header, has_frames, error);
    if (status != RKV_OK)
        return status;
    self->out.credits += header.credits;
    if (!has_frames)
        return RKV_OK;
    in->allowed -= 1U + header.given_up;
    in->window -= header.given_up;
    in->resting = false;
    in->peer_starved |= header.flags & RKV_RDMA_STARVED;
    *queue_at(&in->arrived, in->arrived.added++) = *message;
    message->buffer = NULL;
    return RKV_OK;
}

static void drop_messages(struct rdma_link *self, struct message_queue *queue)
{
    while (queue_size(queue) > 0)
        rkv_buffer_give(self->pool, queue_at(queue, queue->taken++)->buffer);
}

static enum rkv_status peek(struct rkv_link *link, struct rkv_frame *frame, struct rkv_error *error)
{
    struct rdma_link *self = from_link(link);
    struct inbox *in = &self->in;
    if (queue_size(&in->arrived) == 0)
        return self->status == RKV_OK ? RKV_NOT_FOUND : rkv_rdma_link_status(link, error);
    const struct message *message = queue_at(&in->arrived, in->arrived.taken);
    struct rkv_bytes rest = {message->buffer->memory + in->offset, message->bytes - in->offset};
    struct rkv_error malformed;
    if (rkv_frame_parse(rest, frame, &malformed) != RKV_OK) {
        drop_messages(self, &in->arrived);
        blame_peer(self, &malformed);
        return rkv_rdma_link_status(link, error);
    }
    in->peeked_bytes = frame->header.bytes;
    return RKV_OK;
}

static void consume(struct rkv_link *link)
{
    struct inbox *in = &from_link(link)->in;
    RKV_ASSERT(in->peeked_bytes > 0);
    const struct message *message = queue_at(&in->arrived, in->arrived.taken);
    in->offset += in->peeked_bytes;
    in->peeked_bytes = 0;
    if (in->offset < message->bytes)
        return;
    rkv_buffer_give(from_link(link)->pool, message->buffer);
    in->changed = true;
    in->owed++;
    in->arrived.taken++;
    in->offset = HEADER_BYTES;
}

/* ---- Sending */

static bool has_slot(const struct outbox *out)
{
    return out->posted - out->completed < out->slot_count;
}

static void ask_for_completion(struct rdma_link *self, struct ibv_send_wr *request)
{
    request->send_flags |= IBV_SEND_SIGNALED;
    self->out.unsignalled_slots = self->out.unsignalled_buffers = 0;
    rkv_bump(&self->counters->signalled_sends, 1);
}

/* Gives `request` the next slot, which holds `buffer` until a signalled completion covers it. */
static void take_slot(struct rdma_link *self, struct ibv_send_wr *request,
                      struct rkv_message_buffer *buffer)
{
    struct outbox *out = &self->out;
    out->held[out->posted++ % RKV_RDMA_SEND_SLOTS] = buffer;
    request->wr_id = rkv_work_id(RKV_WORK_SEND, out->posted);
    out->unsignalled_slots++;
    out->unsignalled_buffers += buffer != NULL;
    if (out->unsignalled_slots == out->slot_count / 2 || out->unsignalled_buffers == SIGNAL_BUFFERS)
        ask_for_completion(self, request);
}

static void prepare_send(struct rdma_link *self, struct message message,
                         struct rkv_rdma_header header, struct ibv_send_wr *request,
                         struct ibv_sge *piece)
{
    struct outbox *out = &self->out;
    uint8_t *bytes = out->slots.memory + (size_t)(out->posted & out->slot_mask) * SLOT_BYTES;
    uint32_t lkey = out->slots.lkey;
    /* Even an inline message stays untouched until it completes: MANA's provider does not copy it.
     */
    if (message.bytes > SLOT_BYTES) {
        bytes = message.buffer->memory;
        lkey = message.buffer->lkey;
    } else if (message.buffer) {
        memcpy(bytes, message.buffer->memory, message.bytes);
        rkv_buffer_give(self->pool, message.buffer);
        out->buffers--;
        message.buffer = NULL;
    }
    header.credits = self->in.owed;
    memcpy(bytes, &header, sizeof header);
    self->in.allowed += self->in.owed;
    self->in.owed = 0;

    *piece = (struct ibv_sge){(uintptr_t)bytes, message.bytes, lkey};
    *request = (struct ibv_send_wr){
        .next = request + 1, .sg_list = piece, .num_sge = 1, .opcode = IBV_WR_SEND};
    if (message.bytes <= self->pair->granted.max_inline_data) {
        request->send_flags = IBV_SEND_INLINE;
        rkv_bump(&self->counters->inline_sends, 1);
    }
    take_slot(self, request, message.buffer);
}

/* What a client says of its window, in the first of the messages that it is about to send. */
static struct rkv_rdma_header review_window(struct outbox *out)
{
    struct rkv_rdma_header header = {0};
    if (out->sent_ns) {
        uint64_t now_ns = rkv_now_ns();
        if (now_ns > out->sent_ns + RKV_RDMA_LAPSE_MS * RKV_NS_PER_MS)
            header.given_up =
                (uint16_t)(out->credits - rkv_min(out->credits, RKV_RDMA_NARROW_WINDOW));
        out->credits -= header.given_up;
        out->sent_ns = now_ns;
    }
    if (out->starved || queue_size(&out->waiting) > out->credits) {
        header.flags = RKV_RDMA_STARVED;
        out->sent_ns = rkv_now_ns();
    }
    out->starved = false;
    return header;
}

static void transmit(struct rdma_link *self)
{
    struct outbox *out = &self->out;
    self->in.changed = false;
    if (self->broken)
        return;
    if (self->in.peer_starved)
        widen(self);

    struct ibv_send_wr requests[RKV_RDMA_SEND_BUFFERS];
    struct ibv_sge pieces[RKV_RDMA_SEND_BUFFERS];
    uint32_t length = 0;
    for (; queue_size(&out->waiting) > 0 && out->credits > 0 && has_slot(out); length++) {
        struct rkv_rdma_header header =
            length == 0 && is_client(self) ? review_window(out) : (struct rkv_rdma_header){0};
        out->credits--;
        prepare_send(self, *queue_at(&out->waiting, out->waiting.taken++), header,
                     &requests[length], &pieces[length]);
    }
    out->starved |= queue_size(&out->waiting) > 0 && out->credits == 0;
    if (length == 0 && self->in.owed >= credit_batch(self->in.window) && has_slot(out)) {
        prepare_send(self, (struct message){NULL, HEADER_BYTES}, (struct rkv_rdma_header){0},
                     requests, pieces);
        length = 1;
    }
    /* Receives go first: the credits in these messages promise that they are posted. */
    post_receives(self);
    if (length == 0 || self->broken)
        return;
    /* An idle link must not sit on buffers that others could use. */
    if (out->unsignalled_buffers && self->pool != &self->own_pool)
        ask_for_completion(self, &requests[length - 1]);
    requests[length - 1].next = NULL;
    rkv_bump(&self->counters->messages_out, length);
    post(self, requests);
}

static struct rkv_message_buffer *take_buffer(struct rdma_link *self)
{
    struct rkv_message_buffer *buffer = NULL;
    struct rkv_error error;
    if (self->out.buffers == RKV_RDMA_SEND_BUFFERS)
        return NULL;
    enum rkv_status status = rkv_buffer_take(self->pool, &buffer, &error);
    /* With none of its own on the way back, waiting would not help. */
    if (status != RKV_OK && self->out.buffers == 0)
        rkv_rdma_link_fail(&self->link, status, error.text);
    self->out.buffers += status == RKV_OK;
    return buffer;
}

static void *append(struct rkv_link *link, size_t bytes)
{
    struct rdma_link *self = from_link(link);
    struct outbox *out = &self->out;
    RKV_ASSERT(bytes <= link->frame_bytes_max);
    struct message *message = queue_at(&out->waiting, out->waiting.added - 1);
    if (queue_size(&out->waiting) == 0 || message->bytes + bytes > self->message_bytes) {
        /* In a long stream, let the adapter work while the next messages are being filled. */
        if (queue_size(&out->waiting) >= SIGNAL_BUFFERS)
            transmit(self);
        struct rkv_message_buffer *buffer = take_buffer(self);
        if (!buffer)
            return NULL;
        message = queue_at(&out->waiting, out->waiting.added++);
        *message = (struct message){buffer, HEADER_BYTES};
    }
    uint8_t *frame = message->buffer->memory + message->bytes;
    message->bytes += (uint32_t)bytes;
    return frame;
}

static enum rkv_status flush(struct rkv_link *link, struct rkv_error *error)
{
    struct rdma_link *self = from_link(link);
    /* Every turn of a spin comes here. */
    if (self->in.changed || queue_size(&self->out.waiting) ||
        self->in.owed >= credit_batch(self->in.window))
        transmit(self);
    return rkv_rdma_link_status(link, error);
}

static bool backlogged(const struct rkv_link *link)
{
    return queue_size(&from_link(link)->out.waiting) > 0;
}

static void complete_sends(struct rdma_link *self, uint32_t number)
{
    struct outbox *out = &self->out;
    while (out->completed != number) {
        struct rkv_message_buffer *buffer = out->held[out->completed++ % RKV_RDMA_SEND_SLOTS];
        if (buffer)
            rkv_buffer_give(self->pool, buffer);
        out->buffers -= buffer != NULL;
    }
}

void rkv_rdma_link_rest(struct rkv_link *link)
{
    struct rdma_link *self = from_link(link);
    /* Only towards a shared queue is a message that finds no receive sent again. */
    self->in.resting = self->in.receives->shared != NULL;
    if (!self->broken)
        post_receives(self);
}

bool rkv_rdma_link_probe(struct rkv_link *link)
{
    struct rdma_link *self = from_link(link);
    /* On iWARP the connecting side sends first. With no slot, a signalled send is in flight. */
    if (self->broken || !self->in.heard || !has_slot(&self->out))
        return false;
    /* An empty WRITE needs no key, no receive and no credit. */
    struct ibv_send_wr request = {.opcode = IBV_WR_RDMA_WRITE};
    take_slot(self, &request, NULL);
    if (!request.send_flags)
        ask_for_completion(self, &request);
    post(self, &request);
    return true;
}

bool rkv_rdma_link_heard(const struct rkv_link *link)
{
    return from_link(link)->in.heard;
}

bool rkv_rdma_link_settled(const struct rkv_link *link)
{
    const struct rdma_link *self = from_link(link);
    return self->broken || self->out.completed == self->out.posted;
}

/* ---- READs */

bool rkv_rdma_link_read(struct rkv_link *link, const struct rkv_rdma_read *read)
{
    struct rdma_link *self = from_link(link);
    struct reads *reads = self->reads;
    if (reads->queued - reads->reaped == RKV_RDMA_READS_MAX)
        return false;
    uint32_t position = reads->queued - reads->posted;
    reads->contexts[reads->queued++ % RKV_RDMA_READS_MAX] = read->context;
    reads->pieces[position] = (struct ibv_sge){(uintptr_t)read->into, read->bytes, read->lkey};
    struct ibv_send_wr *request = &reads->requests[position];
    request->wr_id = rkv_work_id(RKV_WORK_READ, reads->queued);
    request->next = request + 1;
    request->sg_list = &reads->pieces[position];
    request->num_sge = 1;
    request->opcode = IBV_WR_RDMA_READ;
    request->send_flags = 0;
    request->wr.rdma.remote_addr = read->address;
    request->wr.rdma.rkey = read->rkey;
    return true;
}

enum rkv_status rkv_rdma_link_ring(struct rkv_link *link, struct rkv_error *error)
{
    struct rdma_link *self = from_link(link);
    struct reads *reads = self->reads;
    if (reads->queued != reads->posted && self->status == RKV_OK) {
        struct ibv_send_wr *last = &reads->requests[reads->queued - reads->posted - 1];
        last->next = NULL;
        last->send_flags = IBV_SEND_SIGNALED;
        reads->posted = reads->queued;
        post(self, reads->requests);
    }
    return rkv_rdma_link_status(link, error);
}

size_t rkv_rdma_link_reap(struct rkv_link *link, void **contexts, size_t capacity)
{
    struct reads *reads = from_link(link)->reads;
    size_t given = 0;
    while (given < capacity && reads->reaped != reads->completed)
        contexts[given++] = reads->contexts[reads->reaped++ % RKV_RDMA_READS_MAX];
    return given;
}

/* ---- The link as a whole */

static void complete_receive(struct rdma_link *self, const struct ibv_wc *completion)
{
    struct message message = {rkv_receives_take(self->in.receives, completion),
                              completion->byte_len};
    struct rkv_error error;
    if (completion->status == IBV_WC_SUCCESS && self->status == RKV_OK &&
        receive(self, completion, &message, &error) != RKV_OK)
        blame_peer(self, &error);
    if (message.buffer)
        rkv_buffer_give(self->pool, message.buffer);
}

void rkv_rdma_link_complete(struct rkv_link *link, const struct ibv_wc *completion)
{
    struct rdma_link *self = from_link(link);
    enum rkv_work kind = rkv_work_kind(completion);
    if (completion->status != IBV_WC_SUCCESS && !self->broken)
        fail_completion(self, completion);
    if (kind <= RKV_WORK_SHARED_RECEIVE)
        complete_receive(self, completion);
    else if (!self->broken && kind == RKV_WORK_READ)
        self->reads->completed = rkv_work_number(completion);
    else if (!self->broken)
        complete_sends(self, rkv_work_number(completion));
}

__attribute__((flatten)) bool rkv_rdma_link_read_alone(struct rkv_link *link, struct rkv_cq *cq,
                                                       const struct rkv_rdma_read *read)
{
    struct rdma_link *self = from_link(link);
    struct reads *reads = self->reads;
    RKV_ASSERT(reads->queued == reads->reaped && rkv_rdma_link_read(link, read));
    if (rkv_rdma_link_ring(link, NULL) != RKV_OK)
        return false;
    for (unsigned polls = 0; polls < LONE_READ_POLLS; polls++) {
        struct rkv_completions found;
        struct rkv_error error;
        if (rkv_cq_poll(cq, &found, &error) != RKV_OK)
            rkv_rdma_link_fail(link, RKV_UNAVAILABLE, error.text);
        for (unsigned i = 0; i < found.count; i++)
            rkv_rdma_link_complete(link, &found.entries[i]);
        if (self->status != RKV_OK)
            return false;
        if (reads->completed == reads->posted) {
            reads->reaped++;
            return true;
        }
    }
    return false;
}

static const struct rkv_link_ops ops = {peek, consume, append, flush, backlogged, NULL};

static enum rkv_status furnish(struct rdma_link *self, const struct rkv_rdma_link_options *options,
                               struct rkv_error *error)
{
    struct rkv_domain *domain = options->cq->channel->domain;
    struct outbox *out = &self->out;
    if (options->client && !(self->reads = calloc(1, sizeof *self->reads)))
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA link");
    out->slot_count = options->client ? RKV_RDMA_SEND_SLOTS : RKV_RDMA_SERVER_SEND_SLOTS;
    out->slot_mask = options->client ? RKV_RDMA_SEND_SLOTS - 1 : RKV_RDMA_SERVER_SEND_SLOTS;
    enum rkv_status status = rkv_region_allocate(domain, (size_t)(out->slot_mask + 1) * SLOT_BYTES,
                                                 RKV_REGION_MESSAGES, &self->region, error);
    if (status != RKV_OK)
        return status;
    out->slots = rkv_region_whole(self->region);
    struct rkv_queue_pair_options shape = {
        .sends = out->slot_count + (options->client ? RKV_RDMA_READS_MAX : 0),
        .receives = RKV_RDMA_RECEIVES,
        .shared = options->receives ? options->receives->shared : NULL,
        .inline_bytes = SLOT_BYTES,
        .remote_access = options->client ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ,
        .context = options->context,
    };
    status = rkv_queue_pair_open(options->cq, options->id, &shape, &self->pair, error);
    self->own_receives.pair = self->pair;
    if (status != RKV_OK)
        return status;
    return reserve_receives(self, options->client ? RKV_RDMA_RECEIVES : RKV_RDMA_NARROW_WINDOW,
                            error);
}

enum rkv_status rkv_rdma_link_open(const struct rkv_rdma_link_options *options,
                                   struct rkv_link **link, struct rkv_error *error)
{
    struct rdma_link *self = calloc(1, sizeof *self);
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA link");
    self->link.ops = &ops;
    self->counters = options->counters;
    self->in.offset = HEADER_BYTES;
    rkv_buffer_pool_init(&self->own_pool, options->cq->channel->domain, RKV_RDMA_LINK_BUFFERS);
    self->pool = options->pool ? options->pool : &self->own_pool;
    rkv_receives_init(&self->own_receives, self->pool);
    self->in.receives = options->receives ? options->receives : &self->own_receives;
    enum rkv_status status = furnish(self, options, error);
    if (status != RKV_OK) {
        rkv_rdma_link_close(&self->link);
        return status;
    }
    *link = &self->link;
    return RKV_OK;
}

void rkv_rdma_link_close(struct rkv_link *link)
{
    struct rdma_link *self = from_link(link);
    if (!self)
        return;
    rkv_queue_pair_close(self->pair);
    rkv_receives_release(self->in.receives, self->in.reserved);
    rkv_receives_close(&self->own_receives);
    complete_sends(self, self->out.posted);
    drop_messages(self, &self->out.waiting);
    drop_messages(self, &self->in.arrived);
    rkv_buffer_pool_close(&self->own_pool, false);
    rkv_region_close(self->region);
    free(self->reads);
    free(self);
}

void rkv_rdma_link_abandon(struct rkv_link *link)
{
    struct rdma_link *self = from_link(link);
    if (!self)
        return;
    rkv_queue_pair_abandon(self->pair);
    rkv_buffer_pool_close(&self->own_pool, true);
    rkv_region_abandon(self->region);
    free(self->reads);
    free(self);
}

struct rkv_queue_pair *rkv_rdma_link_pair(struct rkv_link *link)
{
    return from_link(link)->pair;
}

void rkv_rdma_link_agree(struct rkv_link *link, const struct rkv_rdma_terms *terms)
{
    struct rdma_link *self = from_link(link);
    self->window_max = terms->receives - (uint32_t)RKV_RDMA_SPARE_RECEIVES;
    self->in.allowed = self->in.window =
        is_client(self) ? self->window_max : RKV_RDMA_NARROW_WINDOW;
    self->out.credits = is_client(self) ? RKV_RDMA_NARROW_WINDOW : self->window_max;
    self->message_bytes = terms->message_bytes;
    link->frame_bytes_max = terms->message_bytes - HEADER_BYTES;
}
