/* A server in a thread, which plays one script to each connection. It speaks the protocol only as
 * well as the script does. */
#ifndef RKV_TESTS_CLIENT_MOCK_H
#define RKV_TESTS_CLIENT_MOCK_H

#include <pthread.h>
#include <stdatomic.h>

#include "common/format/wire.h"

#define MOCK_ARENA_BYTES (1 << 20)

struct rkv_mock {
    void (*script)(int fd, const void *context);
    const void *context;
    char url[128];
    char folder[32];
    int listener;
    pthread_t thread;
    atomic_int connections;
};

/* `scheme` is "local", "tcp" or "rkv". After a script, it reads on until the client hangs up. */
void rkv_mock_start(struct rkv_mock *mock, const char *scheme,
                    void (*script)(int fd, const void *context), const void *context);
void rkv_mock_stop(struct rkv_mock *mock);

struct rkv_welcome rkv_mock_welcome(void);

/* Reads a frame, and keeps only its header: all zeros if the client has gone. */
struct rkv_frame_header rkv_mock_receive(int fd);

/* Sets header.bytes unless it is set. */
void rkv_mock_send(int fd, struct rkv_frame_header header, const void *data, size_t bytes);

/* Waits for the hello, and answers with these descriptors. */
void rkv_mock_greet(int fd, struct rkv_welcome welcome, const int *fds, size_t fd_count);

#endif
