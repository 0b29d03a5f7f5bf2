/* Literal bytes, for tests with known answers. */
#ifndef RKV_TESTS_FORMAT_HEX_H
#define RKV_TESTS_FORMAT_HEX_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

/* Pairs of digits, with spaces between fields. Returns how many bytes they make. */
static inline size_t rkv_unhex(const char *hex, uint8_t *out, size_t capacity)
{
    size_t bytes = 0;
    for (; *hex; hex += 2) {
        hex += *hex == ' ';
        char pair[] = {hex[0], hex[1], '\0'}, *end;
        assert_true(bytes < capacity);
        out[bytes++] = (uint8_t)strtoul(pair, &end, 16);
        assert_ptr_equal(end, pair + 2);
    }
    return bytes;
}

#endif
