#include "client/tools/shared/words.h"

#include <stdlib.h>

#include "client/tools/shared/misread.h"
#include "common/base/util.h"

/* Each letter that may follow a backslash, and the byte that it stands for. */
static const char escape_letters[] = "nrt\\\"";
static const char escape_bytes[] = "\n\r\t\\\"";

bool rkv_word_is(struct rkv_word word, const char *text)
{
    return rkv_bytes_equal(rkv_word_bytes(word), (struct rkv_bytes){text, strlen(text)});
}

struct rkv_word *rkv_words_from_arguments(char **arguments, size_t count)
{
    struct rkv_word *words = calloc(count + 1, sizeof *words);
    for (size_t i = 0; words && i < count; i++)
        words[i] = (struct rkv_word){arguments[i], strlen(arguments[i]), false};
    return words;
}

int rkv_hex_digit(char digit)
{
    if (digit >= '0' && digit <= '9')
        return digit - '0';
    int letter = digit | 0x20;
    return letter >= 'a' && letter <= 'f' ? letter - 'a' + 10 : -1;
}

/* *from is just past a backslash. */
static enum rkv_status take_escape(char **from, const char *end, char *byte,
                                   struct rkv_error *error)
{
    char *at = *from;
    const char *letter = at < end && *at ? strchr(escape_letters, *at) : NULL;
    if (letter) {
        *byte = escape_bytes[letter - escape_letters];
        *from = at + 1;
        return RKV_OK;
    }
    if (end - at >= 3 && *at == 'x' && rkv_hex_digit(at[1]) >= 0 && rkv_hex_digit(at[2]) >= 0) {
        *byte = (char)(rkv_hex_digit(at[1]) * 16 + rkv_hex_digit(at[2]));
        *from = at + 3;
        return RKV_OK;
    }
    return rkv_fail(
        error, RKV_INVALID,
        "unknown escape: after a backslash come n, r, t, \\, \" or x and two hex digits");
}

enum rkv_status rkv_word_unescape(struct rkv_word *word, struct rkv_error *error)
{
    char *from = word->text, *to = word->text, *end = from + word->size;
    while (from < end) {
        char byte = *from++;
        if (byte == '\\' && take_escape(&from, end, &byte, error) != RKV_OK)
            return RKV_INVALID;
        *to++ = byte;
    }
    *to = '\0';
    word->size = (size_t)(to - word->text);
    return RKV_OK;
}

static bool is_blank(char byte)
{
    return byte == ' ' || byte == '\t';
}

/* Each of these would split the line in other places than its writer saw. */
static enum rkv_status check_bare(struct rkv_bytes word, struct rkv_error *error)
{
    const char *text = word.data, *blank = rkv_false_blank(word);
    int shown = (int)rkv_min(word.size, 60);
    if (blank)
        return rkv_fail(error, RKV_INVALID,
                        "'%.*s' holds %s; replace that, or put the word in quotes", shown, text,
                        blank);
    if (rkv_begins_with_typeset_quote(word))
        return rkv_fail(error, RKV_INVALID, "'%.*s' begins with a curly quote; type a straight one",
                        shown, text);
    const char *equals = rkv_looks_like_option(word) ? memchr(text, '=', word.size) : NULL;
    if (equals && (equals[1] == '"' || equals[1] == '\''))
        return rkv_fail(
            error, RKV_INVALID,
            "quotes must enclose a whole word; put a space in place of the = after %.*s",
            (int)rkv_min((size_t)(equals - text), 60), text);
    return RKV_OK;
}

enum rkv_status rkv_word_take(char **line, const char *end, struct rkv_word *word,
                              struct rkv_error *error)
{
    char *from = *line;
    while (from < end && is_blank(*from))
        from++;
    if (from == end || (*from == '#' && (from + 1 == end || is_blank(from[1]))))
        return RKV_NOT_FOUND;

    char *start = from, *to = from, quote = *from;
    bool quoted = quote == '"' || quote == '\'';
    if (quoted) {
        for (from++; from < end && *from != quote;) {
            char byte = *from++;
            if (quote == '"' && byte == '\\' && take_escape(&from, end, &byte, error) != RKV_OK)
                return RKV_INVALID;
            *to++ = byte;
        }
        if (from == end)
            return rkv_fail(error, RKV_INVALID, "a closing %c is missing", quote);
        if (++from < end && !is_blank(*from))
            return rkv_fail(error, RKV_INVALID, "a space must follow a closing %c", quote);
    } else {
        while (from < end && !is_blank(*from))
            from++;
        to = from;
        if (check_bare((struct rkv_bytes){start, (size_t)(to - start)}, error) != RKV_OK)
            return RKV_INVALID;
    }
    *line = from < end ? from + 1 : from;
    *to = '\0';
    *word = (struct rkv_word){start, (size_t)(to - start), quoted};
    return RKV_OK;
}

static void print_escaped(FILE *out, struct rkv_bytes bytes, bool in_quotes)
{
    const uint8_t *data = bytes.data;
    for (size_t at = 0; at < bytes.size;) {
        size_t length = rkv_printable_length(data + at, bytes.size - at);
        const char *named = data[at] ? strchr(escape_bytes, data[at]) : NULL;
        if (named && (in_quotes || !length))
            (void)fprintf(out, "\\%c", escape_letters[named - escape_bytes]);
        else if (length)
            (void)fwrite_unlocked(data + at, 1, length, out);
        else
            (void)fprintf(out, "\\x%02x", data[at]);
        at += length ? length : 1;
    }
}

static bool may_go_bare(struct rkv_bytes bytes)
{
    const uint8_t *data = bytes.data;
    if (!bytes.size || rkv_looks_like_option(bytes) || rkv_looks_like_remark(bytes) ||
        rkv_begins_with_typeset_dash(bytes) || rkv_begins_with_typeset_quote(bytes))
        return false;
    for (size_t at = 0; at < bytes.size;) {
        size_t length = rkv_printable_length(data + at, bytes.size - at);
        if (!length || strchr(" \"'\\", data[at]))
            return false;
        at += length;
    }
    return true;
}

void rkv_word_print(FILE *out, struct rkv_bytes bytes)
{
    if (may_go_bare(bytes)) {
        (void)fwrite(bytes.data, 1, bytes.size, out);
        return;
    }
    (void)fputc('"', out);
    print_escaped(out, bytes, true);
    (void)fputc('"', out);
}

void rkv_prose_print(FILE *out, const char *text)
{
    print_escaped(out, (struct rkv_bytes){text, strlen(text)}, false);
}
