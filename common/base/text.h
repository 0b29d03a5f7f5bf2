/* Numbers and sizes as people type and read them. */
#ifndef RKV_COMMON_TEXT_H
#define RKV_COMMON_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* snprintf that cuts what does not fit. Returns the length written. `capacity` is at least 1. */
size_t rkv_format(char *out, size_t capacity, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Decimal digits and nothing else. */
bool rkv_parse_count(const char *text, uint64_t *count);

/* "4096", "4G", "4GiB", "4 gb", "1.5G". Every unit is a power of 1,024. */
bool rkv_parse_size(const char *text, uint64_t *bytes);

/* The length of the UTF-8 character that begins the `size` bytes, of which there is at least one;
 * 0 if it is malformed or a control character. */
size_t rkv_printable_length(const uint8_t *text, size_t size);

struct rkv_size_text {
    char text[24];
};

/* "256 MiB", "1.5 GiB", "300 B". */
struct rkv_size_text rkv_size_text(uint64_t bytes);

#endif
