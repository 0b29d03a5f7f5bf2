#include "server/net/peer.h"

#include "common/base/util.h"

bool rkv_append_goodbye(struct rkv_link *link, enum rkv_status status, uint16_t flags,
                        const char *why)
{
    struct rkv_bytes text = {why, strlen(why)};
    struct rkv_frame_header header = {
        .type = RKV_FRAME_GOODBYE, .status = (uint8_t)status, .flags = flags};
    void *frame = link->ops->append(link, sizeof header + text.size);
    if (frame)
        rkv_copy(rkv_frame_begin(frame, header, (struct rkv_bytes){0}, text.size), text);
    return frame;
}

void rkv_send_goodbye(struct rkv_link *link, enum rkv_status status, const char *why)
{
    (void)rkv_append_goodbye(link, status, 0, why);
    (void)link->ops->flush(link, NULL);
}
