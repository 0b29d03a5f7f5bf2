#include "client/connect/url.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define NAMESPACE "namespace="
#define READS "reads="

static const char *const read_sources[] = {
    [RKV_READS_PRIMARY] = "primary", [RKV_READS_REPLICA] = "replica", [RKV_READS_ANY] = "any"};

static const char *const schemes[] = {
    [RKV_SCHEME_BEST] = "rkv://", [RKV_SCHEME_RDMA] = "rdma://",   [RKV_SCHEME_TCP] = "tcp://",
    [RKV_SCHEME_TLS] = "tls://",  [RKV_SCHEME_LOCAL] = "local://",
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
        status = rkv_fail(error, RKV_INVALID,
                          "it must begin with rkv://, rdma://, tcp://, tls:// or local://");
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

static enum rkv_status parse_servers(const char *text, struct rkv_url_list *list,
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

const char *rkv_read_source_name(enum rkv_read_source source)
{
    return read_sources[source];
}

static bool begins_with(const char *text, const char *start)
{
    return strncasecmp(text, start, strlen(start)) == 0;
}

size_t rkv_url_bytes_before_namespace(const char *text)
{
    const char *query = strchr(text, '?');
    /* A socket's path may have a '?' of its own. */
    while (query && begins_with(text, schemes[RKV_SCHEME_LOCAL]) &&
           !begins_with(query + 1, NAMESPACE) && !begins_with(query + 1, READS))
        query = strchr(query + 1, '?');
    return query ? (size_t)(query - text) : strlen(text);
}

static enum rkv_status parse_namespace(const char *value, struct rkv_namespace_name *name,
                                       struct rkv_error *error)
{
    enum rkv_status status =
        rkv_namespace_name_parse((struct rkv_bytes){value, strlen(value)}, name, error);
    if (strcmp(value, RKV_DEFAULT_NAMESPACE) == 0)
        *name = (struct rkv_namespace_name){""};
    return status;
}

static enum rkv_status parse_reads(const char *value, enum rkv_read_source *source,
                                   struct rkv_error *error)
{
    for (unsigned i = 0; i < RKV_COUNT(read_sources); i++) {
        if (strcasecmp(value, read_sources[i]) == 0) {
            *source = (enum rkv_read_source)i;
            return RKV_OK;
        }
    }
    return rkv_fail(error, RKV_INVALID, READS " takes primary, replica or any");
}

/* Of what follows the '?', which it cuts up. */
static enum rkv_status parse_parameters(char *query, struct rkv_url_list *list,
                                        struct rkv_error *error)
{
    unsigned namespaces = 0, reads = 0;
    enum rkv_status status = RKV_OK;
    for (const char *one; status == RKV_OK && (one = strsep(&query, "&"));) {
        bool is_namespace = begins_with(one, NAMESPACE);
        if (!is_namespace && !begins_with(one, READS))
            return rkv_fail(error, RKV_INVALID,
                            "only " NAMESPACE "NAME and " READS "primary|replica|any may follow "
                            "the '?', with '&' between them");
        if (++*(is_namespace ? &namespaces : &reads) > 1 || strpbrk(one, ",?") ||
            strstr(one, "/alone"))
            return rkv_fail(error, RKV_INVALID,
                            "?%s goes once, at the very end; put '&' between parameters",
                            is_namespace ? NAMESPACE "NAME" : READS "SOURCE");
        status = is_namespace
                     ? parse_namespace(one + strlen(NAMESPACE), &list->namespace_name, error)
                     : parse_reads(one + strlen(READS), &list->reads, error);
    }
    return status;
}

enum rkv_status rkv_url_list_parse(const char *text, struct rkv_url_list *list,
                                   struct rkv_error *error)
{
    size_t bytes = rkv_url_bytes_before_namespace(text);
    char *servers = strdup(text);
    if (!servers)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the addresses");
    servers[bytes] = '\0';
    enum rkv_status status =
        text[bytes] && parse_parameters(servers + bytes + 1, list, error) != RKV_OK
            ? rkv_fail_within(error, RKV_INVALID, "address \"%.200s\"", text)
            : parse_servers(servers, list, error);
    free(servers);
    if (status == RKV_OK && list->alone && list->reads != RKV_READS_PRIMARY)
        return rkv_fail(error, RKV_INVALID,
                        "address \"%.200s\": it reaches one server alone, and " READS
                        "%s needs the "
                        "whole cluster; use rkv://HOST:PORT",
                        text, read_sources[list->reads]);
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

bool rkv_url_has_address(const struct rkv_url *url, const union rkv_address *address)
{
    for (size_t i = 0; i < url->address_count; i++)
        if (same_address(&url->addresses[i], address))
            return true;
    return false;
}

bool rkv_url_shares_address(const struct rkv_url *a, const struct rkv_url *b)
{
    for (size_t i = 0; i < a->address_count; i++)
        if (rkv_url_has_address(b, &a->addresses[i]))
            return true;
    return false;
}

bool rkv_url_has_name(const struct rkv_url *url)
{
    return url->scheme != RKV_SCHEME_LOCAL && !strchr(url->place, ':') &&
           !inet_aton(url->place, &(struct in_addr){0});
}

static enum rkv_status take_addresses(struct rkv_url *url, const struct addrinfo *list,
                                      struct rkv_error *error)
{
    union rkv_address found[RKV_URL_ADDRESSES_MAX] = {0};
    size_t count = 0;
    for (const struct addrinfo *at = list; at && count < RKV_COUNT(found); at = at->ai_next) {
        if (at->ai_family != AF_INET && at->ai_family != AF_INET6)
            continue;
        memcpy(&found[count], at->ai_addr, at->ai_addrlen);
        if (url->address_count > 0 && same_address(&found[count], url->addresses)) {
            found[count] = found[0];
            memcpy(found, at->ai_addr, at->ai_addrlen);
        }
        count++;
    }
    if (count == 0)
        return rkv_fail(error, RKV_UNAVAILABLE, "%s has no IP address", url->place);
    memcpy(url->addresses, found, sizeof found);
    url->address_count = count;
    return RKV_OK;
}

enum rkv_status rkv_url_adopt(struct rkv_url *url, const struct rkv_name_query *query,
                              struct rkv_error *error)
{
    const struct addrinfo *list;
    enum rkv_status status = rkv_name_query_result(query, &list, error);
    return status == RKV_OK ? take_addresses(url, list, error) : status;
}

static enum rkv_status parse_address(struct rkv_url *url, struct rkv_error *error)
{
    char port[8];
    rkv_format(port, sizeof port, "%u", url->port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                                   .ai_flags = AI_NUMERICSERV | AI_NUMERICHOST};
    struct addrinfo *list;
    if (getaddrinfo(url->place, port, &hints, &list) != 0)
        return rkv_fail(error, RKV_INVALID, "[%s] is not an IPv6 address", url->place);
    enum rkv_status status = take_addresses(url, list, error);
    freeaddrinfo(list);
    return status;
}

enum rkv_status rkv_url_resolve_by(struct rkv_url *url, uint64_t deadline_ns,
                                   struct rkv_error *error)
{
    if (!rkv_url_has_name(url))
        return url->scheme == RKV_SCHEME_LOCAL ? RKV_OK : parse_address(url, error);
    struct rkv_name_query *query;
    enum rkv_status status = rkv_name_query_start(url->place, url->port, &query, error);
    if (status != RKV_OK)
        return status;
    url->asked_ns = rkv_now_ns();
    for (uint64_t now_ns; !rkv_name_query_done(query) && (now_ns = rkv_now_ns()) < deadline_ns;) {
        struct timespec pause =
            rkv_timespec(rkv_min(rkv_name_query_wake_ns(query), deadline_ns) - now_ns);
        (void)nanosleep(&pause, NULL); /* cut short, it only looks sooner */
    }
    status =
        rkv_name_query_done(query)
            ? rkv_url_adopt(url, query, error)
            : rkv_fail(error, RKV_UNAVAILABLE, "look up %s: no answer came in time", url->place);
    rkv_name_query_close(query, false);
    return status;
}

enum rkv_status rkv_url_resolve(struct rkv_url *url, struct rkv_error *error)
{
    return rkv_url_resolve_by(url, UINT64_MAX, error);
}
