#include "server/cluster/etcd/gateway.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/etcd/endpoint.h"
#include "server/cluster/json.h"

/* etcd loses what it had forwarded to a leader that died, and says so only after seconds. So a
 * request is sent afresh after this long, and after twice as long the next time. */
#define RESEND_NS RKV_NS_PER_S
#define REST_NS (100 * RKV_NS_PER_MS) /* after an endpoint has said "not now" */

enum attempt_state {
    ATTEMPT_READY,
    ATTEMPT_AWAITS_REPLY,
    ATTEMPT_GIVEN_UP,
};

/* How one endpoint has fared in one call. */
struct attempt {
    enum attempt_state state;
    unsigned sends;
    uint64_t asked_ns;
    uint64_t due_ns; /* when it may be asked, or asked afresh */
    struct rkv_error error;
};

struct rkv_gateway {
    CURLM *multi; /* it keeps the connections */
    unsigned count, favourite;
    uint64_t etcd_id; /* of the etcd cluster that answered first */
    struct rkv_endpoint endpoints[RKV_ENDPOINTS_MAX];
};

struct gateway_call {
    struct rkv_gateway *gateway;
    const struct rkv_gateway_request *request;
    struct curl_slist *headers;
    uint64_t widen_ns; /* when one more endpoint may be asked */
    struct attempt attempts[RKV_ENDPOINTS_MAX];
};

/* ---- Opening ---- */

static CURLcode curl_readiness;

static void ready_curl(void)
{
    curl_readiness = curl_global_init(CURL_GLOBAL_DEFAULT);
}

static enum rkv_status check_files(const struct rkv_registry_options *options,
                                   struct rkv_error *error)
{
    const char *paths[] = {options->ca_file, options->cert_file, options->key_file};
    for (unsigned i = 0; i < RKV_COUNT(paths); i++)
        if (*paths[i] && access(paths[i], R_OK) != 0)
            return rkv_fail_errno(error, RKV_INVALID, errno, "read %s", paths[i]);
    return RKV_OK;
}

static enum rkv_status name_endpoints(struct rkv_gateway *gateway,
                                      const struct rkv_registry_options *options,
                                      struct rkv_error *error)
{
    const char *between = ", \t";
    for (const char *at = options->endpoints; *(at += strspn(at, between));) {
        struct rkv_bytes url = {at, strcspn(at, between)};
        if (gateway->count == RKV_ENDPOINTS_MAX)
            return rkv_fail(error, RKV_INVALID, "there are more than %d etcd URLs",
                            RKV_ENDPOINTS_MAX);
        enum rkv_status status =
            rkv_endpoint_name(&gateway->endpoints[gateway->count++], url, options, error);
        if (status != RKV_OK)
            return status;
        at += url.size;
    }
    return gateway->count ? RKV_OK : rkv_fail(error, RKV_INVALID, "no etcd URL is named");
}

enum rkv_status rkv_gateway_check(const struct rkv_registry_options *options,
                                  struct rkv_error *error)
{
    if (!*options->cert_file != !*options->key_file)
        return rkv_fail(error, RKV_INVALID, "--etcd-cert-file and --etcd-key-file go together");
    struct rkv_gateway unopened = {0};
    return name_endpoints(&unopened, options, error);
}

enum rkv_status rkv_gateway_open(const struct rkv_registry_options *options,
                                 struct rkv_gateway **gateway, struct rkv_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RKV_ASSERT(pthread_once(&once, ready_curl) == 0);
    if (curl_readiness != CURLE_OK)
        return rkv_fail(error, RKV_NO_RESOURCES, "start libcurl: %s",
                        curl_easy_strerror(curl_readiness));
    struct rkv_gateway *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a client of etcd");
    made->multi = curl_multi_init();
    enum rkv_status status = made->multi ? check_files(options, error)
                                         : rkv_fail(error, RKV_NO_RESOURCES, "start libcurl");
    if (status == RKV_OK)
        status = name_endpoints(made, options, error);
    for (unsigned i = 0; status == RKV_OK && i < made->count; i++)
        status = rkv_endpoint_open(&made->endpoints[i], options, error);
    if (status == RKV_OK)
        *gateway = made;
    else
        rkv_gateway_close(made);
    return status;
}

void rkv_gateway_close(struct rkv_gateway *gateway)
{
    if (!gateway)
        return;
    for (unsigned i = 0; i < gateway->count; i++)
        rkv_endpoint_close(&gateway->endpoints[i]);
    curl_multi_cleanup(gateway->multi);
    free(gateway);
}

/* ---- Calling ---- */

/* If the reply has not come, this closes the connection. */
static void stop(struct gateway_call *call, unsigned i)
{
    CURL *curl = call->gateway->endpoints[i].curl;
    RKV_ASSERT(curl_multi_remove_handle(call->gateway->multi, curl) == CURLM_OK);
    call->attempts[i].state = ATTEMPT_READY;
}

static void ask(struct gateway_call *call, unsigned i, uint64_t now_ns)
{
    struct rkv_endpoint *endpoint = &call->gateway->endpoints[i];
    struct attempt *attempt = &call->attempts[i];
    if (!rkv_endpoint_prepare(endpoint, call->request->path, call->request->body, call->headers) ||
        curl_multi_add_handle(call->gateway->multi, endpoint->curl) != CURLM_OK) {
        attempt->state = ATTEMPT_GIVEN_UP;
        rkv_fail(&attempt->error, RKV_NO_RESOURCES, "no memory for a request");
        return;
    }
    if (!attempt->sends) {
        rkv_fail(&attempt->error, RKV_TIMEOUT, "no reply in time");
        call->widen_ns = now_ns + call->request->patience_ms * RKV_NS_PER_MS;
    }
    attempt->state = ATTEMPT_AWAITS_REPLY;
    attempt->asked_ns = now_ns;
    attempt->due_ns = now_ns + (RESEND_NS << rkv_min(attempt->sends++, 2));
}

/* Sends what is due. Returns when to look again, or UINT64_MAX with no endpoint left. */
static uint64_t send_due(struct gateway_call *call, uint64_t now_ns)
{
    uint64_t next_ns = UINT64_MAX;
    for (unsigned n = 0; n < call->gateway->count; n++) {
        unsigned i = (call->gateway->favourite + n) % call->gateway->count;
        struct attempt *attempt = &call->attempts[i];
        if (!attempt->sends)
            attempt->due_ns = call->widen_ns;
        if (attempt->state == ATTEMPT_AWAITS_REPLY && now_ns >= attempt->due_ns)
            stop(call, i);
        if (attempt->state == ATTEMPT_READY && now_ns >= attempt->due_ns)
            ask(call, i, now_ns);
        if (attempt->state != ATTEMPT_GIVEN_UP)
            next_ns = rkv_min(next_ns, attempt->due_ns);
    }
    return next_ns;
}

/* Two etcd clusters in one list would each elect primaries. */
static enum rkv_status check_origin(struct rkv_gateway *gateway, const json_t *reply,
                                    struct rkv_error *error)
{
    uint64_t id = rkv_field_or_zero(json_object_get(reply, "header"), "cluster_id");
    if (!gateway->etcd_id)
        gateway->etcd_id = id;
    if (!id || id == gateway->etcd_id)
        return RKV_OK;
    return rkv_fail(error, RKV_UNAVAILABLE,
                    "it belongs to another etcd cluster than the one that answered first");
}

/* RKV_UNAVAILABLE if the call must go on. */
static enum rkv_status take_result(struct gateway_call *call, unsigned i, CURLcode code,
                                   json_t **reply)
{
    struct attempt *attempt = &call->attempts[i];
    json_t *answer = NULL;
    stop(call, i);
    enum rkv_status status =
        rkv_endpoint_result(&call->gateway->endpoints[i], code, &answer, &attempt->error);
    if (status == RKV_OK)
        status = check_origin(call->gateway, answer, &attempt->error);
    if (status != RKV_BUSY && status != RKV_UNAVAILABLE) {
        *reply = answer;
        return status;
    }
    json_decref(answer);
    attempt->state = status == RKV_BUSY ? ATTEMPT_READY : ATTEMPT_GIVEN_UP;
    attempt->due_ns = rkv_now_ns() + REST_NS;
    call->widen_ns = 0;
    return RKV_UNAVAILABLE;
}

/* RKV_UNAVAILABLE, or the verdict of the endpoint *winner. */
static enum rkv_status run(struct gateway_call *call, json_t **reply, unsigned *winner)
{
    struct rkv_gateway *gateway = call->gateway;
    for (uint64_t now_ns; (now_ns = rkv_now_ns()) < call->request->deadline_ns;) {
        uint64_t next_ns = send_due(call, now_ns);
        if (next_ns == UINT64_MAX)
            break;
        next_ns = rkv_max(rkv_min(next_ns, call->request->deadline_ns), now_ns);
        int left, wait_ms = (int)((next_ns - now_ns) / RKV_NS_PER_MS) + 1;
        if (curl_multi_poll(gateway->multi, NULL, 0, wait_ms, NULL) != CURLM_OK ||
            curl_multi_perform(gateway->multi, &left) != CURLM_OK)
            break;
        for (CURLMsg *done; (done = curl_multi_info_read(gateway->multi, &left));) {
            for (*winner = 0; gateway->endpoints[*winner].curl != done->easy_handle;)
                ++*winner;
            enum rkv_status status = take_result(call, *winner, done->data.result, reply);
            if (status != RKV_UNAVAILABLE)
                return status;
        }
    }
    return RKV_UNAVAILABLE;
}

static enum rkv_status explain_silence(const struct gateway_call *call, struct rkv_error *error)
{
    char text[RKV_ERROR_BYTES] = "";
    size_t used = 0;
    for (unsigned i = 0; i < call->gateway->count; i++)
        if (*call->attempts[i].error.text)
            used += rkv_format(text + used, sizeof text - used, "%s%s: %s", used ? "; " : "",
                               call->gateway->endpoints[i].url, call->attempts[i].error.text);
    return rkv_fail(error, RKV_UNAVAILABLE, "etcd did not answer: %s", used ? text : "out of time");
}

static struct curl_slist *make_headers(const char *token)
{
    char *line = NULL;
    if (token && asprintf(&line, "Authorization: %s", token) < 0)
        return NULL;
    /* An empty Expect saves a long request one round trip. With `hasleader`, a member of etcd that
     * has no leader says so at once, where it would be silent. */
    struct curl_slist *headers = curl_slist_append(NULL, "Content-Type: application/json");
    if (headers && (!curl_slist_append(headers, "Expect:") ||
                    !curl_slist_append(headers, "Grpc-Metadata-hasleader: true") ||
                    (line && !curl_slist_append(headers, line)))) {
        curl_slist_free_all(headers);
        headers = NULL;
    }
    free(line);
    return headers;
}

enum rkv_status rkv_gateway_post(struct rkv_gateway *gateway,
                                 const struct rkv_gateway_request *request, json_t **reply,
                                 uint64_t *asked_ns, struct rkv_error *error)
{
    struct gateway_call call = {gateway, request, .headers = make_headers(request->token)};
    if (!call.headers)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a request to etcd");
    unsigned winner = 0;
    enum rkv_status status = run(&call, reply, &winner);
    for (unsigned i = 0; i < gateway->count; i++)
        if (call.attempts[i].state == ATTEMPT_AWAITS_REPLY)
            stop(&call, i);
    curl_slist_free_all(call.headers);
    if (status == RKV_UNAVAILABLE) {
        /* Or a silent endpoint would fail every call that is too short to reach another. */
        RKV_ASSERT(gateway->count);
        gateway->favourite = (gateway->favourite + 1) % gateway->count;
        return explain_silence(&call, error);
    }
    gateway->favourite = winner;
    *asked_ns = call.attempts[winner].asked_ns;
    if (status == RKV_OK)
        return RKV_OK;
    return rkv_fail(error, status, "etcd at %s refused: %s", gateway->endpoints[winner].url,
                    call.attempts[winner].error.text);
}
