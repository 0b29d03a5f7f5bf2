#include "tests/support/server.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PATIENCE_MS 120000
#define START_TRIES 5
#define PRINT(array, ...)                                                                          \
    assert_in_range(snprintf(array, sizeof(array), __VA_ARGS__), 0, sizeof(array) - 1)

int rkv_test_bind(const char *host, int *port)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t bytes = sizeof address;
    assert_int_equal(inet_pton(AF_INET, host, &address.sin_addr), 1);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(fd >= 0);
    assert_int_equal(bind(fd, (struct sockaddr *)&address, bytes), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &bytes), 0);
    *port = ntohs(address.sin_port);
    return fd;
}

static const char *read_log(const struct rkv_test_server *server)
{
    static char text[16384];
    char path[192];
    PRINT(path, "%s/log", server->folder);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    assert_true(fd >= 0);
    off_t bytes = lseek(fd, 0, SEEK_END);
    off_t room = sizeof text - 1;
    ssize_t got = pread(fd, text, (size_t)room, bytes > room ? bytes - room : 0);
    close(fd);
    text[got > 0 ? got : 0] = '\0';
    return text;
}

/* False if the server exited instead of becoming ready. */
static bool launch(struct rkv_test_server *server)
{
    char port[16];
    char path[192];
    PRINT(port, "%d", server->port);
    PRINT(path, "%s/log", server->folder);
    char *argv[RKV_TEST_ARGUMENTS_MAX + 10] = {
        RKV_SERVER_PROGRAM, "--bind", server->host, "--port", port, "--socket", server->socket};
    size_t count = 7;
    if (server->rdma)
        argv[count++] = "--insecure";
    memcpy(argv + count, server->arguments, sizeof server->arguments);

    int log = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    assert_true(log >= 0);
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && dup2(log, 1) == 1 && dup2(log, 2) == 2)
            execv(argv[0], argv);
        perror(argv[0]);
        _exit(127);
    }
    close(log);
    server->pid = pid;
    for (int waited_ms = 0; !strstr(read_log(server), "info: ready"); waited_ms += 2) {
        if (waitpid(pid, NULL, WNOHANG) == pid) {
            server->pid = 0;
            return false;
        }
        if (waited_ms > PATIENCE_MS)
            fail_msg("kvserver is still not ready:\n%s", read_log(server));
        usleep(2000);
    }
    return true;
}

static void split_flags(struct rkv_test_server *server, const char *flags)
{
    size_t count = 0;
    while (server->arguments[count])
        count++;
    while (*(flags += strspn(flags, " "))) {
        int bytes = (int)strcspn(flags, " ");
        int skip = *flags == '@';
        assert_true(count < RKV_TEST_ARGUMENTS_MAX - 1);
        assert_true(asprintf(&server->arguments[count++], "%s%.*s", skip ? server->folder : "",
                             bytes - skip, flags + skip) > 0);
        flags += bytes;
    }
}

void rkv_test_server_start(struct rkv_test_server *server, const char *transport, const char *flags)
{
    *server = (struct rkv_test_server){.rdma = strcmp(transport, "rdma") == 0};
    const char *host = server->rdma ? getenv("RKV_TEST_ADDR") : "127.0.0.1";
    if (!host)
        fail_msg("RKV_TEST_ADDR must be an RDMA device's address; run this under ./dev lab");
    PRINT(server->host, "%s", host);
    const char *temporary = getenv("TMPDIR");
    PRINT(server->folder, "%s/rkv-test-XXXXXX", temporary ? temporary : "/tmp");
    assert_non_null(mkdtemp(server->folder));
    PRINT(server->socket, "%s/socket", server->folder);
    split_flags(server, flags);
    /* The server's own default would keep data in the user's home. */
    if (!strstr(flags, "--data-dir") && !strstr(flags, "--durability"))
        split_flags(server, "--durability none");

    /* Another process may take the port between our letting go and the server's binding it. */
    for (int tries = 1;; tries++) {
        close(rkv_test_bind(server->host, &server->port));
        if (launch(server))
            break;
        if (tries == START_TRIES)
            fail_msg("kvserver did not start:\n%s", read_log(server));
    }
    if (strcmp(transport, "local") == 0)
        PRINT(server->url, "local://%s", server->socket);
    else
        PRINT(server->url, "%s://%s:%d", transport, server->host, server->port);
}

static int signal_and_wait(struct rkv_test_server *server, int number, int options)
{
    int status = 0;
    assert_true(server->pid > 0);
    assert_int_equal(kill(server->pid, number), 0);
    assert_int_equal(waitpid(server->pid, &status, options), server->pid);
    if (!WIFSTOPPED(status))
        server->pid = 0;
    return status;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

void rkv_test_server_stop(struct rkv_test_server *server)
{
    int status = 0;
    if (server->pid) {
        rkv_test_server_resume(server);
        status = signal_and_wait(server, SIGTERM, 0);
    }
    if (status != 0)
        (void)fprintf(stderr, "kvserver ended badly:\n%s", read_log(server));
    if (server->folder[0])
        assert_int_equal(nftw(server->folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS), 0);
    for (size_t i = 0; i < RKV_TEST_ARGUMENTS_MAX; i++)
        free(server->arguments[i]);
    *server = (struct rkv_test_server){0};
    assert_int_equal(status, 0);
}

void rkv_test_server_kill(struct rkv_test_server *server)
{
    int status = signal_and_wait(server, SIGKILL, 0);
    if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
        fail_msg("kvserver had already ended:\n%s", read_log(server));
}

void rkv_test_server_restart(struct rkv_test_server *server)
{
    assert_int_equal(server->pid, 0);
    /* The kernel releases a killed server's io_uring, and the listeners in it, a little later. */
    for (int tries = 1; !launch(server); tries++) {
        if (tries == 10 * START_TRIES)
            fail_msg("kvserver did not start again:\n%s", read_log(server));
        usleep(100000);
    }
}

void rkv_test_server_pause(struct rkv_test_server *server)
{
    int status = signal_and_wait(server, SIGSTOP, WUNTRACED);
    if (!WIFSTOPPED(status))
        fail_msg("kvserver had already ended:\n%s", read_log(server));
}

void rkv_test_server_resume(struct rkv_test_server *server)
{
    assert_true(server->pid > 0);
    assert_int_equal(kill(server->pid, SIGCONT), 0);
}
