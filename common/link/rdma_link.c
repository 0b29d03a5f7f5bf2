#include "common/link/rdma_link.h"

#include <stdlib.h>

#include "common/base/util.h"
#include "common/verbs/region.h"

#define HEADER_BYTES ((uint32_t)sizeof(struct rkv_rdma_header))
#define INLINE_BYTES 256
#define NO_BUFFER UINT8_MAX
#define LONE_READ_POLLS 128 /* a few microseconds, in which an adapter usually answers */

/* Slots and buffers come back only with a later signalled completion. With these intervals, one is
 * always on its way before either runs out. */
#define SIGNAL_SLOTS (RKV_RDMA_SEND_SLOTS / 2)
#define SIGNAL_BUFFERS (RKV_RDMA_SEND_BUFFERS / 3)

/* The low bits of a wr_id: a kind, since a failed completion has no opcode, and a number. */
enum work {
    WORK_RECEIVE = 0 << 14, /* the buffer */
    WORK_SEND = 1 << 14,    /* how many sends have been posted, this one included */
    WORK_READ = 2 << 14,    /* the same for READs */
    WORK_KIND = 3 << 14,
    WORK_NUMBER = (1 << 14) - 1,
};

struct message {
    uint32_t bytes;
    uint8_t buffer;
};

/* Oldest first. The counts run on, as do all that index a ring here. */
struct message_queue {
    uint32_t added, taken;
    struct message messages[RKV_RDMA_RECEIVES];
};
_Static_assert(RKV_RDMA_SEND_BUFFERS <= RKV_RDMA_RECEIVES, "a queue holds either kind");

struct inbox {
    struct rkv_slice buffers;
    struct message_queue arrived;
    uint32_t offset;                  /* of the next frame in the oldest message */
    uint32_t peeked_bytes;            /* of that frame, once it has been parsed */
    uint8_t spent[RKV_RDMA_RECEIVES]; /* buffers to post again */
    uint32_t spent_count;
    uint32_t owed;    /* credits that the peer has yet to be given */
    uint32_t allowed; /* messages with frames that the peer may still send */
    bool heard;
};

struct outbox {
    struct rkv_slice buffers;
    struct rkv_slice headers;     /* one a slot, for messages without frames */
    struct message_queue waiting; /* the newest still takes frames */
    uint8_t idle[RKV_RDMA_SEND_BUFFERS];
    uint32_t idle_count;
    uint32_t credits;
    uint32_t posted, completed;
    uint8_t held[RKV_RDMA_SEND_SLOTS]; /* the buffer that each slot keeps busy */
    uint32_t unsignalled_slots, unsignalled_buffers;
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
    uint64_t tag;
    uint32_t window; /* credits in each direction */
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

static void count(_Atomic uint64_t *counter, uint64_t more)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + more,
                          memory_order_relaxed);
}

static uint32_t queue_size(const struct message_queue *queue)
{
    return queue->added - queue->taken;
}

static struct message *queue_at(struct message_queue *queue, uint32_t number)
{
    return &queue->messages[number % RKV_COUNT(queue->messages)];
}

static uint8_t *buffer_at(struct rkv_slice buffers, uint8_t buffer)
{
    return buffers.memory + (size_t)buffer * RKV_RDMA_MESSAGE_BYTES;
}

static uint64_t work_id(const struct rdma_link *self, enum work kind, uint32_t number)
{
    return self->tag << RKV_RDMA_TAG_SHIFT | (uint32_t)kind | (number & WORK_NUMBER);
}

/* A message without frames returns at least this many credits, half the window. The peer posts its
 * buffer again before it spends them, so no more than two are ever unread: the spare receives. */
static uint32_t credit_batch(const struct rdma_link *self)
{
    return (self->window + 1) / 2;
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
    else if ((completion->wr_id & WORK_KIND) == WORK_RECEIVE)
        status = rkv_fail(&error, RKV_PROTOCOL,
                          "a message could not be received (%s); the limit is %u bytes", cause,
                          self->message_bytes);
    else
        status = rkv_fail(&error, RKV_UNAVAILABLE, "an RDMA %s failed (%s)",
                          (completion->wr_id & WORK_KIND) == WORK_READ ? "READ" : "send", cause);
    count(&self->counters->completion_errors, completion->status != IBV_WC_WR_FLUSH_ERR);
    rkv_rdma_link_fail(&self->link, status, error.text);
}

static void post(struct rdma_link *self, struct ibv_send_wr *chain)
{
    struct rkv_error error;
    count(&self->counters->doorbells, 1);
    if (rkv_queue_pair_send(self->pair, chain, &error) != RKV_OK)
        rkv_rdma_link_fail(&self->link, RKV_UNAVAILABLE, error.text);
}

/* ---- Receiving */

static void post_receives(struct rdma_link *self)
{
    struct inbox *in = &self->in;
    struct ibv_recv_wr requests[RKV_RDMA_RECEIVES];
    struct ibv_sge pieces[RKV_RDMA_RECEIVES];
    if (in->spent_count == 0)
        return;
    for (uint32_t i = 0; i < in->spent_count; i++) {
        pieces[i] = (struct ibv_sge){(uintptr_t)buffer_at(in->buffers, in->spent[i]),
                                     RKV_RDMA_MESSAGE_BYTES, in->buffers.lkey};
        requests[i] = (struct ibv_recv_wr){
            .wr_id = work_id(self, WORK_RECEIVE, in->spent[i]),
            .next = i + 1 < in->spent_count ? &requests[i + 1] : NULL,
            .sg_list = &pieces[i],
            .num_sge = 1,
        };
    }
    in->spent_count = 0;
    struct rkv_error error;
    if (rkv_queue_pair_receive(self->pair, requests, &error) != RKV_OK)
        rkv_rdma_link_fail(&self->link, RKV_UNAVAILABLE, error.text);
}

static enum rkv_status receive(struct rdma_link *self, const struct ibv_wc *completion,
                               struct rkv_error *error)
{
    struct inbox *in = &self->in;
    struct message message = {completion->byte_len, (uint8_t)(completion->wr_id & WORK_NUMBER)};
    struct rkv_rdma_header header;
    in->heard = true;
    count(&self->counters->messages_in, 1);
    /* A WRITE with immediate data uses up a receive without filling it. */
    if (completion->opcode != IBV_WC_RECV)
        return rkv_fail(error, RKV_PROTOCOL, "a message came by something other than a SEND");
    if (message.bytes < HEADER_BYTES || message.bytes > self->message_bytes)
        return rkv_fail(error, RKV_PROTOCOL, "a message has %u bytes, not %u to %u", message.bytes,
                        HEADER_BYTES, self->message_bytes);
    memcpy(&header, buffer_at(in->buffers, message.buffer), sizeof header);
    if (header.reserved != 0)
        return rkv_fail(error, RKV_PROTOCOL, "a message has a malformed header");
    if (header.credits > self->window - self->out.credits)
        return rkv_fail(error, RKV_PROTOCOL, "a message returns %u credits, but only %u are out",
                        header.credits, self->window - self->out.credits);
    if (message.bytes == HEADER_BYTES) {
        if (header.credits < credit_batch(self))
            return rkv_fail(error, RKV_PROTOCOL,
                            "a message without frames returns %u credits; the least is %u",
                            header.credits, credit_batch(self));
        in->spent[in->spent_count++] = message.buffer;
    } else {
        if (in->allowed == 0)
            return rkv_fail(error, RKV_PROTOCOL, "a message was sent without a credit");
        in->allowed--;
        *queue_at(&in->arrived, in->arrived.added++) = message;
    }
    self->out.credits += header.credits;
    return RKV_OK;
}

static enum rkv_status peek(struct rkv_link *link, struct rkv_frame *frame, struct rkv_error *error)
{
    struct rdma_link *self = from_link(link);
    struct inbox *in = &self->in;
    if (queue_size(&in->arrived) == 0)
        return self->status == RKV_OK ? RKV_NOT_FOUND : rkv_rdma_link_status(link, error);
    const struct message *message = queue_at(&in->arrived, in->arrived.taken);
    struct rkv_bytes rest = {buffer_at(in->buffers, message->buffer) + in->offset,
                             message->bytes - in->offset};
    struct rkv_error malformed;
    if (rkv_frame_parse(rest, frame, &malformed) != RKV_OK) {
        in->arrived.taken = in->arrived.added;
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
    in->spent[in->spent_count++] = message->buffer;
    in->owed++;
    in->arrived.taken++;
    in->offset = HEADER_BYTES;
}

/* ---- Sending */

static bool has_slot(const struct outbox *out)
{
    return out->posted - out->completed < RKV_RDMA_SEND_SLOTS;
}

/* Gives `request` the next slot, which holds `buffer` until a signalled completion covers it. */
static void take_slot(struct rdma_link *self, struct ibv_send_wr *request, uint8_t buffer)
{
    struct outbox *out = &self->out;
    out->held[out->posted++ % RKV_RDMA_SEND_SLOTS] = buffer;
    request->wr_id = work_id(self, WORK_SEND, out->posted);
    out->unsignalled_slots++;
    out->unsignalled_buffers += buffer != NO_BUFFER;
    if (out->unsignalled_slots == SIGNAL_SLOTS || out->unsignalled_buffers == SIGNAL_BUFFERS)
        request->send_flags |= IBV_SEND_SIGNALED;
    if (request->send_flags & IBV_SEND_SIGNALED) {
        out->unsignalled_slots = out->unsignalled_buffers = 0;
        count(&self->counters->signalled_sends, 1);
    }
}

static void prepare_send(struct rdma_link *self, struct message message,
                         struct ibv_send_wr *request, struct ibv_sge *piece)
{
    struct outbox *out = &self->out;
    uint8_t *bytes =
        message.buffer == NO_BUFFER
            ? out->headers.memory + (size_t)(out->posted % RKV_RDMA_SEND_SLOTS) * HEADER_BYTES
            : buffer_at(out->buffers, message.buffer);
    struct rkv_rdma_header header = {.credits = self->in.owed};
    memcpy(bytes, &header, sizeof header);
    self->in.allowed += self->in.owed;
    self->in.owed = 0;

    *piece = (struct ibv_sge){(uintptr_t)bytes, message.bytes, out->buffers.lkey};
    *request = (struct ibv_send_wr){
        .next = request + 1, .sg_list = piece, .num_sge = 1, .opcode = IBV_WR_SEND};
    if (message.bytes <= self->pair->granted.max_inline_data) {
        request->send_flags = IBV_SEND_INLINE;
        count(&self->counters->inline_sends, 1);
        /* Posting copies it, and nothing is appended before then. */
        if (message.buffer != NO_BUFFER)
            out->idle[out->idle_count++] = message.buffer;
        message.buffer = NO_BUFFER;
    }
    take_slot(self, request, message.buffer);
}

static void transmit(struct rdma_link *self)
{
    struct outbox *out = &self->out;
    /* Receives go first: the credits below promise that they are posted. */
    if (!self->broken)
        post_receives(self);
    if (self->broken)
        return;

    struct ibv_send_wr requests[RKV_RDMA_SEND_BUFFERS];
    struct ibv_sge pieces[RKV_RDMA_SEND_BUFFERS];
    uint32_t length = 0;
    for (; queue_size(&out->waiting) > 0 && out->credits > 0 && has_slot(out); length++) {
        out->credits--;
        prepare_send(self, *queue_at(&out->waiting, out->waiting.taken++), &requests[length],
                     &pieces[length]);
    }
    if (length == 0 && self->in.owed >= credit_batch(self) && has_slot(out)) {
        prepare_send(self, (struct message){HEADER_BYTES, NO_BUFFER}, requests, pieces);
        length = 1;
    }
    if (length == 0)
        return;
    requests[length - 1].next = NULL;
    count(&self->counters->messages_out, length);
    post(self, requests);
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
        if (out->idle_count == 0)
            return NULL;
        message = queue_at(&out->waiting, out->waiting.added++);
        *message = (struct message){HEADER_BYTES, out->idle[--out->idle_count]};
    }
    uint8_t *frame = buffer_at(out->buffers, message->buffer) + message->bytes;
    message->bytes += (uint32_t)bytes;
    return frame;
}

static enum rkv_status flush(struct rkv_link *link, struct rkv_error *error)
{
    struct rdma_link *self = from_link(link);
    /* Every turn of a spin comes here. */
    if (self->in.spent_count || queue_size(&self->out.waiting) ||
        self->in.owed >= credit_batch(self))
        transmit(self);
    return rkv_rdma_link_status(link, error);
}

static bool backlogged(const struct rkv_link *link)
{
    return queue_size(&from_link(link)->out.waiting) > 0;
}

static void complete_sends(struct outbox *out, uint32_t number)
{
    for (uint32_t left = (number - out->completed) & WORK_NUMBER; left > 0; left--) {
        uint8_t buffer = out->held[out->completed++ % RKV_RDMA_SEND_SLOTS];
        if (buffer != NO_BUFFER)
            out->idle[out->idle_count++] = buffer;
    }
}

bool rkv_rdma_link_probe(struct rkv_link *link)
{
    struct rdma_link *self = from_link(link);
    /* On iWARP the connecting side sends first. With no slot, a signalled send is in flight. */
    if (self->broken || !self->in.heard || !has_slot(&self->out))
        return false;
    /* An empty WRITE needs no key, no receive and no credit. */
    struct ibv_send_wr request = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
    take_slot(self, &request, NO_BUFFER);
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
    request->wr_id = work_id(self, WORK_READ, reads->queued);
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

void rkv_rdma_link_complete(struct rkv_link *link, const struct ibv_wc *completion)
{
    struct rdma_link *self = from_link(link);
    uint32_t number = (uint32_t)(completion->wr_id & WORK_NUMBER);
    uint64_t kind = completion->wr_id & WORK_KIND;
    struct rkv_error error;
    if (self->broken)
        return;
    if (completion->status != IBV_WC_SUCCESS)
        fail_completion(self, completion);
    else if (kind == WORK_READ)
        self->reads->completed += (number - self->reads->completed) & WORK_NUMBER;
    else if (kind == WORK_SEND)
        complete_sends(&self->out, number);
    else if (self->status == RKV_OK && receive(self, completion, &error) != RKV_OK)
        blame_peer(self, &error);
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

static void lay_out(struct rdma_link *self)
{
    const size_t size = RKV_RDMA_MESSAGE_BYTES;
    RKV_ASSERT(rkv_region_carve(self->region, RKV_RDMA_RECEIVES * size, 64, &self->in.buffers));
    RKV_ASSERT(
        rkv_region_carve(self->region, RKV_RDMA_SEND_BUFFERS * size, 64, &self->out.buffers));
    RKV_ASSERT(rkv_region_carve(self->region, (size_t)RKV_RDMA_SEND_SLOTS * HEADER_BYTES, 64,
                                &self->out.headers));
    self->in.offset = HEADER_BYTES;
    for (uint8_t i = 0; i < RKV_RDMA_RECEIVES; i++)
        self->in.spent[self->in.spent_count++] = i;
    for (uint8_t i = 0; i < RKV_RDMA_SEND_BUFFERS; i++)
        self->out.idle[self->out.idle_count++] = i;
}

enum rkv_status rkv_rdma_link_open(const struct rkv_rdma_link_options *options,
                                   struct rkv_link **link, struct rkv_error *error)
{
    struct rdma_link *self = calloc(1, sizeof *self);
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA link");
    self->link.ops = &ops;
    self->tag = options->tag;
    self->counters = options->counters;

    enum rkv_status status;
    self->reads = options->client ? calloc(1, sizeof *self->reads) : NULL;
    if (options->client && !self->reads) {
        status = rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA link");
        goto close_link;
    }
    status = rkv_region_allocate(options->cq->channel->domain, RKV_RDMA_LINK_BYTES,
                                 RKV_REGION_MESSAGES, &self->region, error);
    if (status != RKV_OK)
        goto close_link;
    lay_out(self);
    struct rkv_queue_pair_options shape = {
        .sends = RKV_RDMA_SEND_SLOTS + (options->client ? RKV_RDMA_READS_MAX : 0),
        .receives = RKV_RDMA_RECEIVES,
        .inline_bytes = INLINE_BYTES,
        .remote_access = options->client ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ,
        .context = options->context,
    };
    status = rkv_queue_pair_open(options->cq, options->id, &shape, &self->pair, error);
    if (status != RKV_OK)
        goto close_link;
    post_receives(self);
    status = rkv_rdma_link_status(&self->link, error);
    if (status != RKV_OK)
        goto close_link;
    *link = &self->link;
    return RKV_OK;

close_link:
    rkv_rdma_link_close(&self->link);
    return status;
}

void rkv_rdma_link_close(struct rkv_link *link)
{
    struct rdma_link *self = from_link(link);
    if (!self)
        return;
    rkv_queue_pair_close(self->pair);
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
    self->window = terms->receives - (uint32_t)RKV_RDMA_SPARE_RECEIVES;
    self->in.allowed = self->out.credits = self->window;
    self->message_bytes = terms->message_bytes;
    link->frame_bytes_max = terms->message_bytes - HEADER_BYTES;
}
