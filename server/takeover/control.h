/* The messages between a running server and the process that takes it over. They have a socket of
 * their own, beside --socket, and their framing is the same in every release. */
#ifndef RKV_SERVER_TAKEOVER_CONTROL_H
#define RKV_SERVER_TAKEOVER_CONTROL_H

#include <sys/types.h>
#include <sys/un.h>

#include "server/config/config.h"

#define RKV_MESSAGE_TEXT_BYTES_MAX ((size_t)128 << 10)
#define RKV_MESSAGE_DESCRIPTORS_MAX 250

/* How long either side waits for the other while the old server still serves. */
#define RKV_TAKEOVER_GREETING_MS 10000

enum rkv_message_type {
    RKV_MESSAGE_GREETING = 1, /* from the old: number = its image's format; text: its terms */
    RKV_MESSAGE_GO = 2,       /* from the new: number = the ms that it may take to start */
    RKV_MESSAGE_IMAGE = 3,    /* from the old: number = how many descriptors these messages have */
    RKV_MESSAGE_SERVING = 4,  /* from the new */
    RKV_MESSAGE_FAILURE = 5,  /* from either, as its last: text: the cause */
};

struct rkv_message {
    enum rkv_message_type type;
    uint64_t number;
    struct rkv_bytes text;
    const int *fds;
    size_t fd_count;
};

struct rkv_control {
    int fd;
    pid_t peer; /* 0 if it is in another namespace */
    /* Of the last message that was received. Whoever wants the descriptors must close them. */
    char text[RKV_MESSAGE_TEXT_BYTES_MAX];
    int fds[RKV_MESSAGE_DESCRIPTORS_MAX];
};

/* `config` has its socket resolved. */
enum rkv_status rkv_control_address(const struct rkv_config *config, struct sockaddr_un *address,
                                    struct rkv_error *error);

/* Takes over a connected socket. NULL if there is no memory. */
struct rkv_control *rkv_control_open(int fd);

/* Accepts NULL. */
void rkv_control_close(struct rkv_control *control);

/* RKV_DENIED unless the peer runs as this process's user. Either could corrupt the other. */
enum rkv_status rkv_control_check_peer(struct rkv_control *control, struct rkv_error *error);

/* Both give RKV_UNAVAILABLE if the peer has hung up, and RKV_TIMEOUT after `ms`. */
enum rkv_status rkv_control_send(struct rkv_control *control, struct rkv_message message,
                                 uint64_t ms, struct rkv_error *error);

/* RKV_CANCELLED, with the peer's words, if it sent a failure in place of `type`. */
enum rkv_status rkv_control_receive(struct rkv_control *control, enum rkv_message_type type,
                                    uint64_t ms, struct rkv_message *message,
                                    struct rkv_error *error);

/* A courtesy to a peer that may be gone. */
void rkv_control_send_failure(struct rkv_control *control, const struct rkv_error *why);

#endif
