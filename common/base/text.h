/* Numbers, sizes and text as people type and read them. */
#ifndef RKV_COMMON_TEXT_H
#define RKV_COMMON_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "rdmakv.h"

/* snprintf that cuts what does not fit. Returns the length written. `capacity` is at least 1. */
size_t rkv_format(char *out, size_t capacity, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Decimal digits and nothing else. */
bool rkv_parse_count(const char *text, uint64_t *count);

/* "4096", "4G", "4GiB", "4 gb", "1.5G". Every unit is a power of 1,024. */
bool rkv_parse_size(const char *text, uint64_t *bytes);

/* The length of the UTF-8 character at `at` if a terminal may show it as it is, else 0. `left` is
 * at least 1. */
size_t rkv_printable_length(const uint8_t *at, size_t left);

#define RKV_ESCAPE_GROWTH 4

/* Copies `bytes` as a string that can neither break a line nor drive a terminal: each byte of what
 * is not printable becomes \xHH. A `capacity` of RKV_ESCAPE_GROWTH * size + 1 holds it all; a
 * smaller one, of at least 1, cuts it between characters. Returns the length written. */
size_t rkv_escape(char *out, size_t capacity, struct rkv_bytes bytes);

/* Whether it is UTF-8 with no ASCII control character but tab, CR and LF. That does not make it
 * safe to print. */
bool rkv_is_text(struct rkv_bytes bytes);

/* Whether a terminal may show all of it as it is: printable characters, tabs, LF and CRLF. */
bool rkv_is_plain_text(struct rkv_bytes bytes);

/* How many letters must be added, dropped or changed to make `known` of `typed`. Case does not
 * count, nor does a space or _ in place of a dash. Only 64 bytes of `known` are compared. */
size_t rkv_edit_distance(const char *typed, const char *known);

struct rkv_size_text {
    char text[24];
};

/* "256 MiB", "1.5 GiB", "300 B". */
struct rkv_size_text rkv_size_text(uint64_t bytes);

#endif
