#include "server/cluster/etcd/endpoint.h"

#include <stdlib.h>
#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/json.h"

#define ETCD_PORT 2379

/* The codes of gRPC that say more than "not now". */
enum {
    GRPC_INVALID_ARGUMENT = 3,
    GRPC_NOT_FOUND = 5,
    GRPC_PERMISSION_DENIED = 7,
    GRPC_FAILED_PRECONDITION = 9,
    GRPC_OUT_OF_RANGE = 11,
    GRPC_UNAUTHENTICATED = 16,
};

static size_t receive(char *data, size_t one, size_t size, void *context)
{
    struct rkv_endpoint *endpoint = context;
    (void)one;
    if (size > RKV_ETCD_REPLY_BYTES_MAX - endpoint->size)
        return 0;
    char *grown = realloc(endpoint->received, endpoint->size + size + 1);
    if (!grown)
        return 0;
    memcpy(grown + endpoint->size, data, size);
    endpoint->received = grown;
    endpoint->size += size;
    grown[endpoint->size] = '\0';
    return size;
}

enum rkv_status rkv_endpoint_name(struct rkv_endpoint *endpoint, struct rkv_bytes url,
                                  const struct rkv_registry_options *options,
                                  struct rkv_error *error)
{
    bool needs_tls = *options->ca_file || *options->cert_file;
    char text[sizeof endpoint->url + 1];
    struct rkv_shard place;
    if (memchr(url.data, '@', url.size))
        return rkv_fail(error, RKV_INVALID,
                        "an etcd URL may hold no user or password; use --etcd-user and "
                        "--etcd-password-file");
    size_t length = rkv_format(text, sizeof text, "%.*s", (int)url.size, (const char *)url.data);
    if (length && text[length - 1] == '/')
        text[length - 1] = '\0';
    bool tls = strncasecmp(text, "https://", strlen("https://")) == 0;
    const char *scheme = tls ? "https://" : "http://";
    if (strncasecmp(text, scheme, strlen(scheme)) != 0 ||
        rkv_shard_parse(text + strlen(scheme), &place, NULL) != RKV_OK)
        return rkv_fail(error, RKV_INVALID,
                        "the etcd URL \"%.80s\" is not http://HOST[:PORT] or https://HOST[:PORT]",
                        text);
    if (needs_tls && !tls)
        return rkv_fail(error, RKV_INVALID,
                        "files for TLS are named, but the etcd URL %s does not begin with https://",
                        text);
    const char *address = text + strlen(scheme), *bracket = strchr(address, ']');
    if (strchr(bracket ? bracket : address, ':'))
        rkv_format(endpoint->url, sizeof endpoint->url, "%s%s", scheme, place.name);
    else
        rkv_format(endpoint->url, sizeof endpoint->url, "%s%s:%d", scheme, address, ETCD_PORT);
    return RKV_OK;
}

static bool set_text(CURL *curl, CURLoption option, const char *text)
{
    return curl_easy_setopt(curl, option, text) == CURLE_OK;
}

static bool set_number(CURL *curl, CURLoption option, long number)
{
    return curl_easy_setopt(curl, option, number) == CURLE_OK;
}

static bool configure(struct rkv_endpoint *endpoint, const struct rkv_registry_options *options)
{
    CURL *curl = endpoint->curl;
    bool ok = set_text(curl, CURLOPT_PROXY, "") && set_number(curl, CURLOPT_NOSIGNAL, 1) &&
              set_number(curl, CURLOPT_DNS_CACHE_TIMEOUT, 1) && /* so that a moved etcd is found */
              set_number(curl, CURLOPT_HTTP_VERSION, CURL_HTTP_VERSION_1_1) &&
              set_number(curl, CURLOPT_SSLVERSION, CURL_SSLVERSION_TLSv1_2) &&
              curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, endpoint->curl_error) == CURLE_OK &&
              curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive) == CURLE_OK &&
              curl_easy_setopt(curl, CURLOPT_WRITEDATA, endpoint) == CURLE_OK;
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    /* Or giving up on a request would wait for its name to resolve. */
    ok = ok && set_number(curl, CURLOPT_QUICK_EXIT, 1);
#endif
    /* The named authority is trusted in place of the system's, not beside them. */
    if (*options->ca_file)
        ok = ok && set_text(curl, CURLOPT_CAINFO, options->ca_file) &&
             set_text(curl, CURLOPT_CAPATH, NULL);
    if (*options->cert_file)
        ok = ok && set_text(curl, CURLOPT_SSLCERT, options->cert_file) &&
             set_text(curl, CURLOPT_SSLKEY, options->key_file) &&
             set_text(curl, CURLOPT_KEYPASSWD, ""); /* or OpenSSL asks the terminal for one */
    return ok;
}

enum rkv_status rkv_endpoint_open(struct rkv_endpoint *endpoint,
                                  const struct rkv_registry_options *options,
                                  struct rkv_error *error)
{
    endpoint->curl = curl_easy_init();
    if (!endpoint->curl || !configure(endpoint, options))
        return rkv_fail(error, RKV_NO_RESOURCES, "libcurl could not be set up for %s",
                        endpoint->url);
    return RKV_OK;
}

void rkv_endpoint_close(struct rkv_endpoint *endpoint)
{
    curl_easy_cleanup(endpoint->curl);
    free(endpoint->received);
}

bool rkv_endpoint_prepare(struct rkv_endpoint *endpoint, const char *path, const char *body,
                          struct curl_slist *headers)
{
    char url[sizeof endpoint->url + 32];
    rkv_format(url, sizeof url, "%s/v3/%s", endpoint->url, path);
    endpoint->size = 0;
    endpoint->curl_error[0] = '\0';
    return set_text(endpoint->curl, CURLOPT_URL, url) &&
           set_text(endpoint->curl, CURLOPT_POSTFIELDS, body) &&
           curl_easy_setopt(endpoint->curl, CURLOPT_HTTPHEADER, headers) == CURLE_OK;
}

/* Quotes the first line of what etcd, or whatever is in its place, said. */
static enum rkv_status quote(enum rkv_status status, const char *words, struct rkv_error *error)
{
    int length = 0;
    while (length < 160 && words[length] >= ' ' && words[length] <= '~')
        length++;
    return rkv_fail(error, status, "%.*s", length, words);
}

static enum rkv_status refusal(const json_t *fault, struct rkv_error *error)
{
    const char *words = json_string_value(json_object_get(fault, "message"));
    enum rkv_status status = RKV_BUSY;
    switch (rkv_field_or_zero(fault, "code") | rkv_field_or_zero(fault, "grpc_code")) {
    case GRPC_NOT_FOUND:
        status = RKV_NOT_FOUND;
        break;
    case GRPC_PERMISSION_DENIED:
    case GRPC_UNAUTHENTICATED:
        status = RKV_DENIED;
        break;
    case GRPC_INVALID_ARGUMENT:
    case GRPC_FAILED_PRECONDITION:
    case GRPC_OUT_OF_RANGE:
        status = RKV_INVALID;
        break;
    default:
        break;
    }
    /* etcd gives these no code of their own. */
    if (words && (strstr(words, "authentication failed") || strstr(words, "user name is empty") ||
                  strstr(words, "auth store is old") || strstr(words, "invalid auth token")))
        status = RKV_DENIED;
    if (words && strstr(words, "database space exceeded"))
        return rkv_fail(error, RKV_FULL, RKV_ETCD_IS_FULL);
    if (words && strstr(words, "no leader"))
        return rkv_fail(error, RKV_BUSY, "it has no leader, for want of a quorum of its members");
    return quote(status, words ? words : "an error with no message", error);
}

enum rkv_status rkv_endpoint_result(struct rkv_endpoint *endpoint, CURLcode code, json_t **reply,
                                    struct rkv_error *error)
{
    long http = 0;
    if (code == CURLE_WRITE_ERROR)
        return rkv_fail(error, RKV_UNAVAILABLE, "the reply is over %d bytes",
                        RKV_ETCD_REPLY_BYTES_MAX);
    if (code == CURLE_OK)
        code = curl_easy_getinfo(endpoint->curl, CURLINFO_RESPONSE_CODE, &http);
    if (code != CURLE_OK)
        return quote(RKV_UNAVAILABLE,
                     code != CURLE_COULDNT_CONNECT && *endpoint->curl_error
                         ? endpoint->curl_error
                         : curl_easy_strerror(code),
                     error);
    const char *text = endpoint->size ? endpoint->received : "";
    json_t *root = json_loadb(text, endpoint->size, JSON_DISABLE_EOF_CHECK, NULL);
    /* A streaming call wraps its answer, or its error. */
    json_t *result = json_object_get(root, "result"), *fault = json_object_get(root, "error");
    json_t *answer = result ? result : root;
    enum rkv_status status = RKV_OK;
    if (http == 200 && json_is_object(json_object_get(answer, "header")))
        *reply = json_incref(answer);
    else if (fault || json_object_get(root, "code"))
        status = refusal(json_is_object(fault) ? fault : root, error);
    else if (http == 404)
        status = rkv_fail(error, RKV_UNAVAILABLE,
                          "HTTP 404: its gRPC gateway is off (start etcd with "
                          "--enable-grpc-gateway=true), or this is not its client URL");
    else if (http == 200)
        status = rkv_fail(error, RKV_UNAVAILABLE, "the reply is not etcd's");
    else
        status = rkv_fail_within(error, quote(RKV_UNAVAILABLE, text, error), "HTTP %ld", http);
    json_decref(root);
    return status;
}
