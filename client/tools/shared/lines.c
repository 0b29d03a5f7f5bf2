#include "client/tools/shared/lines.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/tools/shared/file_kinds.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define READ_BYTES ((size_t)64 << 10)

enum rkv_status rkv_lines_open(struct rkv_lines *lines, const char *path, struct rkv_error *error)
{
    bool named = path && strcmp(path, "-") != 0;
    *lines = (struct rkv_lines){
        .name = named ? path : "standard input",
        .descriptor = named ? open(path, O_RDONLY | O_CLOEXEC)
                            : fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1),
        .capacity = 2 * READ_BYTES,
    };
    if (lines->descriptor < 0)
        return rkv_fail_errno(error, RKV_IO, errno, "open %s", lines->name);
    lines->buffer = malloc(lines->capacity);
    if (lines->buffer)
        return RKV_OK;
    (void)close(lines->descriptor);
    return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
}

void rkv_lines_close(struct rkv_lines *lines)
{
    (void)close(lines->descriptor);
    free(lines->buffer);
}

static enum rkv_status read_more(struct rkv_lines *lines, struct rkv_error *error)
{
    if (lines->start) {
        memmove(lines->buffer, lines->buffer + lines->start, lines->end - lines->start);
        lines->end -= lines->start;
        lines->start = 0;
    }
    if (lines->capacity - lines->end <= READ_BYTES) {
        char *larger = realloc(lines->buffer, 2 * lines->capacity);
        if (!larger)
            return rkv_fail(error, RKV_NO_RESOURCES, "out of memory while reading %s", lines->name);
        lines->buffer = larger;
        lines->capacity *= 2;
    }
    ssize_t count = read(lines->descriptor, lines->buffer + lines->end, READ_BYTES);
    if (count < 0)
        return errno == EINTR ? RKV_OK
                              : rkv_fail_errno(error, RKV_IO, errno, "read %s", lines->name);
    lines->end += (size_t)count;
    lines->ended = count == 0;
    return RKV_OK;
}

static bool begins_with(struct rkv_word line, const char *mark)
{
    return line.size >= strlen(mark) && memcmp(line.text, mark, strlen(mark)) == 0;
}

enum rkv_status rkv_lines_next(struct rkv_lines *lines, struct rkv_word *line,
                               struct rkv_error *error)
{
    size_t length = 0;
    char *newline;
    lines->number++;
    while (!(newline = memchr(lines->buffer + lines->start + length, '\n',
                              lines->end - lines->start - length))) {
        length = lines->end - lines->start;
        if (length > RKV_LINE_BYTES_MAX)
            return rkv_fail(error, RKV_TOO_LARGE, "the line is longer than %s",
                            rkv_size_text(RKV_LINE_BYTES_MAX).text);
        if (lines->ended)
            break;
        enum rkv_status status = read_more(lines, error);
        if (status != RKV_OK)
            return status;
    }
    if (!newline && !length)
        return RKV_NOT_FOUND;

    char *text = lines->buffer + lines->start;
    *line = (struct rkv_word){text, newline ? (size_t)(newline - text) : length, false};
    size_t taken = line->size + (newline != NULL);
    lines->start += taken;
    lines->bytes += taken;
    while (line->size && text[line->size - 1] == '\r')
        line->size--;
    text[line->size] = '\0';
    if (begins_with(*line, "\xef\xbb\xbf")) {
        line->text += 3;
        line->size -= 3;
    }
    const char *foreign = lines->number == 1 ? rkv_foreign_file(rkv_word_bytes(*line)) : NULL;
    return foreign ? rkv_fail(error, RKV_INVALID, "%s", foreign) : RKV_OK;
}

enum rkv_status rkv_lines_rest(struct rkv_lines *lines, size_t bytes_max, struct rkv_bytes *rest,
                               struct rkv_error *error)
{
    while (!lines->ended) {
        enum rkv_status status = read_more(lines, error);
        if (status != RKV_OK)
            return status;
        if (lines->end - lines->start > bytes_max)
            return rkv_fail(error, RKV_TOO_LARGE, "%s is too large: the limit is %s", lines->name,
                            rkv_size_text(bytes_max).text);
    }
    *rest = (struct rkv_bytes){lines->buffer + lines->start, lines->end - lines->start};
    return RKV_OK;
}

bool rkv_line_is_blank(struct rkv_word line)
{
    return strspn(line.text, " \t") == line.size;
}
