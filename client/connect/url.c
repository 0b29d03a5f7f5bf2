#include "client/connect/url.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"

static const char *const schemes[] = {
    [RKV_SCHEME_BEST] = "rkv://",
    [RKV_SCHEME_RDMA] = "rdma://",
    [RKV_SCHEME_TCP] = "tcp://",
    [RKV_SCHEME_LOCAL] = "local://",
};

static enum rkv_status parse_path(const char *path, struct rkv_url *url, struct rkv_error *error)
{
    if (path[0] != '/')
        return rkv_fail(error, RKV_INVALID,
                        "the socket's path must be absolute, as in local:///run/rdmakv.sock");
    if (strlen(path) >= RKV_SOCKET_PATH_BYTES)
        return rkv_fail(error, RKV_INVALID, "the socket's path has %zu bytes; the limit is %d",
                        strlen(path), RKV_SOCKET_PATH_BYTES - 1);
    rkv_format(url->place, sizeof url->place, "%s", path);
    return RKV_OK;
}

static enum rkv_status parse_port(const char *rest, struct rkv_url *url, struct rkv_error *error)
{
    char digits[8] = "";
    uint64_t port = RKV_DEFAULT_PORT;
    size_t bytes = strcspn(rest, "/");
    if (strlen(rest + bytes) > 1 || (bytes > 0 && rest[0] != ':'))
        return rkv_fail(error, RKV_INVALID, "only :PORT may follow the host, and then /alone");
    if (bytes > 0) {
        if (bytes <= sizeof digits)
            memcpy(digits, rest + 1, bytes - 1);
        if (!rkv_parse_count(digits, &port) || port == 0 || port > UINT16_MAX)
            return rkv_fail(error, RKV_INVALID, "the port must be a number from 1 to 65535");
    }
    url->port = (uint16_t)port;
    return RKV_OK;
}

static enum rkv_status parse_host(const char *host, struct rkv_url *url, struct rkv_error *error)
{
    if (strchr(host, ','))
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "a list of servers is not supported here; give one");
    bool bracketed = host[0] == '[';
    if (!bracketed && strchr(host, ':') != strrchr(host, ':'))
        return rkv_fail(error, RKV_INVALID, "put an IPv6 address in brackets, as in [::1]:7477");
    host += bracketed;
    size_t bytes = strcspn(host, bracketed ? "]" : ":/");
    if (bracketed && host[bytes] != ']')
        return rkv_fail(error, RKV_INVALID, "the IPv6 address lacks its closing bracket");
    if (bytes == 0 || bytes >= sizeof url->place)
        return rkv_fail(error, RKV_INVALID, "the host has %zu bytes; use 1 to %zu", bytes,
                        sizeof url->place - 1);
    for (size_t i = 0; i < bytes; i++) {
        if ((unsigned char)host[i] <= ' ' || strchr("@?#[]", host[i]))
            return rkv_fail(error, RKV_INVALID, "a host cannot contain '%c'", host[i]);
    }
    memcpy(url->place, host, bytes);
    return parse_port(host + bytes + bracketed, url, error);
}

enum rkv_status rkv_url_parse(const char *text, struct rkv_url *url, struct rkv_error *error)
{
    struct rkv_url built = {0};
    size_t scheme = 0;
    while (scheme < RKV_COUNT(schemes) &&
           strncasecmp(text, schemes[scheme], strlen(schemes[scheme])) != 0)
        scheme++;
    enum rkv_status status;
    if (scheme == RKV_COUNT(schemes))
        status =
            rkv_fail(error, RKV_INVALID, "it must begin with rkv://, rdma://, tcp:// or local://");
    else if (scheme == RKV_SCHEME_LOCAL)
        status = parse_path(text + strlen(schemes[scheme]), &built, error);
    else
        status = parse_host(text + strlen(schemes[scheme]), &built, error);
    if (status != RKV_OK)
        return rkv_fail_within(error, status, "address \"%.200s\"", text);
    built.scheme = (enum rkv_scheme)scheme;
    rkv_format(built.text, sizeof built.text, "%s", text);
    *url = built;
    return RKV_OK;
}

enum rkv_status rkv_url_list_parse(const char *text, struct rkv_url_list *list,
                                   struct rkv_error *error)
{
    static const char suffix[] = "/alone";
    const char *mark = strstr(text, "://");
    bool local =
        strncasecmp(text, schemes[RKV_SCHEME_LOCAL], strlen(schemes[RKV_SCHEME_LOCAL])) == 0;
    bool has_hosts = mark && !local;
    size_t count = 1;
    for (const char *at = text; has_hosts && *at; at++)
        count += *at == ',';
    if (count > RKV_SHARDS_MAX)
        return rkv_fail(error, RKV_INVALID, "the address lists %zu servers; the limit is %d", count,
                        RKV_SHARDS_MAX);
    list->urls = calloc(count, sizeof *list->urls);
    if (!list->urls)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the addresses");
    list->count = (unsigned)count;
    list->alone = local;
    if (!has_hosts)
        return rkv_url_parse(text, list->urls, error);

    const char *host = mark + strlen("://"), *slash = strchr(host, '/');
    list->alone = slash && strcasecmp(slash, suffix) == 0;
    if (list->alone && count > 1)
        return rkv_fail(error, RKV_INVALID, "address \"%.200s\": %s goes with one server", text,
                        suffix);
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < count; i++) {
        char one[2 * sizeof list->urls->text];
        size_t bytes = strcspn(host, list->alone ? "/" : ",");
        rkv_format(one, sizeof one, "%.*s://%.*s", (int)(mark - text), text, (int)bytes, host);
        if (i > 0 && strstr(one + (mark - text) + 1, "://"))
            return rkv_fail(error, RKV_INVALID,
                            "address \"%.200s\": give the scheme once, as in rkv://a:1,b:2", text);
        status = rkv_url_parse(one, &list->urls[i], error);
        host += bytes + (host[bytes] == ',');
        host += strspn(host, " ");
    }
    return status;
}

void rkv_url_of_shard(enum rkv_scheme scheme, const struct rkv_shard *shard, struct rkv_url *url)
{
    *url = (struct rkv_url){.scheme = scheme, .port = shard->port};
    rkv_format(url->place, sizeof url->place, "%s", shard->host);
    rkv_format(url->text, sizeof url->text, "%s%s", schemes[scheme], shard->name);
}

bool rkv_url_same_server(const struct rkv_url *a, const struct rkv_url *b)
{
    return a->port == b->port && strcasecmp(a->place, b->place) == 0;
}

static bool same_address(const union rkv_address *a, const union rkv_address *b)
{
    if (a->any.sa_family != b->any.sa_family)
        return false;
    return a->any.sa_family == AF_INET ? a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr
                                       : IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

bool rkv_url_shares_address(const struct rkv_url *a, const struct rkv_url *b)
{
    for (size_t i = 0; i < a->address_count; i++)
        for (size_t j = 0; j < b->address_count; j++)
            if (same_address(&a->addresses[i], &b->addresses[j]))
                return true;
    return false;
}

enum rkv_status rkv_url_resolve(struct rkv_url *url, struct rkv_error *error)
{
    if (url->scheme == RKV_SCHEME_LOCAL)
        return RKV_OK;
    char port[8];
    rkv_format(port, sizeof port, "%u", url->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    if (strchr(url->place, ':'))
        hints.ai_flags |= AI_NUMERICHOST;
    struct addrinfo *list;
    int code = getaddrinfo(url->place, port, &hints, &list);
    if (code == EAI_SYSTEM)
        return rkv_fail_errno(error, RKV_UNAVAILABLE, errno, "look up %s", url->place);
    if (code != 0 && hints.ai_flags & AI_NUMERICHOST)
        return rkv_fail(error, RKV_INVALID, "[%s] is not an IPv6 address", url->place);
    if (code != 0)
        return rkv_fail(error, RKV_UNAVAILABLE, "look up %s: %s", url->place, gai_strerror(code));
    url->address_count = 0;
    for (struct addrinfo *at = list; at; at = at->ai_next) {
        if (url->address_count < RKV_URL_ADDRESSES_MAX &&
            (at->ai_family == AF_INET || at->ai_family == AF_INET6))
            memcpy(&url->addresses[url->address_count++], at->ai_addr, at->ai_addrlen);
    }
    freeaddrinfo(list);
    if (url->address_count == 0)
        return rkv_fail(error, RKV_UNAVAILABLE, "%s has no IP address", url->place);
    return RKV_OK;
}
