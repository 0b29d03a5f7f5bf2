/* The parser of Redis commands. It must find the same commands however the stream is cut up, and
 * what it accepts must encode to the same bytes. Their words then go to the readers of words. */
#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/frontend/redis/protocol/parser.h"
#include "server/frontend/redis/protocol/words.h"
#include "tests/stress/fuzz/fuzz.h"

#define FEW_WORDS 8
#define CUTS_MAX 64

static enum rkv_parsed parse(struct rkv_parser *parser, struct rkv_bytes data, bool stranger,
                             struct rkv_bytes *words)
{
    enum rkv_parsed parsed = RKV_PARSED_LONG;
    while (parsed == RKV_PARSED_LONG)
        parsed = rkv_parse(parser, data, stranger, words, words ? FEW_WORDS : 0);
    return parsed;
}

/* Each piece ends where its allocation does, so that a look past it is caught. */
static enum rkv_parsed parse_in_pieces(struct rkv_parser *parser, struct rkv_bytes data,
                                       bool stranger)
{
    enum rkv_parsed parsed = RKV_PARSED_PART;
    for (size_t size = 0, cuts = 0; parsed == RKV_PARSED_PART && size < data.size; cuts++) {
        size = cuts < CUTS_MAX ? rkv_min(size + 1 + data.size % 5, data.size) : data.size;
        uint8_t *piece = malloc(size);
        RKV_ASSERT(piece);
        memcpy(piece, data.data, size);
        parsed = parse(parser, (struct rkv_bytes){piece, size}, stranger, NULL);
        free(piece);
    }
    return parsed;
}

static void read_words(const struct rkv_bytes *words, size_t count)
{
    char text[RKV_FLOAT_BYTES];
    for (size_t i = 0; i < count && i < FEW_WORDS; i++) {
        int64_t integer;
        long double real;
        if (rkv_parse_integer(words[i], &integer))
            RKV_ASSERT(rkv_bytes_equal(
                words[i], (struct rkv_bytes){text, rkv_format_integer(integer, text)}));
        if (rkv_word_to_float(words[i], &real))
            RKV_ASSERT(rkv_float_to_word(real, text) > 0);
        if (!i || words[i - 1].size > RKV_PATTERN_BYTES_MAX || words[i].size > RKV_KEY_BYTES_MAX)
            continue;
        struct rkv_bytes prefix = rkv_glob_prefix(words[i - 1]);
        if (rkv_glob_matches(words[i - 1], words[i]))
            RKV_ASSERT(prefix.size <= words[i].size &&
                       rkv_bytes_equal(prefix, (struct rkv_bytes){words[i].data, prefix.size}));
    }
}

static void check_command(const struct rkv_parser *parser, const uint8_t *data,
                          const struct rkv_bytes *few)
{
    struct rkv_bytes *words = calloc(parser->count, sizeof *words);
    RKV_ASSERT(words);
    rkv_parser_split(parser, data, words);
    char header[32];
    size_t at = rkv_format(header, sizeof header, "*%u\r\n", parser->count);
    RKV_ASSERT(memcmp(data, header, at) == 0);
    for (size_t i = 0; i < parser->count; i++) {
        size_t length = rkv_format(header, sizeof header, "$%zu\r\n", words[i].size);
        RKV_ASSERT(memcmp(data + at, header, length) == 0 && words[i].data == data + at + length);
        RKV_ASSERT(i >= FEW_WORDS ||
                   (few[i].data == words[i].data && few[i].size == words[i].size));
        at += length + words[i].size + 2;
    }
    RKV_ASSERT(at == parser->position);
    read_words(words, parser->count);
    free(words);
}

static void check_line(const uint8_t *data, size_t size)
{
    uint8_t *line = malloc(size);
    struct rkv_bytes *words = calloc(size / 2 + 1, sizeof *words);
    size_t count;
    RKV_ASSERT(line && words);
    memcpy(line, data, size);
    if (rkv_split_line(line, size, words, &count))
        read_words(words, count);
    free(words);
    free(line);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    bool stranger = size % 4 == 0;
    for (int commands = 0; size && commands < 256; commands++) {
        struct rkv_parser whole = {0}, cut = {0};
        struct rkv_bytes rest = {data, size}, few[FEW_WORDS] = {{0}};
        enum rkv_parsed parsed = parse(&whole, rest, stranger, few);
        RKV_ASSERT(parse_in_pieces(&cut, rest, stranger) == parsed);
        RKV_ASSERT(whole.position == cut.position && whole.position <= size);
        if (parsed == RKV_PARSED_PART || parsed == RKV_PARSED_ERROR)
            break;
        if (parsed == RKV_PARSED_LINE)
            check_line(data, whole.position);
        else if (whole.count)
            check_command(&whole, data, few);
        data += whole.position;
        size -= whole.position;
    }
    return 0;
}
