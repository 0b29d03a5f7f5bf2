/* A take-over, as the running server sees it. */
#ifndef RKV_SERVER_TAKEOVER_PREDECESSOR_H
#define RKV_SERVER_TAKEOVER_PREDECESSOR_H

#include "server/runtime/image.h"
#include "server/takeover/control.h"

struct rkv_predecessor {
    const struct rkv_config *config;
    struct sockaddr_un address;
    int listener; /* readable when a successor calls; -1 if none can */
    /* From rkv_predecessor_accept() until rkv_predecessor_hand_over(). */
    struct rkv_control *control;
    uint64_t patience_ms;
};

/* Once the server has its own socket. A failure is only reported. */
void rkv_predecessor_listen(struct rkv_predecessor *self, const struct rkv_config *config);

/* The socket's file stays if it has become a successor's. */
void rkv_predecessor_close(struct rkv_predecessor *self, bool succeeded);

/* Returns an empty image if a successor has agreed to the terms, and otherwise NULL. */
struct rkv_image *rkv_predecessor_accept(struct rkv_predecessor *self);

/* Once the server has been suspended into that image. Returns whether the successor has taken over.
 * If not, the image is this process's, and holds only what the successor cannot have touched. */
bool rkv_predecessor_hand_over(struct rkv_predecessor *self, struct rkv_image *image);

#endif
