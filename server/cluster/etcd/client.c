#include "server/cluster/etcd/client.h"

#include <sodium.h>
#include <stdlib.h>

#include "common/auth/secret.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/json.h"

#define PASSWORD_BYTES_MAX 1024
#define TOKEN_BYTES_MAX 4096
#define PATIENCE_MS 120
/* A login costs etcd a bcrypt hash, so it is slower, and is repeated less readily. */
#define LOGIN_PATIENCE_MS 400
#define LOGIN_REST_NS RKV_NS_PER_S

/* It is read for each login, so a new password needs no restart. */
static enum rkv_status read_password(const char *path, char password[PASSWORD_BYTES_MAX + 1],
                                     struct rkv_error *error)
{
    if (rkv_password_read(path, password, PASSWORD_BYTES_MAX + 1, error) == RKV_OK)
        return RKV_OK;
    return rkv_fail_within(error, RKV_INVALID, "etcd's password");
}

enum rkv_status rkv_etcd_check(const struct rkv_registry_options *options, struct rkv_error *error)
{
    if (!*options->user != !*options->password_file)
        return rkv_fail(error, RKV_INVALID, "--etcd-user and --etcd-password-file go together");
    if (!rkv_is_text((struct rkv_bytes){options->user, strlen(options->user)}))
        return rkv_fail(error, RKV_INVALID, "--etcd-user is not text");
    return rkv_gateway_check(options, error);
}

enum rkv_status rkv_etcd_open(struct rkv_etcd *etcd, const struct rkv_registry_options *options,
                              struct rkv_error *error)
{
    char password[PASSWORD_BYTES_MAX + 1];
    *etcd = (struct rkv_etcd){.user = options->user, .password_file = options->password_file};
    enum rkv_status status =
        *options->user ? read_password(options->password_file, password, error) : RKV_OK;
    rkv_secret_wipe(password, sizeof password);
    return status == RKV_OK ? rkv_gateway_open(options, &etcd->gateway, error) : status;
}

static void free_secret(char *text)
{
    if (text)
        rkv_secret_wipe(text, strlen(text));
    free(text);
}

static void log_out(struct rkv_etcd *etcd)
{
    free_secret(etcd->token);
    etcd->token = NULL;
    etcd->logged_in = false;
}

void rkv_etcd_close(struct rkv_etcd *etcd)
{
    log_out(etcd);
    rkv_gateway_close(etcd->gateway);
}

static enum rkv_status keep_token(struct rkv_etcd *etcd, const json_t *reply,
                                  struct rkv_error *error)
{
    const char *token = json_string_value(json_object_get(reply, "token"));
    size_t length = 0;
    while (token && token[length] > ' ' && token[length] <= '~')
        length++;
    if (!length || token[length] || length > TOKEN_BYTES_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "etcd gave no usable token");
    etcd->token = strdup(token);
    return etcd->token ? RKV_OK : rkv_fail(error, RKV_NO_RESOURCES, "no memory for etcd's token");
}

static enum rkv_status ask_for_token(struct rkv_etcd *etcd, uint64_t deadline_ns,
                                     struct rkv_error *error)
{
    char password[PASSWORD_BYTES_MAX + 1], *body = NULL;
    enum rkv_status status = read_password(etcd->password_file, password, error);
    if (status == RKV_OK)
        body = rkv_json_finish(json_pack("{ss ss}", "name", etcd->user, "password", password));
    rkv_secret_wipe(password, sizeof password);
    if (!body)
        return status != RKV_OK ? RKV_DENIED
                                : rkv_fail(error, RKV_NO_RESOURCES, "no memory to log in to etcd");
    struct rkv_gateway_request request = {"auth/authenticate", body, NULL, LOGIN_PATIENCE_MS,
                                          deadline_ns};
    json_t *reply = NULL;
    status = rkv_gateway_post(etcd->gateway, &request, &reply, &etcd->asked_ns, error);
    free_secret(body);
    if (status == RKV_OK)
        status = keep_token(etcd, reply, error);
    json_decref(reply);
    /* So servers can be given their user first, and etcd be told to demand it afterwards. */
    if (status == RKV_INVALID && strstr(error->text, "authentication is not enabled"))
        return RKV_OK;
    return status;
}

static enum rkv_status log_in(struct rkv_etcd *etcd, uint64_t deadline_ns, struct rkv_error *error)
{
    enum rkv_status status = RKV_DENIED;
    if (rkv_now_ns() >= etcd->next_login_ns) {
        status = ask_for_token(etcd, deadline_ns, &etcd->refusal);
        if (status == RKV_DENIED)
            etcd->next_login_ns = rkv_now_ns() + LOGIN_REST_NS;
    }
    etcd->logged_in = status == RKV_OK;
    if (status == RKV_OK)
        return RKV_OK;
    return rkv_fail(error, status, "log in as %s: %s", etcd->user, etcd->refusal.text);
}

static enum rkv_status post(struct rkv_etcd *etcd, struct rkv_gateway_request *request,
                            json_t **reply, struct rkv_error *error)
{
    enum rkv_status status =
        *etcd->user && !etcd->logged_in ? log_in(etcd, request->deadline_ns, error) : RKV_OK;
    if (status != RKV_OK)
        return status;
    request->token = etcd->token;
    return rkv_gateway_post(etcd->gateway, request, reply, &etcd->asked_ns, error);
}

enum rkv_status rkv_etcd_call(struct rkv_etcd *etcd, const char *path, json_t *request,
                              uint64_t deadline_ns, json_t **reply, struct rkv_error *error)
{
    char *body = rkv_json_finish(request);
    *reply = NULL;
    if (!body)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a request to etcd");
    struct rkv_gateway_request sent = {path, body, NULL, PATIENCE_MS, deadline_ns};
    bool had_token = etcd->logged_in;
    enum rkv_status status = post(etcd, &sent, reply, error);
    if (status == RKV_DENIED && had_token) {
        log_out(etcd);
        status = post(etcd, &sent, reply, error);
    }
    /* A fresh token did not help: the user lacks a permission. */
    if (status == RKV_DENIED && etcd->logged_in) {
        log_out(etcd);
        etcd->next_login_ns = rkv_now_ns() + LOGIN_REST_NS;
        rkv_fail(&etcd->refusal, status, "%s", error ? error->text : "permission denied");
    }
    free(body);
    if (status == RKV_OK)
        etcd->revision = rkv_field_or_zero(json_object_get(*reply, "header"), "revision");
    if (status == RKV_DENIED && !*etcd->user)
        return rkv_fail_within(error, status, "--etcd-user and --etcd-password-file are needed");
    return status;
}

json_t *rkv_etcd_status(struct rkv_etcd *etcd, uint64_t deadline_ns)
{
    struct rkv_gateway_request request = {"maintenance/status", "{}", etcd->token, PATIENCE_MS,
                                          deadline_ns};
    json_t *reply = NULL;
    uint64_t asked_ns;
    return rkv_gateway_post(etcd->gateway, &request, &reply, &asked_ns, NULL) == RKV_OK ? reply
                                                                                        : NULL;
}

json_t *rkv_etcd_encode(const char *text)
{
    if (!text)
        return NULL;
    size_t size = strlen(text);
    size_t capacity = sodium_base64_encoded_len(size, sodium_base64_VARIANT_ORIGINAL);
    char *encoded = malloc(capacity);
    if (!encoded)
        return NULL;
    json_t *value = json_string(sodium_bin2base64(encoded, capacity, (const uint8_t *)text, size,
                                                  sodium_base64_VARIANT_ORIGINAL));
    free(encoded);
    return value;
}

enum rkv_status rkv_etcd_decode(const json_t *pair, struct rkv_bytes *value,
                                struct rkv_error *error)
{
    const json_t *field = json_object_get(pair, "value");
    const char *encoded = json_is_string(field) ? json_string_value(field) : "";
    size_t size, length = strlen(encoded);
    uint8_t *data = malloc(length + 1);
    if (!data)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a value from etcd");
    if (sodium_base642bin(data, length + 1, encoded, length, NULL, &size, NULL,
                          sodium_base64_VARIANT_ORIGINAL) != 0) {
        free(data);
        return rkv_fail(error, RKV_PROTOCOL, "etcd sent a value that is not base64");
    }
    *value = (struct rkv_bytes){data, size};
    return RKV_OK;
}
