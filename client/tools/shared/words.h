/* Binary strings as words on a line of text. What is printed here can be read back. */
#ifndef RKV_TOOLS_WORDS_H
#define RKV_TOOLS_WORDS_H

#include <stdbool.h>
#include <stdio.h>

#include "common/base/error.h"
#include "common/base/text.h"

struct rkv_word {
    char *text; /* a zero byte follows it, and it may hold others */
    size_t size;
    bool quoted; /* and so never an option or a remark */
};

static inline struct rkv_bytes rkv_word_bytes(struct rkv_word word)
{
    return (struct rkv_bytes){word.text, word.size};
}

bool rkv_word_is(struct rkv_word word, const char *text);

/* An array for free(), or NULL if memory is short. */
struct rkv_word *rkv_words_from_arguments(char **arguments, size_t count);

/* Takes the next word from *line, decoding it in place. *end must be writable.
 * RKV_NOT_FOUND if only blanks are left, or a comment, which a lone # begins. */
enum rkv_status rkv_word_take(char **line, const char *end, struct rkv_word *word,
                              struct rkv_error *error);

/* Decodes backslash escapes in place. */
enum rkv_status rkv_word_unescape(struct rkv_word *word, struct rkv_error *error);

/* Bare if that is unambiguous and harmless to a terminal, else quoted and escaped. */
void rkv_word_print(FILE *out, struct rkv_bytes bytes);

/* For prose: escapes only what could harm a terminal or break the line. */
void rkv_prose_print(FILE *out, const char *text);

/* The value of a hexadecimal digit, or -1. */
int rkv_hex_digit(char digit);

#endif
