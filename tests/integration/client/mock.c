#include "tests/integration/client/mock.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/support/server.h"

static void *serve(void *argument)
{
    struct rkv_mock *mock = argument;
    for (int fd; (fd = accept(mock->listener, NULL, NULL)) >= 0; close(fd)) {
        mock->connections++;
        mock->script(fd, mock->context);
        while (rkv_mock_receive(fd).bytes > 0)
            continue;
    }
    return NULL;
}

void rkv_mock_start(struct rkv_mock *mock, const char *scheme,
                    void (*script)(int fd, const void *context), const void *context)
{
    *mock = (struct rkv_mock){.script = script, .context = context};
    if (strcmp(scheme, "local") == 0) {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        snprintf(mock->folder, sizeof mock->folder, "/tmp/rkv-mock-XXXXXX");
        assert_non_null(mkdtemp(mock->folder));
        snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", mock->folder);
        snprintf(mock->url, sizeof mock->url, "local://%s", address.sun_path);
        mock->listener = socket(AF_UNIX, SOCK_STREAM, 0);
        assert_int_equal(bind(mock->listener, (struct sockaddr *)&address, sizeof address), 0);
    } else {
        int port;
        mock->listener = rkv_test_bind("127.0.0.1", &port);
        snprintf(mock->url, sizeof mock->url, "%s://127.0.0.1:%d", scheme, port);
    }
    assert_int_equal(listen(mock->listener, 16), 0);
    assert_int_equal(pthread_create(&mock->thread, NULL, serve, mock), 0);
}

void rkv_mock_stop(struct rkv_mock *mock)
{
    assert_int_equal(shutdown(mock->listener, SHUT_RDWR), 0);
    assert_int_equal(pthread_join(mock->thread, NULL), 0);
    close(mock->listener);
    if (mock->folder[0]) {
        assert_int_equal(unlink(mock->url + strlen("local://")), 0);
        assert_int_equal(rmdir(mock->folder), 0);
    }
}

struct rkv_welcome rkv_mock_welcome(void)
{
    return (struct rkv_welcome){
        .magic = RKV_PROTOCOL_MAGIC,
        .version = RKV_PROTOCOL_VERSION,
        .welcome_bytes = sizeof(struct rkv_welcome),
        .value_bytes_max = RKV_VALUE_BYTES_MAX,
        .geometry = {.arena_bytes = MOCK_ARENA_BYTES, .slice_count = 1, .slice_shift = 20},
    };
}

struct rkv_frame_header rkv_mock_receive(int fd)
{
    struct rkv_frame_header header;
    if (recv(fd, &header, sizeof header, MSG_WAITALL) != sizeof header)
        return (struct rkv_frame_header){0};
    for (size_t left = header.bytes - sizeof header; left > 0;) {
        char dropped[4096];
        ssize_t got = recv(fd, dropped, left < sizeof dropped ? left : sizeof dropped, 0);
        if (got <= 0)
            return (struct rkv_frame_header){0};
        left -= (size_t)got;
    }
    return header;
}

/* A failure means that the client has hung up, which is for the test to judge. */
static void send_frame(int fd, struct rkv_frame_header header, struct rkv_bytes data,
                       const int *fds, size_t fd_count)
{
    if (header.bytes == 0)
        header.bytes = (uint32_t)(sizeof header + data.size);
    struct iovec parts[] = {{&header, sizeof header}, {(void *)data.data, data.size}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))] = {0};
    if (fd_count > 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        *rights = (struct cmsghdr){CMSG_LEN(fd_count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), fds, fd_count * sizeof(int));
    }
    (void)sendmsg(fd, &message, MSG_NOSIGNAL);
}

void rkv_mock_send(int fd, struct rkv_frame_header header, const void *data, size_t bytes)
{
    send_frame(fd, header, (struct rkv_bytes){data, bytes}, NULL, 0);
}

void rkv_mock_greet(int fd, struct rkv_welcome welcome, const int *fds, size_t fd_count)
{
    struct rkv_frame_header header = {
        .type = RKV_FRAME_HELLO, .id = rkv_mock_receive(fd).id, .size = sizeof welcome};
    send_frame(fd, header, (struct rkv_bytes){&welcome, sizeof welcome}, fds, fd_count);
}
