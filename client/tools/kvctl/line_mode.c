/* Commands from standard input, one a line, over one connection. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/shared/lines.h"

#define WORDS_MAX ((size_t)1 << 20)

/* Where lines end in a bare CR, a comment would swallow all the commands after it. */
static enum rkv_status check_comment(const char *start, const char *end, struct rkv_error *error)
{
    if (!memchr(start, '\r', (size_t)(end - start)))
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID,
                    "a comment holds a CR with no LF; convert such lines with `tr '\\r' '\\n'`");
}

/* A blank line or a comment has no words. */
static enum rkv_status split(struct rkv_word line, struct rkv_word *words, size_t *count,
                             struct rkv_error *error)
{
    char *at = line.text + strspn(line.text, " \t");
    const char *end = line.text + line.size;
    *count = 0;
    if (*at == '#')
        return check_comment(at, end, error);
    for (; *count <= WORDS_MAX; ++*count) {
        enum rkv_status status = rkv_word_take(&at, end, &words[*count], error);
        if (status != RKV_OK)
            return status == RKV_NOT_FOUND ? check_comment(at, end, error) : status;
    }
    return rkv_fail(error, RKV_INVALID, "a line may have at most %zu words", WORDS_MAX);
}

/* A miss is an answer like any other here, so only an error changes the exit status. */
static int serve(struct rkv_ctl *ctl, struct rkv_lines *lines, struct rkv_word *words)
{
    bool prompt = isatty(STDIN_FILENO) && isatty(STDERR_FILENO);
    int exit_status = 0;
    while (!ferror(stdout)) {
        if (prompt)
            (void)fputs("kvctl> ", stderr);
        struct rkv_word line;
        enum rkv_status status = rkv_lines_next(lines, &line, &ctl->error);
        if (status == RKV_NOT_FOUND) {
            if (prompt)
                (void)fputc('\n', stderr);
            break;
        }
        if (status != RKV_OK)
            return rkv_ctl_finish(ctl, status);

        size_t count;
        status = split(line, words, &count, &ctl->error);
        if (status == RKV_OK && !count)
            continue;
        if (status != RKV_OK)
            exit_status = rkv_ctl_finish(ctl, status);
        else if (rkv_word_is(words[0], "quit") || rkv_word_is(words[0], "exit"))
            break;
        else if (rkv_ctl_execute(ctl, words, count) == 2)
            exit_status = 2;
    }
    return exit_status;
}

int rkv_ctl_serve_lines(struct rkv_ctl *ctl)
{
    struct rkv_lines lines;
    enum rkv_status status = rkv_lines_open(&lines, NULL, &ctl->error);
    if (status != RKV_OK)
        return rkv_ctl_finish(ctl, status);
    struct rkv_word *words = calloc(WORDS_MAX + 1, sizeof *words);
    status =
        words ? rkv_ctl_connect(ctl) : rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    ctl->line_mode = status == RKV_OK;
    int exit_status =
        words && ctl->line_mode ? serve(ctl, &lines, words) : rkv_ctl_finish(ctl, status);
    free(words);
    rkv_lines_close(&lines);
    return exit_status;
}
