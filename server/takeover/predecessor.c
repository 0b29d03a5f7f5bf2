#include "server/takeover/predecessor.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "server/runtime/notify.h"
#include "server/runtime/report.h"
#include "server/takeover/terms.h"

#define BACKLOG 4
#define ACCEPT_PAUSE_MS 100

static enum rkv_status open_listener(struct rkv_predecessor *self, struct rkv_error *error)
{
    enum rkv_status status = rkv_control_address(self->config, &self->address, error);
    if (status != RKV_OK)
        return status;
    const char *path = self->address.sun_path;
    struct stat file;
    /* It goes with the server's own socket, so one that is there is a predecessor's. */
    if (lstat(path, &file) == 0 && S_ISSOCK(file.st_mode))
        (void)unlink(path); /* if it stays, bind() says so */
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && bind(fd, (const struct sockaddr *)&self->address, sizeof self->address) == 0 &&
        listen(fd, BACKLOG) == 0) {
        self->listener = fd;
        return RKV_OK;
    }
    status = rkv_fail_errno(error, RKV_IO, errno, "listen on %s", path);
    if (fd >= 0)
        close(fd);
    return status;
}

void rkv_predecessor_listen(struct rkv_predecessor *self, const struct rkv_config *config)
{
    *self = (struct rkv_predecessor){.config = config, .listener = -1};
    struct rkv_error error;
    if (open_listener(self, &error) != RKV_OK)
        rkv_report(RKV_WARNING, "this server cannot be taken over: %s", error.text);
}

void rkv_predecessor_close(struct rkv_predecessor *self, bool succeeded)
{
    if (self->listener < 0)
        return;
    if (!succeeded && unlink(self->address.sun_path) && errno != ENOENT)
        rkv_report(RKV_WARNING, "could not remove %s", self->address.sun_path);
    close(self->listener);
    self->listener = -1;
}

static enum rkv_status greet(struct rkv_predecessor *self, struct rkv_error *error)
{
    enum rkv_status status = rkv_control_check_peer(self->control, error);
    if (status != RKV_OK)
        return status;
    /* The service would end, and the successor would be no part of it. */
    if (rkv_is_systemd_service())
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "systemd runs this server; use `systemctl restart`, which keeps the cache");
    struct rkv_message message = {RKV_MESSAGE_GREETING, RKV_IMAGE_FORMAT,
                                  .text = rkv_terms_write(self->config)};
    status = message.text.data
                 ? rkv_control_send(self->control, message, RKV_TAKEOVER_GREETING_MS, error)
                 : rkv_fail(error, RKV_NO_RESOURCES, "the running server is out of memory");
    free((void *)message.text.data);
    if (status == RKV_OK)
        status = rkv_control_receive(self->control, RKV_MESSAGE_GO, RKV_TAKEOVER_GREETING_MS,
                                     &message, error);
    self->patience_ms = message.number;
    return status;
}

struct rkv_image *rkv_predecessor_accept(struct rkv_predecessor *self)
{
    int fd = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 || !(self->control = rkv_control_open(fd))) {
        (void)poll(NULL, 0, ACCEPT_PAUSE_MS); /* or the listener could keep it spinning */
        return NULL;
    }
    struct rkv_error error;
    struct rkv_image *image;
    if (greet(self, &error) == RKV_OK && rkv_image_create(&image, &error) == RKV_OK) {
        rkv_report(RKV_INFO, "handing over to process %d", self->control->peer);
        return image;
    }
    rkv_report(RKV_WARNING, "not handing over to process %d: %s", self->control->peer, error.text);
    rkv_control_send_failure(self->control, &error);
    rkv_control_close(self->control);
    self->control = NULL;
    return NULL;
}

static enum rkv_status send_image(struct rkv_predecessor *self, struct rkv_image *image,
                                  struct rkv_error *error)
{
    enum rkv_status status = rkv_image_seal(image, error);
    size_t total;
    const int *fds = rkv_image_descriptors(image, &total);
    for (size_t sent = 0; status == RKV_OK && sent < total; sent += RKV_MESSAGE_DESCRIPTORS_MAX) {
        struct rkv_message part = {RKV_MESSAGE_IMAGE, total, .fds = fds + sent,
                                   .fd_count = rkv_min(total - sent, RKV_MESSAGE_DESCRIPTORS_MAX)};
        status = rkv_control_send(self->control, part, self->patience_ms, error);
    }
    return status;
}

bool rkv_predecessor_hand_over(struct rkv_predecessor *self, struct rkv_image *image)
{
    struct rkv_control *control = self->control;
    struct rkv_error error;
    struct rkv_message last;
    enum rkv_status status = send_image(self, image, &error);
    if (status == RKV_OK)
        status =
            rkv_control_receive(control, RKV_MESSAGE_SERVING, self->patience_ms, &last, &error);
    bool untouched = status != RKV_OK && rkv_image_claim(image);
    /* One that has the claim and is only slow may be answering clients already. */
    bool succeeded =
        status == RKV_OK || (!untouched && status != RKV_UNAVAILABLE && status != RKV_CANCELLED);
    if (succeeded) {
        rkv_report(RKV_INFO, "process %d has taken over", control->peer);
    } else {
        rkv_report(RKV_WARNING, "process %d did not take over, so this one goes on: %s",
                   control->peer, error.text);
        rkv_control_send_failure(control, &error);
    }
    /* It may have the data directory. It has not hung up, so the id is still its own. */
    if (status == RKV_TIMEOUT && untouched && control->peer > 0 && kill(control->peer, SIGKILL))
        rkv_report(RKV_WARNING, "could not kill process %d", control->peer);
    if (!succeeded && !untouched) {
        rkv_report(RKV_WARNING, "it had begun to use the cache, which is lost as in a crash");
        rkv_image_drop(image, RKV_KEPT_MEMORY);
        rkv_image_drop(image, RKV_KEPT_CONNECTION);
    }
    rkv_control_close(control);
    self->control = NULL;
    /* It may have got as far as to put its own socket there. */
    if (!succeeded && !untouched) {
        rkv_predecessor_close(self, false);
        rkv_predecessor_listen(self, self->config);
    }
    return succeeded;
}
