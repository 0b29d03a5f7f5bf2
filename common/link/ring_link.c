#include "common/link/ring_link.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/list.h"
#include "common/base/util.h"

/* An entry is a uint64_t length, a frame of that length, and padding to a multiple of 8. It never
 * crosses the ring's end. A length of 0 says that the next entry is at the ring's start. */
#define PREFIX_BYTES 8U
#define HEADER_BYTES ((uint32_t)sizeof(struct rkv_frame_header))
#define FRAME_BYTES_MAX (RKV_RING_BYTES / 4 - PREFIX_BYTES)

/* An empty ring starts again from here on, so that light use touches few pages. */
#define REWIND_BYTES 16384U
/* Within a round, counts are shown in steps of these, so that the two ends work side by side. */
#define SHOW_WRITTEN_BYTES 1024U
#define SHOW_TAKEN_BYTES 16384U

#define FORESEEN_BYTES 4096U
#define COPY_BYTES_MIN ((size_t)1024)

enum wish {
    WISH_FRAMES = 1,
    WISH_ROOM = 2
};

/* What one end shows the other. The counts are of bytes, and wrap. */
struct board {
    _Alignas(128) _Atomic uint32_t written;
    _Atomic uint32_t core;
    _Atomic uint32_t busy_clients; /* on the server's board */
    _Alignas(128) _Atomic uint32_t taken;
    _Alignas(128) _Atomic uint32_t wishes; /* cleared by the other end as it wakes this one */
};

enum end {
    CLIENT,
    SERVER
};

struct shared {
    struct board boards[2];
    struct rkv_read_counts read_counts;
    _Alignas(64) struct rkv_recent_hits recent_hits;
    _Alignas(RKV_RING_CONTROL_BYTES) uint8_t rings[2][RKV_RING_BYTES]; /* by their writer */
};
_Static_assert(sizeof(struct board) == 384 && sizeof(struct shared) == RKV_RINGS_BYTES,
               "wire format");

struct ring_link {
    struct rkv_link link;
    struct shared *shared;
    struct board *mine, *theirs;
    const uint8_t *in;
    uint8_t *out;
    int socket;

    /* The true counts are these. The boards have only copies. */
    uint32_t written, written_shown, written_flushed, peer_taken;
    uint32_t taken, taken_shown, taken_flushed, peer_written;
    uint32_t peer_written_polled;
    uint32_t busy_clients_shown;
    uint32_t foreseen_frames; /* of those not yet consumed */
    uint32_t lacked_bytes;    /* the room that the last append() did not find, or 0 */
    bool armed, bell_due, hung_up;
    bool touched; /* the outgoing ring, past its first pages */

    struct rkv_frame frame; /* kept from peek() to consume(), whatever the peer rewrites */
    uint32_t entry_bytes;   /* its entry's, or 0 */
    uint8_t *copy;
    size_t copy_capacity;
    enum rkv_status failure;
    struct rkv_error why;
};

static struct ring_link *ring_of(struct rkv_link *link)
{
    return RKV_CONTAINER(link, struct ring_link, link);
}

static uint32_t entry_bytes_for(uint64_t frame_bytes)
{
    return (uint32_t)(PREFIX_BYTES + rkv_round_up(frame_bytes, 8));
}

static uint64_t length_at(const struct ring_link *self, uint32_t count)
{
    return *(const volatile uint64_t *)(const void *)(self->in + count % RKV_RING_BYTES);
}

/* ---- Taking frames */

static bool grow_copy(struct ring_link *self, size_t bytes)
{
    size_t capacity = COPY_BYTES_MIN;
    while (capacity < bytes)
        capacity *= 2;
    free(self->copy);
    self->copy = malloc(capacity);
    self->copy_capacity = self->copy ? capacity : 0;
    return self->copy;
}

/* Only the copy is parsed. A piece's data is never parsed, so it stays where it is. */
static enum rkv_status copy_frame(struct ring_link *self, const uint8_t *shared, uint32_t bytes)
{
    struct rkv_frame_header *header = &self->frame.header;
    memcpy(header, shared, HEADER_BYTES);
    atomic_signal_fence(memory_order_seq_cst); /* or the compiler might read the ring again */
    if (header->bytes != bytes || header->key_bytes > bytes - HEADER_BYTES)
        return rkv_fail(&self->why, RKV_PROTOCOL, "a frame of %u bytes claims %u, and a key of %u",
                        bytes, header->bytes, header->key_bytes);
    const uint8_t *body = shared + HEADER_BYTES;
    size_t body_bytes = bytes - HEADER_BYTES;
    if (body_bytes && (header->type != RKV_FRAME_PIECE || header->key_bytes)) {
        if (body_bytes > self->copy_capacity && !grow_copy(self, body_bytes))
            return rkv_fail(&self->why, RKV_NO_RESOURCES, "no memory for a frame");
        body = memcpy(self->copy, body, body_bytes);
    }
    self->frame.key = (struct rkv_bytes){body, header->key_bytes};
    self->frame.data = (struct rkv_bytes){body + header->key_bytes, body_bytes - header->key_bytes};
    return RKV_OK;
}

static enum rkv_status take_entry(struct ring_link *self)
{
    for (;;) {
        if (self->taken == self->peer_written)
            self->peer_written_polled = self->peer_written =
                atomic_load_explicit(&self->theirs->written, memory_order_acquire);
        uint32_t ready = self->peer_written - self->taken;
        if (ready == 0)
            return self->hung_up
                       ? rkv_fail(&self->why, RKV_UNAVAILABLE, "the peer closed the connection")
                       : RKV_NOT_FOUND;
        uint32_t at = self->taken % RKV_RING_BYTES, to_end = RKV_RING_BYTES - at;
        uint64_t bytes = length_at(self, at);
        if (bytes && (bytes < HEADER_BYTES || bytes > self->link.frame_bytes_max))
            return rkv_fail(&self->why, RKV_PROTOCOL,
                            "a frame claims %llu bytes; the limits are %u to %u",
                            (unsigned long long)bytes, HEADER_BYTES, self->link.frame_bytes_max);
        uint32_t entry_bytes = bytes ? entry_bytes_for(bytes) : to_end;
        if (ready > RKV_RING_BYTES || entry_bytes > rkv_min(ready, to_end) || (!bytes && !at))
            return rkv_fail(&self->why, RKV_PROTOCOL, "the ring's count and entries disagree");
        if (bytes) {
            enum rkv_status status =
                copy_frame(self, self->in + at + PREFIX_BYTES, (uint32_t)bytes);
            self->entry_bytes = status == RKV_OK ? entry_bytes : 0;
            return status;
        }
        self->taken += entry_bytes;
    }
}

static enum rkv_status peek(struct rkv_link *link, struct rkv_frame *frame, struct rkv_error *error)
{
    struct ring_link *self = ring_of(link);
    if (!self->entry_bytes) {
        enum rkv_status status = self->failure ? self->failure : take_entry(self);
        if (status == RKV_NOT_FOUND)
            return status;
        self->failure = status;
        if (status != RKV_OK)
            return rkv_fail(error, status, "%s", self->why.text);
    }
    *frame = self->frame;
    return RKV_OK;
}

static void show_taken(struct ring_link *self)
{
    self->taken_shown = self->taken;
    atomic_store_explicit(&self->mine->taken, self->taken, memory_order_release);
}

static void consume(struct rkv_link *link)
{
    struct ring_link *self = ring_of(link);
    self->taken += self->entry_bytes;
    self->entry_bytes = 0;
    self->foreseen_frames -= self->foreseen_frames > 0;
    if (self->taken - self->taken_shown >= SHOW_TAKEN_BYTES)
        show_taken(self);
}

static size_t foresee(struct rkv_link *link, struct rkv_bytes *keys, size_t capacity)
{
    struct ring_link *self = ring_of(link);
    if (self->foreseen_frames)
        return 0;
    uint32_t ready =
        atomic_load_explicit(&self->theirs->written, memory_order_acquire) - self->taken;
    uint32_t at = self->taken % RKV_RING_BYTES,
             end = (uint32_t)rkv_min((uint64_t)at + ready, RKV_RING_BYTES);
    /* They are in the peer's cache, and each length below would wait for the one before. */
    for (uint32_t line = at; line < rkv_min(end, at + FORESEEN_BYTES); line += 64)
        __builtin_prefetch(self->in + line);
    size_t count = 0;
    while (count < capacity && at + PREFIX_BYTES + HEADER_BYTES <= end) {
        const volatile struct rkv_frame_header *header =
            (const void *)(self->in + at + PREFIX_BYTES);
        uint64_t bytes = length_at(self, at);
        uint32_t key_bytes = header->key_bytes;
        if (bytes < HEADER_BYTES + key_bytes || bytes > end - at - PREFIX_BYTES)
            break;
        keys[count++] = (struct rkv_bytes){self->in + at + PREFIX_BYTES + HEADER_BYTES, key_bytes};
        at += entry_bytes_for(bytes);
    }
    self->foreseen_frames = (uint32_t)count;
    return count;
}

/* ---- Adding frames */

/* A peer that lies about its count finds no room made for it, or loses its own frames. */
static uint32_t room_at(const struct ring_link *self, uint32_t peer_taken)
{
    return RKV_RING_BYTES - (uint32_t)rkv_min(self->written - peer_taken, RKV_RING_BYTES);
}

static uint32_t measure_room(struct ring_link *self)
{
    self->peer_taken = atomic_load_explicit(&self->theirs->taken, memory_order_acquire);
    return room_at(self, self->peer_taken);
}

static void show_written(struct ring_link *self)
{
    self->written_shown = self->written;
    atomic_store_explicit(&self->mine->written, self->written, memory_order_release);
}

static uint8_t *put_length(struct ring_link *self, uint64_t length, uint32_t entry_bytes)
{
    uint8_t *entry = self->out + self->written % RKV_RING_BYTES;
    memcpy(entry, &length, PREFIX_BYTES);
    self->written += entry_bytes;
    return entry + PREFIX_BYTES;
}

static void *append(struct rkv_link *link, size_t bytes)
{
    struct ring_link *self = ring_of(link);
    RKV_ASSERT(bytes >= HEADER_BYTES && bytes <= link->frame_bytes_max);
    bool first = self->written == self->written_flushed;
    if (self->written - self->written_shown >= SHOW_WRITTEN_BYTES)
        show_written(self);
    uint32_t at = self->written % RKV_RING_BYTES, to_end = RKV_RING_BYTES - at;
    uint32_t entry_bytes = entry_bytes_for(bytes);
    bool rewinds = entry_bytes > to_end || (first && at >= REWIND_BYTES && entry_bytes <= at &&
                                            measure_room(self) == RKV_RING_BYTES);
    uint32_t needed = entry_bytes + (rewinds ? to_end : 0);
    if (room_at(self, self->peer_taken) < needed && measure_room(self) < needed) {
        self->lacked_bytes = needed;
        return NULL;
    }
    self->lacked_bytes = 0;
    self->touched |= at + entry_bytes > 2 * REWIND_BYTES;
    if (rewinds)
        put_length(self, 0, to_end);
    return put_length(self, bytes, entry_bytes);
}

static bool backlogged(const struct rkv_link *link)
{
    const struct ring_link *self = (const struct ring_link *)link;
    return self->lacked_bytes && room_at(self, self->theirs->taken) < self->lacked_bytes;
}

/* ---- Waking. Each end stores (its counts, or its wishes), fences, and loads the other's. So
 * either the sleeper sees the news, or its peer sees the wish. */

static void ring_bell(struct ring_link *self)
{
    ssize_t sent;
    while ((sent = send(self->socket, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT)) < 0 && errno == EINTR)
        continue;
    /* A full socket is readable already. After any other failure, the peer might sleep for good. */
    self->hung_up |= sent < 0 && errno != EAGAIN;
}

static enum rkv_status flush(struct rkv_link *link, struct rkv_error *error)
{
    struct ring_link *self = ring_of(link);
    unsigned news = (self->written != self->written_flushed ? WISH_FRAMES : 0) |
                    (self->taken != self->taken_flushed ? WISH_ROOM : 0);
    if (news & WISH_FRAMES) {
        atomic_store_explicit(&self->mine->core, (uint32_t)sched_getcpu(), memory_order_relaxed);
        show_written(self);
    }
    if (news) {
        show_taken(self);
        self->written_flushed = self->written;
        self->taken_flushed = self->taken;
        atomic_thread_fence(memory_order_seq_cst);
        if (self->theirs->wishes & news && atomic_exchange(&self->theirs->wishes, 0))
            ring_bell(self);
    }
    return self->hung_up ? rkv_fail(error, RKV_UNAVAILABLE, "the peer closed the connection")
                         : RKV_OK;
}

bool rkv_ring_link_poll(struct rkv_link *link)
{
    struct ring_link *self = ring_of(link);
    uint32_t written = atomic_load_explicit(&self->theirs->written, memory_order_relaxed);
    bool news = written != self->peer_written_polled;
    self->peer_written_polled = written;
    if (self->lacked_bytes && measure_room(self) >= self->lacked_bytes) {
        self->lacked_bytes = 0;
        return true;
    }
    return news;
}

void rkv_ring_link_readable(struct rkv_link *link, bool hung_up)
{
    struct ring_link *self = ring_of(link);
    rkv_ring_link_disarm(link);
    /* One read: only a peer that rings unasked leaves more, and it harms its own wake-ups. */
    char bells[256];
    ssize_t got = recv(self->socket, bells, sizeof bells, MSG_DONTWAIT);
    self->bell_due &= got <= 0;
    self->hung_up |= hung_up || got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
}

void rkv_ring_link_disarm(struct rkv_link *link)
{
    struct ring_link *self = ring_of(link);
    if (self->armed)
        self->bell_due |= !atomic_exchange(&self->mine->wishes, 0);
    self->armed = false;
}

bool rkv_ring_link_arm(struct rkv_link *link)
{
    struct ring_link *self = ring_of(link);
    rkv_ring_link_disarm(link);
    /* A wake-up for news that was seen without it would end this sleep for nothing. */
    if (self->bell_due)
        rkv_ring_link_readable(link, false);
    self->bell_due = false;
    self->armed = true;
    atomic_store_explicit(&self->mine->wishes, WISH_FRAMES | (self->lacked_bytes ? WISH_ROOM : 0),
                          memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    return rkv_ring_link_poll(link);
}

bool rkv_ring_link_shares_core(struct rkv_link *link)
{
    return atomic_load_explicit(&ring_of(link)->theirs->core, memory_order_relaxed) ==
           (uint32_t)sched_getcpu();
}

void rkv_ring_link_show_busy_clients(struct rkv_link *link, uint32_t count)
{
    /* The peer is watching this cache line, so an unchanged count is not stored again. */
    struct ring_link *self = ring_of(link);
    if (count != self->busy_clients_shown)
        atomic_store_explicit(&self->mine->busy_clients, count, memory_order_relaxed);
    self->busy_clients_shown = count;
}

uint32_t rkv_ring_link_busy_clients(struct rkv_link *link)
{
    return atomic_load_explicit(&ring_of(link)->theirs->busy_clients, memory_order_relaxed);
}

struct rkv_read_counts *rkv_ring_link_read_counts(struct rkv_link *link)
{
    return &ring_of(link)->shared->read_counts;
}

struct rkv_recent_hits *rkv_ring_link_recent_hits(struct rkv_link *link)
{
    return &ring_of(link)->shared->recent_hits;
}

/* ---- Making and ending */

void rkv_ring_link_trim(struct rkv_link *link)
{
    struct ring_link *self = ring_of(link);
    if (!self->entry_bytes) {
        free(self->copy);
        self->copy = NULL;
        self->copy_capacity = 0;
    }
    /* Only a ring's writer can know that it stays empty. Where pages are over 4 KiB this fails. */
    if (self->touched && measure_room(self) == RKV_RING_BYTES) {
        (void)madvise(self->out, RKV_RING_BYTES, MADV_REMOVE);
        self->touched = false;
    }
}

static enum rkv_status open_end(enum end end, int socket, int memory_fd, struct rkv_link **link,
                                struct rkv_error *error)
{
    static const struct rkv_link_ops ops = {.peek = peek,
                                            .consume = consume,
                                            .append = append,
                                            .flush = flush,
                                            .backlogged = backlogged,
                                            .foresee = foresee};
    struct shared *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
    if (shared == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map the connection's rings");
    struct ring_link *self = malloc(sizeof *self);
    if (!self) {
        munmap(shared, sizeof *shared);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a connection");
    }
    enum end other = end == SERVER ? CLIENT : SERVER;
    *self = (struct ring_link){
        .link = {.ops = &ops, .frame_bytes_max = FRAME_BYTES_MAX},
        .shared = shared,
        .mine = &shared->boards[end],
        .theirs = &shared->boards[other],
        .in = shared->rings[other],
        .out = shared->rings[end],
        .socket = socket,
    };
    *link = &self->link;
    return RKV_OK;
}

enum rkv_status rkv_ring_link_create(int socket, int *memory_fd, struct rkv_link **link,
                                     struct rkv_error *error)
{
    int fd = memfd_create("rdmakv-rings", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create the connection's rings");
    /* A client that could shrink the file could kill the server with SIGBUS. */
    enum rkv_status status =
        ftruncate(fd, RKV_RINGS_BYTES) ||
                fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
            ? rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "size the connection's rings")
            : open_end(SERVER, socket, fd, link, error);
    if (status == RKV_OK)
        *memory_fd = fd;
    else
        close(fd);
    return status;
}

enum rkv_status rkv_ring_link_join(int socket, int memory_fd, struct rkv_link **link,
                                   struct rkv_error *error)
{
    return open_end(CLIENT, socket, memory_fd, link, error);
}

void rkv_ring_link_close(struct rkv_link *link)
{
    if (!link)
        return;
    struct ring_link *self = ring_of(link);
    munmap(self->shared, sizeof *self->shared);
    free(self->copy);
    free(self);
}
