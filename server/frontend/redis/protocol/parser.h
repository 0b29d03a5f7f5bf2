/* Finds the commands in a client's bytes. It allocates nothing, and looks at each byte a bounded
 * number of times however the bytes are cut up. */
#ifndef RKV_SERVER_RESP_PARSER_H
#define RKV_SERVER_RESP_PARSER_H

#include <stdbool.h>

#include "rdmakv.h"

#define RKV_RESP_ARGUMENTS_MAX 1048576
#define RKV_RESP_LINE_BYTES_MAX 65536 /* of an inline command */
#define RKV_RESP_LONG_BYTES 65536     /* a longer argument is announced */
#define RKV_RESP_UNAUTHENTICATED_ARGUMENTS_MAX 10
#define RKV_RESP_UNAUTHENTICATED_BYTES_MAX 16384

enum rkv_parsed {
    RKV_PARSED_COMMAND, /* of `position` bytes and `count` arguments, perhaps none */
    RKV_PARSED_LINE,    /* an inline command of `position` bytes */
    RKV_PARSED_PART,    /* call again when there are more bytes */
    RKV_PARSED_LONG,    /* argument `done`, of `bulk_bytes`, starts at `position`; call again */
    RKV_PARSED_ERROR,
};

/* Zeroed for each command. */
struct rkv_parser {
    size_t position;
    uint32_t count, done;
    uint32_t bulk_bytes;
    uint32_t omitted; /* the argument that the caller took out, or 0 */
    bool in_bulk;
    char unexpected; /* the byte in place of a '$', if that is the error */
    const char *error;
};

/* `data` starts at the command's first byte in every call. Sets the arguments that end within this
 * call, as far as `capacity` goes. A client that has yet to authenticate has smaller limits. */
enum rkv_parsed rkv_parse(struct rkv_parser *parser, struct rkv_bytes data, bool unauthenticated,
                          struct rkv_bytes *arguments, size_t capacity);

/* After RKV_PARSED_LONG: the caller removes that argument's bytes, and it will seem empty. */
static inline void rkv_parser_omit(struct rkv_parser *parser)
{
    parser->omitted = parser->done;
    parser->bulk_bytes = 0;
}

/* After RKV_PARSED_PART, for a command whose arguments are not wanted: returns how many of its
 * bytes the caller is to drop. It rewrites the next so that the rest can be parsed without them. */
size_t rkv_parser_skip(struct rkv_parser *parser, uint8_t *data, size_t size);

/* Sets all `done` arguments, for a command that took several calls or had too many. */
void rkv_parser_split(const struct rkv_parser *parser, const uint8_t *data,
                      struct rkv_bytes *arguments);

/* Splits a line into words and undoes their quoting, in place. There is room for size / 2 + 1 of
 * them. False if the quotes do not balance. */
bool rkv_split_line(uint8_t *line, size_t size, struct rkv_bytes *words, size_t *count);

#endif
