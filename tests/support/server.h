/* A real kvserver as a child process, on a free port and in a folder of its own. Each of these
 * calls fails the running cmocka test if it cannot do its job. The server dies with the test. */
#ifndef RKV_TESTS_SERVER_H
#define RKV_TESTS_SERVER_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include <cmocka.h>

#define RKV_TEST_ARGUMENTS_MAX 32

struct rkv_test_server {
    pid_t pid; /* 0 while it is down */
    int port;
    char host[64]; /* 127.0.0.1, or $RKV_TEST_ADDR with `rdma` */
    char folder[128];
    char socket[160];
    char url[192]; /* for the transport that it was started with */
    bool rdma;
    char *arguments[RKV_TEST_ARGUMENTS_MAX];
};

/* Starts a server and waits until it is ready. `transport` is "local", "tcp", "rdma" or "rkv".
 * `flags` are split at spaces, and "@" at the start of one stands for the server's folder:
 * "--memory 64M --durability sync --data-dir @/data". With neither of the last two, it has no disk.
 */
void rkv_test_server_start(struct rkv_test_server *server, const char *transport,
                           const char *flags);

/* Ends it by SIGTERM, expects exit status 0, and removes its folder. Accepts one that is down. */
void rkv_test_server_stop(struct rkv_test_server *server);

/* SIGKILL, keeping the folder. */
void rkv_test_server_kill(struct rkv_test_server *server);

/* Starts one that is down again, with the same addresses and flags. */
void rkv_test_server_restart(struct rkv_test_server *server);

/* SIGSTOP, which has taken effect on return, and SIGCONT. */
void rkv_test_server_pause(struct rkv_test_server *server);
void rkv_test_server_resume(struct rkv_test_server *server);

/* A socket bound to a free TCP port of this IPv4 address, and not yet listening. */
int rkv_test_bind(const char *host, int *port);

#endif
