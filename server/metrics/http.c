/* libmicrohttpd speaks the protocol. Accepting and deadlines are done here, because its own timeout
 * starts anew with each byte, and at its own limit new clients would wait behind idle ones. */
#include "server/metrics/http.h"

#include <errno.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/link/protocols.h"
#include "common/verbs/cm.h"
#include "server/auth/local_users.h"
#include "server/net/descriptors.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"

#define REQUESTS_MAX RKV_METRICS_CONNECTIONS_MAX
#define REQUEST_MS_MAX 10000
#define REQUEST_BYTES (16 * RKV_KIB) /* for the headers of a request and its answer */
#define ACCEPTS_PER_ROUND 8
#define PAUSE_MS 250
#define LAST_REQUESTS_MS 200
#define FIRST_BYTES 256 /* enough to tell a client's protocol */

/* One connection, which carries one request. */
struct http_request {
    int fd;
    uint64_t deadline_ns; /* 0 if this place is free */
    bool begun;           /* its first bytes have come, and the library has the socket */
    bool answered;
    struct sockaddr_storage address;
    socklen_t address_bytes;
};

struct rkv_http {
    struct rkv_http_options options;
    struct MHD_Daemon *daemon;
    struct rkv_thread thread;
    int bell; /* an eventfd that stops the thread */
    int listeners[RKV_ADDRESSES_MAX];
    unsigned listener_count;
    struct http_request requests[REQUESTS_MAX];
    unsigned request_count; /* of those places, how many are used */
};

static struct http_request *request_of(struct rkv_http *http, struct MHD_Connection *connection)
{
    const union MHD_ConnectionInfo *about =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD);
    for (unsigned i = 0; about && i < http->request_count; i++)
        if (http->requests[i].deadline_ns && http->requests[i].fd == about->connect_fd)
            return &http->requests[i];
    return NULL;
}

static void note_closing(void *context, struct MHD_Connection *connection, void **unused,
                         enum MHD_ConnectionNotificationCode event)
{
    (void)unused;
    struct http_request *request = request_of(context, connection);
    if (request && event == MHD_CONNECTION_NOTIFY_CLOSED)
        request->deadline_ns = 0;
}

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned status, const char *type,
                               char *body, size_t bytes)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(bytes, body, MHD_RESPMEM_MUST_FREE);
    if (!response) {
        free(body);
        return MHD_NO;
    }
    bool queued = MHD_add_response_header(response, "Content-Type", type) &&
                  MHD_add_response_header(response, "Allow", "GET, HEAD") &&
                  MHD_add_response_header(response, "Connection", "close") &&
                  MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return queued ? MHD_YES : MHD_NO;
}

/* It answers as soon as the headers are in, so no body is ever read. */
static enum MHD_Result handle(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_bytes, void **state)
{
    (void)version, (void)upload, (void)state;
    *upload_bytes = 0;
    struct rkv_http *http = context;
    struct http_request *request = request_of(http, connection);
    char *body = NULL;
    size_t bytes = 0;
    FILE *out = request ? open_memstream(&body, &bytes) : NULL;
    if (!out)
        return MHD_NO;
    request->answered = true;
    const char *type = "text/plain; charset=utf-8";
    unsigned status = MHD_HTTP_METHOD_NOT_ALLOWED;
    if (strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0)
        status = http->options.answer(http->options.context, path, out, &type);
    else
        (void)fputs("only GET and HEAD are served\n", out);
    bool failed = ferror(out);
    if (fclose(out) == 0 && !failed)
        return respond(connection, status, type, body, bytes);
    free(body);
    return MHD_NO;
}

static void send_status(int fd, const char *status, const char *why)
{
    /* This fails if the client has left. */
    (void)dprintf(fd, "HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %zu\r\n\r\n%s%s", status,
                  strlen(why) + (*why != 0), why, *why ? "\n" : "");
}

/* Closing with unread input resets the connection, and some clients then drop the answer. */
static void close_unbegun(struct http_request *request)
{
    char unread[REQUEST_BYTES];
    (void)recv(request->fd, unread, sizeof unread, 0);
    close(request->fd);
    request->deadline_ns = 0;
}

static void dismiss(struct http_request *request, const char *status)
{
    if (!request->answered)
        send_status(request->fd, status, "");
    if (!request->begun) {
        close_unbegun(request);
        return;
    }
    /* The library sees the end of the stream, and closes the socket. */
    (void)shutdown(request->fd, SHUT_RDWR); /* fails if the client has left */
    request->deadline_ns = 0;
}

/* At the limit the oldest makes way, so that idle connections cannot keep out a health check. */
static void take_client(struct rkv_http *http, int fd, const struct sockaddr_storage *address,
                        socklen_t bytes)
{
    struct http_request request = {.fd = fd, .address = *address, .address_bytes = bytes};
    struct rkv_error why;
    enum rkv_status status = rkv_local_users_admit(http->options.config, fd, &why);
    if (status != RKV_OK) {
        rkv_report(status == RKV_NOT_FOUND ? RKV_DEBUG : RKV_WARNING, "refusing http://%s: %s",
                   rkv_cm_name((const struct sockaddr *)address).text, why.text);
        send_status(fd, "403 Forbidden", why.text);
        close_unbegun(&request);
        return;
    }
    struct http_request *oldest = http->requests;
    for (unsigned i = 1; i < http->request_count; i++)
        if (http->requests[i].deadline_ns < oldest->deadline_ns)
            oldest = &http->requests[i];
    if (oldest->deadline_ns)
        dismiss(oldest, "503 Too Many Connections");
    request.deadline_ns =
        rkv_now_ns() + rkv_min(http->options.request_ms, REQUEST_MS_MAX) * RKV_NS_PER_MS;
    *oldest = request;
}

/* The library would leave a client of another protocol waiting, so it gets none. */
static void begin_request(struct rkv_http *http, struct http_request *request)
{
    char first[FIRST_BYTES];
    ssize_t got = recv(request->fd, first, sizeof first, MSG_PEEK);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (got <= 0 || rkv_protocol_check(request->fd, RKV_SPEAKS_HTTP,
                                       (struct rkv_bytes){first, (size_t)got}, NULL) != RKV_OK) {
        close_unbegun(request);
        return;
    }
    request->begun = true;
    /* It closes the socket if it fails. */
    if (!MHD_add_connection(http->daemon, request->fd, (const struct sockaddr *)&request->address,
                            request->address_bytes))
        request->deadline_ns = 0;
}

/* False if descriptors or memory have run out. */
static bool accept_some(struct rkv_http *http, int listener)
{
    for (unsigned i = 0; i < rkv_min(ACCEPTS_PER_ROUND, http->request_count / 2); i++) {
        struct sockaddr_storage address;
        socklen_t bytes = sizeof address;
        int fd =
            accept4(listener, (struct sockaddr *)&address, &bytes, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0)
            return errno == EAGAIN || errno == ECONNABORTED || errno == EINTR;
        take_client(http, fd, &address, bytes);
    }
    return true;
}

/* Returns how long to sleep in ms, or -1 for ever. */
static int serve_clients(struct rkv_http *http)
{
    int sleep_ms = -1;
    uint64_t now_ns = rkv_now_ns();
    for (struct http_request *request = http->requests;
         request < http->requests + http->request_count; request++) {
        if (request->deadline_ns && !request->begun)
            begin_request(http, request);
        if (request->deadline_ns && now_ns > request->deadline_ns)
            dismiss(request, "408 Request Timeout");
        if (request->deadline_ns)
            sleep_ms = PAUSE_MS;
    }
    if (!MHD_run(http->daemon))
        rkv_report(RKV_WARNING, "the metrics port could not serve its clients");
    MHD_UNSIGNED_LONG_LONG due_ms;
    return MHD_get_timeout(http->daemon, &due_ms) ? (int)rkv_min(due_ms, PAUSE_MS) : sleep_ms;
}

static void *run(void *argument)
{
    struct rkv_http *http = argument;
    struct pollfd watched[2 + RKV_ADDRESSES_MAX + REQUESTS_MAX] = {
        {.fd = http->bell, .events = POLLIN},
        {.fd = MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd,
         .events = POLLIN},
    };
    for (unsigned i = 0; i < http->listener_count; i++)
        watched[2 + i] = (struct pollfd){.fd = http->listeners[i], .events = POLLIN};
    while (!watched[0].revents) {
        int sleep_ms = serve_clients(http);
        unsigned count = 2 + http->listener_count;
        for (unsigned i = 0; i < http->request_count; i++)
            if (http->requests[i].deadline_ns && !http->requests[i].begun)
                watched[count++] = (struct pollfd){.fd = http->requests[i].fd, .events = POLLIN};
        if (poll(watched, count, sleep_ms) <= 0)
            continue;
        for (unsigned i = 0; i < http->listener_count; i++)
            if (watched[2 + i].revents && !accept_some(http, http->listeners[i]))
                (void)poll(watched, 1, PAUSE_MS); /* or the listener would keep it spinning */
    }
    return NULL;
}

static enum rkv_status listen_at(struct rkv_http *http, struct sockaddr_storage address,
                                 struct rkv_error *error)
{
    bool ipv6 = address.ss_family == AF_INET6;
    if (ipv6)
        ((struct sockaddr_in6 *)&address)->sin6_port = htons(http->options.port);
    else
        ((struct sockaddr_in *)&address)->sin_port = htons(http->options.port);
    struct rkv_cm_name name = rkv_cm_name((const struct sockaddr *)&address);
    int yes = 1, fd = rkv_image_copy_listener(http->options.image, (struct sockaddr *)&address);
    bool is_new = fd < 0;
    if (is_new)
        fd = socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        http->listeners[http->listener_count++] = fd;
    if (is_new && (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) ||
                   (ipv6 && setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &yes, sizeof yes)) ||
                   bind(fd, (const struct sockaddr *)&address, sizeof address) ||
                   listen(fd, 2 * REQUESTS_MAX)))
        return rkv_fail_errno(error, RKV_IO, errno,
                              "cannot listen on %s; choose another --metrics-port", name.text);
    rkv_report(RKV_INFO, "serving http://%s/metrics", name.text);
    return RKV_OK;
}

static enum rkv_status start(struct rkv_http *http, struct rkv_error *error)
{
    const struct rkv_addresses *addresses = http->options.addresses;
    for (unsigned i = 0; i < addresses->count; i++) {
        enum rkv_status status = listen_at(http, addresses->list[i], error);
        if (status != RKV_OK)
            return status;
    }
    /* Its own limit leaves room for dismissed clients that it has yet to close. */
    http->daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET, 0, NULL, NULL, handle, http,
        MHD_OPTION_CONNECTION_LIMIT, 2 * http->request_count, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        (size_t)REQUEST_BYTES, MHD_OPTION_NOTIFY_CONNECTION, note_closing, http, MHD_OPTION_END);
    http->bell = eventfd(0, EFD_CLOEXEC);
    if (!http->daemon || http->bell < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "start the metrics port");
    return rkv_thread_start(&http->thread, "metrics", run, http, error);
}

enum rkv_status rkv_http_start(const struct rkv_http_options *options, struct rkv_http **http,
                               struct rkv_error *error)
{
    struct rkv_http *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the metrics port");
    *made = (struct rkv_http){
        .options = *options, .bell = -1, .request_count = rkv_descriptors_for_metrics()};
    enum rkv_status status = start(made, error);
    if (status == RKV_OK)
        *http = made;
    else
        rkv_http_stop(made);
    return status;
}

static void stop_thread(struct rkv_http *http)
{
    RKV_ASSERT(!http->thread.started || eventfd_write(http->bell, 1) == 0);
    rkv_thread_join(&http->thread);
}

static bool has_requests(const struct rkv_http *http)
{
    for (unsigned i = 0; i < http->request_count; i++)
        if (http->requests[i].deadline_ns)
            return true;
    return false;
}

void rkv_http_save(struct rkv_http *http, struct rkv_image *image)
{
    stop_thread(http);
    for (uint64_t until_ns = rkv_now_ns() + LAST_REQUESTS_MS * RKV_NS_PER_MS;
         has_requests(http) && rkv_now_ns() < until_ns; rkv_nap())
        serve_clients(http);
    for (unsigned i = 0; i < http->listener_count; i++)
        rkv_image_keep(image, RKV_KEPT_LISTENER, http->listeners[i]);
    http->listener_count = 0;
}

void rkv_http_stop(struct rkv_http *http)
{
    if (!http)
        return;
    stop_thread(http);
    for (unsigned i = 0; i < http->request_count; i++)
        if (http->requests[i].deadline_ns && !http->requests[i].begun)
            close_unbegun(&http->requests[i]);
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    if (http->bell >= 0)
        close(http->bell);
    for (unsigned i = 0; i < http->listener_count; i++)
        close(http->listeners[i]);
    free(http);
}
