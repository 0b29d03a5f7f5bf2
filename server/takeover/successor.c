#include "server/takeover/successor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/util.h"
#include "server/runtime/report.h"
#include "server/takeover/terms.h"

/* The old server's last checkpoint takes as long as its log and its disk make it. */
#define IMAGE_MS 600000
#define DESCRIPTORS_MAX ((uint64_t)1 << 21)

/* Returns an errno value. */
static int dial(const char *path, int type, int *fd)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, path, strlen(path));
    *fd = socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*fd < 0)
        return errno;
    int code = connect(*fd, (const struct sockaddr *)&address, sizeof address) ? errno : 0;
    if (code)
        close(*fd);
    return code;
}

/* RKV_NOT_FOUND if no server is there. */
static enum rkv_status reach(const struct rkv_config *config, struct rkv_control **control,
                             struct rkv_error *error)
{
    struct sockaddr_un address;
    enum rkv_status status = rkv_control_address(config, &address, error);
    if (status != RKV_OK)
        return status;
    int fd, code = dial(address.sun_path, SOCK_SEQPACKET, &fd);
    if (!code)
        return (*control = rkv_control_open(fd))
                   ? rkv_control_check_peer(*control, error)
                   : rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    if (code == EACCES)
        return rkv_fail(error, RKV_DENIED,
                        "permission denied; run --take-over as the server's own user");
    if (code != ENOENT && code != ECONNREFUSED)
        return rkv_fail_errno(error, RKV_IO, code, "connect to %s", address.sun_path);
    if (dial(config->socket, SOCK_STREAM, &fd))
        return RKV_NOT_FOUND;
    close(fd);
    return rkv_fail(error, RKV_UNSUPPORTED,
                    "it offers no take-over. If it is starting or stopping, try again. If it is "
                    "release 0.1.0, which cannot hand over, stop it and then start this one");
}

static enum rkv_status agree(struct rkv_control *control, const struct rkv_config *config,
                             struct rkv_error *error)
{
    struct rkv_message greeting;
    enum rkv_status status = rkv_control_receive(control, RKV_MESSAGE_GREETING,
                                                 RKV_TAKEOVER_GREETING_MS, &greeting, error);
    if (status != RKV_OK)
        return status;
    if (greeting.number < RKV_IMAGE_FORMAT_OLDEST || greeting.number > RKV_IMAGE_FORMAT)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "it hands over in format %" PRIu64 ", and this release reads %d to %d; "
                        "stop it and then start this one",
                        greeting.number, RKV_IMAGE_FORMAT_OLDEST, RKV_IMAGE_FORMAT);
    struct rkv_error difference;
    status = rkv_terms_compare(greeting.text, config, RKV_KEPT_LISTENER, &difference);
    if (status == RKV_OK)
        status = rkv_terms_compare(greeting.text, config, RKV_KEPT_MEMORY, &difference);
    if (status != RKV_OK)
        return rkv_fail(error, status, "%s; to change that, stop the server and start it again",
                        difference.text);
    return rkv_control_send(
        control, (struct rkv_message){RKV_MESSAGE_GO, .number = config->stall_timeout_ms},
        RKV_TAKEOVER_GREETING_MS, error);
}

static enum rkv_status receive_image(struct rkv_control *control, struct rkv_image **image,
                                     struct rkv_error *error)
{
    int *fds = NULL;
    uint64_t count = 0, total = 1;
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && count < total) {
        struct rkv_message part;
        status = rkv_control_receive(control, RKV_MESSAGE_IMAGE, IMAGE_MS, &part, error);
        if (status != RKV_OK)
            break;
        if (!fds && part.number <= DESCRIPTORS_MAX)
            fds = calloc((total = part.number) + 1, sizeof *fds);
        if (fds && count + part.fd_count <= total) {
            memcpy(fds + count, part.fds, part.fd_count * sizeof *fds);
            count += part.fd_count;
            continue;
        }
        for (size_t i = 0; i < part.fd_count; i++)
            close(part.fds[i]);
        status = rkv_fail(error, RKV_NO_RESOURCES, "there is no room for its descriptors");
    }
    if (status == RKV_OK)
        status = rkv_image_open(fds, count, image, error);
    else
        while (count)
            close(fds[--count]);
    free(fds);
    return status;
}

enum rkv_status rkv_successor_begin(const struct rkv_config *config, struct rkv_control **control,
                                    struct rkv_image **image, struct rkv_error *error)
{
    struct rkv_control *made = NULL;
    enum rkv_status status = reach(config, &made, error);
    if (status == RKV_NOT_FOUND) {
        rkv_report(RKV_WARNING, "no server runs at %s, so there is nothing to take over",
                   config->socket);
        return RKV_OK;
    }
    RKV_ASSERT(status != RKV_OK || made);
    if (status == RKV_OK)
        status = agree(made, config, error);
    bool agreed = status == RKV_OK;
    if (agreed) {
        rkv_report(RKV_INFO, "taking over from process %d", made->peer);
        status = receive_image(made, image, error);
    }
    if (status == RKV_OK) {
        *control = made;
        return RKV_OK;
    }
    rkv_successor_end(made, error);
    if (!agreed || status != RKV_UNAVAILABLE)
        return rkv_fail_within(error, status, "cannot take over the server at %s", config->socket);
    rkv_report(RKV_WARNING, "the old server ended before it had handed over; starting without it");
    return RKV_OK;
}

void rkv_successor_end(struct rkv_control *control, const struct rkv_error *failure)
{
    struct rkv_error error;
    if (control && failure)
        rkv_control_send_failure(control, failure);
    else if (control && rkv_control_send(control, (struct rkv_message){.type = RKV_MESSAGE_SERVING},
                                         RKV_TAKEOVER_GREETING_MS, &error) != RKV_OK)
        rkv_report(RKV_WARNING, "the old server was not told to exit: %s", error.text);
    rkv_control_close(control);
}
