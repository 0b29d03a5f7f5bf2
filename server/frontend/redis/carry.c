#include "server/frontend/redis/carry.h"

#include <fcntl.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "server/frontend/redis/dispatch.h"
#include "server/frontend/redis/turn.h"

/* Of all clients' requests and replies together. They are copied while no one is served. */
#define CARRIED_BYTES_MAX (256 * RKV_MIB)

enum client_flag {
    SAVED_RESP3 = 1 << 0,
    SAVED_BEGUN = 1 << 1,
    SAVED_LEAVING = 1 << 2,
    SAVED_IN_MULTI = 1 << 3,
    SAVED_MULTI_FAILED = 1 << 4,
    SAVED_WATCHING = 1 << 5,
    SAVED_MAY_READ = 1 << 6,
    SAVED_MAY_WRITE = 1 << 7,
    SAVED_NEEDED_NO_SECRET = 1 << 8,
    SAVED_KNOWS_SLOTS = 1 << 9,
    SAVED_MET_PRIMARY = 1 << 10,
    SAVED_ALLOWS_STALE = 1 << 11,
};

#define DATABASE_SHIFT 32 /* within the flags */

/* A record is this, and then the labels, the queued commands, the input and the output. A command
 * is a uint64_t count of words, and then each word after its uint64_t length. */
struct saved_client {
    uint64_t bytes; /* of the whole record */
    uint64_t id, opened_ms, flags;
    uint64_t label_bytes[RKV_LABELS], queue_bytes, input_bytes, output_bytes;
    char address[64];
};
_Static_assert(sizeof(struct saved_client) == 144, "image format");

/* ---- Saving */

static void append(struct rkv_image *image, const void *bytes, size_t count)
{
    rkv_image_append(image, RKV_RESP_CLIENTS_SECTION, bytes, count);
}

static uint64_t queue_bytes(const struct rkv_command_queue *queue)
{
    uint64_t bytes = 0;
    for (const struct rkv_queued *queued = queue->first; queued; queued = queued->next) {
        bytes += (queued->count + 1) * sizeof(uint64_t);
        for (size_t i = 0; i < queued->count; i++)
            bytes += queued->words[i].size;
    }
    return bytes;
}

static void save_queue(struct rkv_image *image, const struct rkv_command_queue *queue)
{
    for (const struct rkv_queued *queued = queue->first; queued; queued = queued->next) {
        append(image, &(uint64_t){queued->count}, sizeof(uint64_t));
        for (size_t i = 0; i < queued->count; i++) {
            append(image, &(uint64_t){queued->words[i].size}, sizeof(uint64_t));
            append(image, queued->words[i].data, queued->words[i].size);
        }
    }
}

/* Empties it. */
static void save_output(struct rkv_image *image, struct rkv_output *out)
{
    for (struct iovec piece; rkv_output_gather(out, &piece, 1);) {
        append(image, piece.iov_base, piece.iov_len);
        rkv_output_consume(out, piece.iov_len);
    }
}

/* What has arrived of a long value, which is in the arena and no longer in the input. */
static uint64_t uploaded_bytes(const struct rkv_input *in)
{
    return in->upload ? in->upload->upload_bytes - in->upload_bytes_left : 0;
}

/* Where in the command that value was taken out: after its length's line. */
static size_t upload_offset(const struct rkv_input *in)
{
    struct rkv_parser before = in->parser;
    if (before.done == before.omitted)
        return before.position;
    struct rkv_bytes words[4];
    RKV_ASSERT(before.omitted < RKV_COUNT(words));
    before.done = before.omitted + 1;
    rkv_parser_split(&before, in->data + in->start, words);
    return (size_t)((const uint8_t *)words[before.omitted].data - (in->data + in->start));
}

static void save_input(struct rkv_image *image, struct rkv_input *in)
{
    uint64_t uploaded = uploaded_bytes(in);
    size_t split = in->start + (uploaded ? upload_offset(in) : 0);
    if (split > in->start)
        append(image, in->data + in->start, split - in->start);
    for (uint64_t at = 0; at < uploaded;) {
        struct rkv_bytes run = rkv_pin_bytes_at(in->upload->transaction.request.pin, at);
        run.size = rkv_min(run.size, uploaded - at);
        append(image, run.data, run.size);
        at += run.size;
    }
    if (in->end > split)
        append(image, in->data + split, in->end - split);
    save_output(image, &in->ahead);
}

static uint64_t flags_of(const struct rkv_resp_client *client)
{
    const struct rkv_watched_keys *watched = &client->multi.watched;
    return (client->resp3 ? SAVED_RESP3 : 0U) | (client->in.begun ? SAVED_BEGUN : 0U) |
           (client->leaving ? SAVED_LEAVING : 0U) | (client->in_multi ? SAVED_IN_MULTI : 0U) |
           (client->knows_slots ? SAVED_KNOWS_SLOTS : 0U) |
           (client->allows_stale ? SAVED_ALLOWS_STALE : 0U) |
           (client->met_primary ? SAVED_MET_PRIMARY : 0U) |
           (client->multi_failed ? SAVED_MULTI_FAILED : 0U) |
           (watched->count || watched->lost ? SAVED_WATCHING : 0U) |
           (client->access == RKV_ACCESS_READ ? SAVED_MAY_READ : 0U) |
           (client->access == RKV_ACCESS_WRITE ? SAVED_MAY_WRITE : 0U) |
           (rkv_first_access(client->base.service) != RKV_ACCESS_NONE ? SAVED_NEEDED_NO_SECRET
                                                                      : 0U);
}

static struct saved_client describe(const struct rkv_resp_client *client)
{
    const struct rkv_input *in = &client->in;
    struct saved_client saved = {
        .id = client->id,
        .opened_ms = client->opened_ms,
        .flags = flags_of(client) | (uint64_t)client->database << DATABASE_SHIFT,
        .queue_bytes = queue_bytes(&client->multi),
        .input_bytes = in->end - in->start + uploaded_bytes(in) + in->ahead.bytes,
        .output_bytes = client->out.bytes,
    };
    saved.bytes = sizeof saved + saved.queue_bytes + saved.input_bytes + saved.output_bytes;
    for (int i = 0; i < RKV_LABELS; i++) {
        saved.label_bytes[i] = client->labels[i] ? strlen(client->labels[i]) : 0;
        saved.bytes += saved.label_bytes[i];
    }
    memcpy(saved.address, client->address, sizeof saved.address);
    return saved;
}

/* Whether some of its input has been thrown away, so that no one else could run the rest. */
static bool has_lost_input(const struct rkv_input *in)
{
    return in->refusal || (uploaded_bytes(in) && !in->upload->transaction.request.pin);
}

void rkv_client_hand_over(struct rkv_resp_client *client, struct rkv_image *image)
{
    if (client->killed || client->out.failed || rkv_client_has_left(client)) {
        rkv_client_close(client, NULL);
        return;
    }
    if (client->call_count)
        return;
    uint64_t room = CARRIED_BYTES_MAX - client->resp->carried_bytes;
    struct saved_client saved = describe(client);
    if (!client->leaving &&
        (has_lost_input(&client->in) || saved.queue_bytes + saved.input_bytes > room)) {
        rkv_client_report_closing(client, "its unfinished requests cannot be handed over");
        rkv_client_dismiss(client);
    }
    if (client->leaving) {
        rkv_input_release(client);
        rkv_multi_discard(client);
        saved = describe(client);
    }
    uint64_t bytes = saved.queue_bytes + saved.input_bytes + saved.output_bytes;
    if (bytes > room) {
        if (!rkv_client_is_awaited(client))
            rkv_client_close(client, RKV_UNREAD_AT_TAKE_OVER);
        return; /* until it has read more of its replies */
    }
    int fd = fcntl(client->fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0) {
        rkv_client_close(client, "there is no descriptor to hand it over with");
        return;
    }
    client->resp->carried_bytes += bytes;
    rkv_image_keep(image, RKV_KEPT_CONNECTION, fd);
    append(image, &saved, sizeof saved);
    for (int i = 0; i < RKV_LABELS; i++)
        append(image, client->labels[i], saved.label_bytes[i]);
    save_queue(image, &client->multi);
    save_input(image, &client->in);
    save_output(image, &client->out);
    rkv_client_close(client, NULL);
}

/* ---- Loading */

bool rkv_client_next_record(struct rkv_bytes *section, struct rkv_bytes *record)
{
    struct rkv_bytes front = *section;
    uint64_t bytes;
    return rkv_section_read(&front, &bytes, sizeof bytes) && bytes >= sizeof(struct saved_client) &&
           rkv_section_split(section, bytes, record);
}

/* Queues a command as the client once did. It has had that reply. */
static bool queue_again(struct rkv_resp_client *client, struct rkv_bytes *queue)
{
    uint64_t count, bytes;
    bool whole =
        rkv_section_read(queue, &count, sizeof count) && count && count <= RKV_RESP_ARGUMENTS_MAX;
    struct rkv_bytes *words = whole ? calloc(count, sizeof *words) : NULL;
    if (!words)
        return false;
    for (size_t i = 0; whole && i < count; i++)
        whole = rkv_section_read(queue, &bytes, sizeof bytes) &&
                rkv_section_split(queue, bytes, &words[i]);
    if (whole)
        rkv_resp_dispatch(&(struct rkv_command){.client = client, .words = words, .count = count});
    rkv_output_clear(&client->out);
    free(words);
    return whole;
}

static enum rkv_access access_for(const struct rkv_service *service, uint64_t flags)
{
    return flags & SAVED_NEEDED_NO_SECRET ? rkv_first_access(service)
           : flags & SAVED_MAY_WRITE      ? RKV_ACCESS_WRITE
           : flags & SAVED_MAY_READ       ? RKV_ACCESS_READ
                                          : RKV_ACCESS_NONE;
}

static bool restore_identity(struct rkv_resp_client *client, const struct saved_client *saved,
                             struct rkv_bytes *record)
{
    bool whole = true;
    rkv_lock(&client->base.context->mutex);
    client->id = saved->id;
    client->opened_ms = saved->opened_ms;
    memcpy(client->address, saved->address, sizeof client->address - 1);
    for (int i = 0; whole && i < RKV_LABELS; i++) {
        struct rkv_bytes label;
        whole = rkv_section_split(record, saved->label_bytes[i], &label) &&
                (!label.size || (client->labels[i] = strndup(label.data, label.size)));
    }
    rkv_unlock(&client->base.context->mutex);
    return whole;
}

void rkv_client_restore(struct rkv_resp_client *client, struct rkv_bytes record)
{
    struct saved_client saved = {0};
    struct rkv_bytes queue, input, output;
    bool whole = rkv_section_read(&record, &saved, sizeof saved) &&
                 restore_identity(client, &saved, &record) &&
                 rkv_section_split(&record, saved.queue_bytes, &queue) &&
                 rkv_section_split(&record, saved.input_bytes, &input) &&
                 rkv_section_split(&record, saved.output_bytes, &output);
    client->access = access_for(client->base.service, saved.flags);
    client->database = (unsigned)(saved.flags >> DATABASE_SHIFT) % RKV_DATABASES;
    client->resp3 = saved.flags & SAVED_RESP3;
    client->knows_slots = saved.flags & SAVED_KNOWS_SLOTS;
    client->allows_stale = saved.flags & SAVED_ALLOWS_STALE;
    client->met_primary = saved.flags & SAVED_MET_PRIMARY;
    client->in.begun = saved.flags & SAVED_BEGUN;
    client->leaving = saved.flags & SAVED_LEAVING;
    client->in_multi = saved.flags & SAVED_IN_MULTI;
    client->multi_slot = RKV_NO_SLOT;
    client->sent_ns = client->received_ns = rkv_now_ns();
    while (whole && client->in_multi && queue.size)
        whole = queue_again(client, &queue);
    client->multi_failed |= (saved.flags & SAVED_MULTI_FAILED) != 0;
    client->multi.watched.lost = saved.flags & SAVED_WATCHING;
    if (whole) {
        rkv_reply_raw(&client->in.ahead, input);
        rkv_reply_raw(&client->out, output);
    }
    if (!whole || client->in.ahead.failed)
        rkv_client_close(client, "its state could not be taken over");
    else if (rkv_client_watch(client, false))
        rkv_connection_wake(&client->base);
}
