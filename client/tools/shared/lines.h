/* Lines of a file or pipe, as soon as each is there. Takes LF or CRLF, and drops UTF-8 byte order
 * marks, also those that joining files leaves in the middle. */
#ifndef RKV_TOOLS_LINES_H
#define RKV_TOOLS_LINES_H

#include "client/tools/shared/words.h"

/* Room for the longest value in base64. */
#define RKV_LINE_BYTES_MAX ((size_t)768 << 20)

struct rkv_lines {
    const char *name; /* for messages */
    uint64_t number;  /* of the latest line, or of the one that failed */
    uint64_t bytes;   /* taken so far */
    int descriptor;
    bool ended;
    char *buffer;
    size_t capacity, start, end;
};

/* A `path` of NULL or "-" is standard input. */
enum rkv_status rkv_lines_open(struct rkv_lines *lines, const char *path, struct rkv_error *error);

/* RKV_NOT_FOUND at the end. The line may be changed, and lasts until the next call. */
enum rkv_status rkv_lines_next(struct rkv_lines *lines, struct rkv_word *line,
                               struct rkv_error *error);

/* All that is left, unchanged. RKV_TOO_LARGE if that is more than `bytes_max`. */
enum rkv_status rkv_lines_rest(struct rkv_lines *lines, size_t bytes_max, struct rkv_bytes *rest,
                               struct rkv_error *error);

void rkv_lines_close(struct rkv_lines *lines);

bool rkv_line_is_blank(struct rkv_word line);

#endif
