#include "tests/stress/drivers/call.h"

#include <inttypes.h>
#include <stdlib.h>

#include "tests/support/drivers/pattern.h"

#define NUMBER_BYTES 24

static size_t length_of(int64_t value)
{
    return (size_t)value & (((size_t)1 << CALL_LENGTH_BITS) - 1);
}

static bool is_counter(struct rkv_bytes key)
{
    return *(const char *)key.data == 'c';
}

/* Returns the length; the caller frees *bytes. */
static size_t encode(struct rkv_bytes key, int64_t value, uint8_t **bytes)
{
    size_t size = is_counter(key) ? NUMBER_BYTES : length_of(value);
    RKV_ASSERT(size >= CALL_VALUE_BYTES_MIN);
    *bytes = malloc(size);
    RKV_ASSERT(*bytes);
    if (is_counter(key))
        return (size_t)snprintf((char *)*bytes, size, "%" PRId64, value);
    memcpy(*bytes, &value, sizeof value);
    pattern_fill(*bytes + sizeof value, size - sizeof value, pattern_seed(key, (uint64_t)value));
    return size;
}

static bool decode(struct rkv_bytes key, struct rkv_bytes bytes, int64_t *value)
{
    if (is_counter(key)) {
        char text[NUMBER_BYTES] = "", *end;
        if (bytes.size == 0 || bytes.size >= sizeof text)
            return false;
        rkv_copy(text, bytes);
        *value = strtoll(text, &end, 10);
        return end == text + bytes.size;
    }
    if (bytes.size < sizeof *value)
        return false;
    memcpy(value, bytes.data, sizeof *value);
    return bytes.size == length_of(*value) &&
           pattern_matches((const uint8_t *)bytes.data + sizeof *value, bytes.size - sizeof *value,
                           pattern_seed(key, (uint64_t)*value));
}

static size_t index_of(const char *word, const char *const *words)
{
    size_t index = 0;
    while (words[index] && strcmp(words[index], word) != 0)
        index++;
    RKV_ASSERT(words[index]);
    return index;
}

static const char *name_outcome(enum rkv_status status, const struct call *call)
{
    switch (status) {
    case RKV_OK:
        return "ok";
    case RKV_NOT_FOUND:
        return "miss";
    case RKV_CONDITION_FAILED:
        return "unmet";
    case RKV_OUTCOME_UNKNOWN:
        return "unknown";
    case RKV_FULL:
    case RKV_BUSY:
    case RKV_TIMEOUT:
    case RKV_UNAVAILABLE:
        return "refused";
    default:
        fprintf(stderr, "%s %s: %s: %s\n", call->op, call->key, rkv_status_text(status),
                rkv_last_error());
        _Exit(1);
    }
}

void call_make(struct rkv_client *client, struct call *call)
{
    static const char *const ops[] = {"get", "put", "delete", "add", "expire", NULL};
    static const enum rkv_op_kind kinds[] = {RKV_OP_GET, RKV_OP_PUT, RKV_OP_DELETE,
                                             RKV_OP_INCREMENT, RKV_OP_EXPIRE};
    static const char *const conditions[] = {"always", "absent", "present", "version", NULL};
    static const uint32_t flags[] = {0, RKV_IF_ABSENT, RKV_IF_PRESENT, RKV_IF_VERSION};

    if (strcmp(call->op, "flush") == 0) {
        call->status = name_outcome(rkv_delete_all(client), call);
        return;
    }
    struct rkv_op op = RKV_OP_INIT;
    op.kind = kinds[index_of(call->op, ops)];
    op.flags = flags[index_of(call->condition, conditions)];
    op.key = (struct rkv_bytes){call->key, strlen(call->key)};
    op.version = call->version;
    op.ttl_ms = call->ttl_ms;
    op.delta = op.kind == RKV_OP_INCREMENT ? call->value : 0;
    uint8_t *bytes = NULL;
    if (op.kind == RKV_OP_PUT) {
        op.value.size = encode(op.key, call->value, &bytes);
        op.value.data = bytes;
    }
    enum rkv_status status = rkv_run(client, &op, 1);
    free(bytes);
    call->status = name_outcome(status == RKV_OK ? op.result.status : status, call);
    if (status != RKV_OK)
        return;
    call->got = op.result.counter;
    call->got_version = op.result.version;
    call->got_ttl_ms = op.result.ttl_ms;
    if (op.kind == RKV_OP_GET && op.result.status == RKV_OK &&
        !decode(op.key, op.result.value, &call->got))
        call->status = "corrupt";
}

void call_print_outcome(FILE *out, const struct call *call)
{
    fprintf(out,
            "\"status\":\"%s\",\"got\":%" PRId64 ",\"got_version\":%" PRIu64
            ",\"got_ttl_ms\":%" PRIu64,
            call->status, call->got, call->got_version, call->got_ttl_ms);
}

struct rkv_client *call_connect(const char *url, uint32_t timeout_ms)
{
    struct rkv_options options = RKV_OPTIONS_INIT;
    options.timeout_ms = 60000;
    /* There are more clients than cores, and one that spins keeps the server from running. */
    options.spin_us = 10;
    struct rkv_client *client;
    if (rkv_connect(url, &options, &client) != RKV_OK) {
        fprintf(stderr, "%s\n", rkv_last_error());
        _Exit(1);
    }
    rkv_set_timeout(client, timeout_ms);
    return client;
}
