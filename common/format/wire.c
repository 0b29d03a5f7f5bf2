#include "common/format/wire.h"

#include <inttypes.h>

#include "common/base/util.h"

enum rkv_status rkv_frame_parse(struct rkv_bytes input, struct rkv_frame *frame,
                                struct rkv_error *error)
{
    struct rkv_frame_header header;
    if (input.size < sizeof header)
        return rkv_fail(error, RKV_PROTOCOL, "a frame is cut short at %zu bytes, inside its header",
                        input.size);
    memcpy(&header, input.data, sizeof header);
    if (header.bytes < sizeof header + header.key_bytes)
        return rkv_fail(error, RKV_PROTOCOL,
                        "a frame of %u bytes is too short for its header and a key of %u",
                        header.bytes, header.key_bytes);
    if (header.bytes > input.size)
        return rkv_fail(error, RKV_PROTOCOL, "a frame claims %u bytes, but only %zu arrived",
                        header.bytes, input.size);
    const uint8_t *key = (const uint8_t *)input.data + sizeof header;
    frame->header = header;
    frame->key = (struct rkv_bytes){key, header.key_bytes};
    frame->data =
        (struct rkv_bytes){key + header.key_bytes, header.bytes - sizeof header - header.key_bytes};
    return RKV_OK;
}

uint8_t *rkv_frame_begin(void *out, struct rkv_frame_header header, struct rkv_bytes key,
                         size_t data_bytes)
{
    header.bytes = (uint32_t)(sizeof header + key.size + data_bytes);
    header.key_bytes = (uint16_t)key.size;
    memcpy(out, &header, sizeof header);
    uint8_t *after = (uint8_t *)out + sizeof header;
    rkv_copy(after, key);
    return after + key.size;
}

bool rkv_catalog_report_parse(struct rkv_bytes data, struct rkv_catalog_report *report,
                              struct rkv_catalog *catalog, struct rkv_bytes *counts)
{
    if (data.size < sizeof *report)
        return false;
    memcpy(report, data.data, sizeof *report);
    struct rkv_bytes encoded = {(const uint8_t *)data.data + sizeof *report, report->catalog_bytes};
    if (encoded.size > data.size - sizeof *report || !rkv_catalog_decode(encoded, catalog))
        return false;
    *counts = (struct rkv_bytes){(const uint8_t *)encoded.data + encoded.size,
                                 data.size - sizeof *report - encoded.size};
    size_t listed = 1;
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++)
        listed += rkv_catalog_counts(catalog, number);
    return counts->size == listed * sizeof(struct rkv_namespace_counts);
}

enum rkv_status rkv_fail_versions(struct rkv_error *error, uint64_t client, uint64_t server)
{
    return rkv_fail(error, RKV_UNSUPPORTED,
                    "the client speaks version %" PRIu64 " of rdmakv's protocol, and the server "
                    "version %" PRIu64 "; upgrade the %s",
                    client, server, client < server ? "client" : "server");
}

enum rkv_status rkv_check_key(size_t key_bytes, struct rkv_error *error)
{
    if (key_bytes == 0 || key_bytes > RKV_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "the key has %zu bytes; use 1 to %d", key_bytes,
                        RKV_KEY_BYTES_MAX);
    return RKV_OK;
}

enum rkv_status rkv_check_prefix(size_t prefix_bytes, struct rkv_error *error)
{
    if (prefix_bytes == 0)
        return rkv_fail(error, RKV_INVALID,
                        "the prefix is empty, and would match every key; a flush deletes those");
    if (prefix_bytes > RKV_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "the prefix has %zu bytes; use 1 to %d", prefix_bytes,
                        RKV_KEY_BYTES_MAX);
    return RKV_OK;
}
