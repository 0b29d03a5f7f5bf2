#include "common/transport/name_query.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define POLL_NS_MIN (100 * RKV_NS_PER_US)
#define POLL_NS_MAX (20 * RKV_NS_PER_MS)

struct rkv_name_query {
    char host[256], port[8];
    uint64_t began_ns;
    _Atomic unsigned holders; /* the thread and the owner; the last frees it */
    atomic_bool done;         /* the rest is set */
    int code, system_code;
    struct addrinfo *list;
};

static void destroy(struct rkv_name_query *query)
{
    if (query->done && query->code == 0)
        freeaddrinfo(query->list);
    free(query);
}

static void *run(void *argument)
{
    struct rkv_name_query *query = argument;
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    query->code = getaddrinfo(query->host, query->port, &hints, &query->list);
    query->system_code = errno;
    query->done = true;
    if (--query->holders == 0)
        destroy(query);
    return NULL;
}

enum rkv_status rkv_name_query_start(const char *host, uint16_t port, struct rkv_name_query **query,
                                     struct rkv_error *error)
{
    struct rkv_name_query *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to look up %s", host);
    *made = (struct rkv_name_query){.began_ns = rkv_now_ns(), .holders = 2};
    rkv_format(made->host, sizeof made->host, "%s", host);
    rkv_format(made->port, sizeof made->port, "%u", port);
    /* The thread inherits the mask, and must take none of the program's signals. */
    sigset_t all, before;
    pthread_t thread;
    RKV_ASSERT(sigfillset(&all) == 0 && pthread_sigmask(SIG_SETMASK, &all, &before) == 0);
    int code = pthread_create(&thread, NULL, run, made);
    RKV_ASSERT(pthread_sigmask(SIG_SETMASK, &before, NULL) == 0);
    if (code != 0) {
        free(made);
        return rkv_fail_errno(error, RKV_NO_RESOURCES, code, "start a thread to look up %s", host);
    }
    RKV_ASSERT(pthread_detach(thread) == 0);
    *query = made;
    return RKV_OK;
}

bool rkv_name_query_done(const struct rkv_name_query *query)
{
    return query->done;
}

uint64_t rkv_name_query_wake_ns(const struct rkv_name_query *query)
{
    uint64_t now_ns = rkv_now_ns();
    return now_ns + rkv_min(POLL_NS_MIN + (now_ns - query->began_ns) / 4, POLL_NS_MAX);
}

enum rkv_status rkv_name_query_result(const struct rkv_name_query *query,
                                      const struct addrinfo **list, struct rkv_error *error)
{
    if (query->code == EAI_SYSTEM)
        return rkv_fail_errno(error, RKV_UNAVAILABLE, query->system_code, "look up %s",
                              query->host);
    if (query->code != 0)
        return rkv_fail(error, RKV_UNAVAILABLE, "look up %s: %s", query->host,
                        gai_strerror(query->code));
    *list = query->list;
    return RKV_OK;
}

void rkv_name_query_close(struct rkv_name_query *query, bool inherited)
{
    if (query && (inherited || --query->holders == 0))
        destroy(query);
}
