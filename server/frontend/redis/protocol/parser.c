#include "server/frontend/redis/protocol/parser.h"

#include <ctype.h>
#include <string.h>

#define DIGITS_MAX 18

static enum rkv_parsed fail(struct rkv_parser *parser, const char *error)
{
    parser->error = error;
    return RKV_PARSED_ERROR;
}

/* Reads the number and the line end that follow the type byte at *position. */
static inline enum rkv_parsed read_length(struct rkv_bytes data, size_t *position, int64_t *length)
{
    const uint8_t *bytes = data.data;
    size_t at = *position + 1;
    bool negative = at < data.size && bytes[at] == '-';
    at += negative;
    size_t first = at;
    int64_t number = 0;
    for (; at < data.size && (unsigned)(bytes[at] - '0') < 10; at++) {
        if (at - first == DIGITS_MAX)
            return RKV_PARSED_ERROR;
        number = number * 10 + (bytes[at] - '0');
    }
    if (at == data.size)
        return RKV_PARSED_PART;
    if (bytes[at] != '\r' || at == first || (bytes[first] == '0' && (negative || at > first + 1)))
        return RKV_PARSED_ERROR;
    if (at + 1 == data.size)
        return RKV_PARSED_PART;
    *position = at + 2;
    *length = negative ? -number : number;
    return bytes[at + 1] == '\n' ? RKV_PARSED_COMMAND : RKV_PARSED_ERROR;
}

static enum rkv_parsed find_line(struct rkv_parser *parser, struct rkv_bytes data)
{
    const uint8_t *bytes = data.data;
    size_t limit = data.size <= RKV_RESP_LINE_BYTES_MAX ? data.size : RKV_RESP_LINE_BYTES_MAX + 1;
    const uint8_t *end = memchr(bytes + parser->position, '\n', limit - parser->position);
    parser->position = end ? (size_t)(end - bytes) + 1 : limit;
    if (end)
        return RKV_PARSED_LINE;
    return limit > RKV_RESP_LINE_BYTES_MAX ? fail(parser, "too big inline request")
                                           : RKV_PARSED_PART;
}

static inline enum rkv_parsed read_count(struct rkv_parser *parser, struct rkv_bytes data,
                                         bool unauthenticated)
{
    int64_t count = 0;
    enum rkv_parsed parsed = read_length(data, &parser->position, &count);
    if (parsed == RKV_PARSED_ERROR || count > RKV_RESP_ARGUMENTS_MAX)
        return fail(parser, "invalid multibulk length");
    if (unauthenticated && count > RKV_RESP_UNAUTHENTICATED_ARGUMENTS_MAX)
        return fail(parser, "unauthenticated multibulk length");
    parser->count = count > 0 ? (uint32_t)count : 0;
    return parsed;
}

static inline enum rkv_parsed read_bulk_length(struct rkv_parser *parser, struct rkv_bytes data,
                                               bool unauthenticated)
{
    if (parser->position == data.size)
        return RKV_PARSED_PART;
    char type = ((const char *)data.data)[parser->position];
    if (type != '$') {
        parser->unexpected = isprint((unsigned char)type) ? type : (char)' ';
        return fail(parser, "expected '$', got");
    }
    int64_t length = 0;
    enum rkv_parsed parsed = read_length(data, &parser->position, &length);
    if (parsed == RKV_PARSED_ERROR || length < 0 || length > (int64_t)RKV_VALUE_BYTES_MAX)
        return fail(parser, "invalid bulk length");
    if (unauthenticated && length > RKV_RESP_UNAUTHENTICATED_BYTES_MAX)
        return fail(parser, "unauthenticated bulk length");
    parser->bulk_bytes = (uint32_t)length;
    parser->in_bulk = parsed == RKV_PARSED_COMMAND;
    return length > RKV_RESP_LONG_BYTES ? RKV_PARSED_LONG : parsed;
}

enum rkv_parsed rkv_parse(struct rkv_parser *parser, struct rkv_bytes data, bool unauthenticated,
                          struct rkv_bytes *arguments, size_t capacity)
{
    const uint8_t *bytes = data.data;
    if (!data.size)
        return RKV_PARSED_PART;
    if (bytes[0] != '*')
        return find_line(parser, data);
    enum rkv_parsed parsed =
        parser->position ? RKV_PARSED_COMMAND : read_count(parser, data, unauthenticated);
    while (parsed == RKV_PARSED_COMMAND && parser->done < parser->count) {
        if (!parser->in_bulk)
            parsed = read_bulk_length(parser, data, unauthenticated);
        if (parsed != RKV_PARSED_COMMAND)
            break;
        size_t end = parser->position + parser->bulk_bytes;
        if (end + 2 > data.size)
            return RKV_PARSED_PART;
        if (bytes[end] != '\r' || bytes[end + 1] != '\n')
            return fail(parser, "an argument is longer than its length says");
        if (parser->done < capacity)
            arguments[parser->done] =
                (struct rkv_bytes){bytes + parser->position, parser->bulk_bytes};
        parser->position = end + 2;
        parser->in_bulk = false;
        parser->done++;
    }
    return parsed;
}

size_t rkv_parser_skip(struct rkv_parser *parser, uint8_t *data, size_t size)
{
    if (!parser->position || data[0] != '*')
        return 0;
    size_t arrived = parser->in_bulk ? size - parser->position : 0;
    uint32_t of_bulk = arrived < parser->bulk_bytes ? (uint32_t)arrived : parser->bulk_bytes;
    size_t dropped = parser->position + of_bulk - 1;
    data[dropped] = '*';
    parser->position = 1;
    parser->bulk_bytes -= of_bulk;
    return dropped;
}

void rkv_parser_split(const struct rkv_parser *parser, const uint8_t *data,
                      struct rkv_bytes *arguments)
{
    struct rkv_bytes checked = {data, parser->position};
    size_t position = 0;
    int64_t length = 0;
    read_length(checked, &position, &length);
    for (uint32_t i = 0; i < parser->done; i++) {
        read_length(checked, &position, &length);
        size_t size = i && i == parser->omitted ? 0 : (size_t)length;
        arguments[i] = (struct rkv_bytes){data + position, size};
        position += size + 2;
    }
}

static int hex_digit(uint8_t letter)
{
    return isdigit(letter) ? letter - '0' : tolower(letter) - 'a' + 10;
}

/* The byte that starts at line[*at], within `quote`. */
static uint8_t unescape(const uint8_t *line, size_t size, size_t *at, uint8_t quote)
{
    static const char letters[] = "nrtba", meanings[] = "\n\r\t\b\a";
    const uint8_t *next = line + (*at)++;
    size_t left = size - *at;
    if (next[0] != '\\' || !left || (quote == '\'' && next[1] != '\''))
        return next[0];
    if (left >= 3 && next[1] == 'x' && isxdigit(next[2]) && isxdigit(next[3])) {
        *at += 3;
        return (uint8_t)(16 * hex_digit(next[2]) + hex_digit(next[3]));
    }
    ++*at;
    const char *letter = memchr(letters, next[1], sizeof letters - 1);
    return letter ? (uint8_t)meanings[letter - letters] : next[1];
}

static bool ends_word(uint8_t letter)
{
    return letter == ' ' || letter == '\t' || letter == '\r' || letter == '\n';
}

bool rkv_split_line(uint8_t *line, size_t size, struct rkv_bytes *words, size_t *count)
{
    *count = 0;
    for (size_t at = 0; at < size;) {
        if (isspace(line[at])) {
            at++;
            continue;
        }
        size_t start = at;
        while (at < size && !ends_word(line[at]) && line[at] != '"' && line[at] != '\'')
            at++;
        size_t end = at;
        if (at < size && !ends_word(line[at])) {
            uint8_t quote = line[at++];
            while (at < size && line[at] != quote) {
                uint8_t letter = unescape(line, size, &at, quote);
                line[end++] = letter;
            }
            if (at++ == size || (at < size && !isspace(line[at])))
                return false;
        }
        words[(*count)++] = (struct rkv_bytes){line + start, end - start};
    }
    return true;
}
