#include "client/tools/kvctl/base64.h"

#include "common/base/util.h"

static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

bool rkv_base64_write(FILE *out, struct rkv_bytes bytes)
{
    const uint8_t *data = bytes.data;
    char text[4096];
    size_t length = 0;
    for (size_t at = 0; at < bytes.size; at += 3) {
        size_t count = rkv_min(bytes.size - at, 3);
        uint32_t group = 0;
        for (size_t i = 0; i < count; i++)
            group |= (uint32_t)data[at + i] << (16 - 8 * i);
        for (size_t i = 0; i < 4; i++)
            text[length++] = (char)(i <= count ? alphabet[group >> (18 - 6 * i) & 63] : '=');
        if (length == sizeof text || at + count == bytes.size) {
            if (fwrite(text, 1, length, out) != length)
                return false;
            length = 0;
        }
    }
    return true;
}

bool rkv_base64_decode(struct rkv_bytes text, uint8_t *out, size_t *size)
{
    uint8_t ranks[256] = {['-'] = 63, ['_'] = 64}; /* a digit's value + 1 */
    for (uint8_t i = 0; i < 64; i++)
        ranks[(uint8_t)alphabet[i]] = (uint8_t)(i + 1);

    const uint8_t *data = text.data;
    uint32_t bits = 0, bit_count = 0;
    size_t length = 0, padding = 0;
    for (size_t at = 0; at < text.size; at++) {
        if (data[at] == '\n' || data[at] == '\r')
            continue;
        if (data[at] == '=') {
            padding++;
            continue;
        }
        if (!ranks[data[at]] || padding)
            return false;
        bits = bits << 6 | (ranks[data[at]] - 1U);
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            out[length++] = (uint8_t)(bits >> bit_count);
        }
    }
    *size = length;
    bool leftover = bits & ((1U << bit_count) - 1);
    return bit_count < 6 && !leftover && (!padding || padding == bit_count / 2);
}
