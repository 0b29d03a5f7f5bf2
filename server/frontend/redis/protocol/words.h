/* Arguments as Redis reads them: numbers, option names and patterns. */
#ifndef RKV_SERVER_RESP_WORDS_H
#define RKV_SERVER_RESP_WORDS_H

#include <stdbool.h>
#include <string.h>
#include <strings.h>

#include "common/base/decimal.h"

#define RKV_FLOAT_BYTES 5120

/* Bounds what matching one key can cost. */
#define RKV_PATTERN_BYTES_MAX 1024

static inline struct rkv_bytes rkv_word(const char *text)
{
    return (struct rkv_bytes){text, strlen(text)};
}

/* In any case. */
static inline bool rkv_word_is(struct rkv_bytes word, const char *name)
{
    return word.size == strlen(name) && strncasecmp(word.data, name, word.size) == 0;
}

bool rkv_word_to_float(struct rkv_bytes word, long double *number);

/* Returns the length, and adds no NUL. */
size_t rkv_float_to_word(long double number, char out[RKV_FLOAT_BYTES]);

/* With * ? [a-z] [^a] and \. */
bool rkv_glob_matches(struct rkv_bytes pattern, struct rkv_bytes text);

/* What every match starts with. */
struct rkv_bytes rkv_glob_prefix(struct rkv_bytes pattern);

#endif
