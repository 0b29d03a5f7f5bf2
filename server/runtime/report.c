#include "server/runtime/report.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "server/runtime/thread.h"

#define LINES_PER_SECOND_MAX 100
#define TEXT_BYTES 1024
#define ESCAPE_BYTES 5 /* \\xHH, in JSON */
#define QUEUED_LINES_MAX 512
#define FLUSH_STALL_NS RKV_NS_PER_S
#define FLUSH_NS_MAX (5 * RKV_NS_PER_S)

struct line {
    time_t time;
    enum rkv_level level;
    char text[TEXT_BYTES];
};

static const char *const names[] = {"debug", "info", "warning", "error"};

static _Atomic enum rkv_level threshold = RKV_INFO;
static atomic_bool as_json;
static _Atomic uint64_t dropped;
static _Atomic uint64_t unwritten; /* lines in the queue, or in the writer's hands */

/* Guards the rest. Once there is a writer, no one holds it during a write. */
static pthread_mutex_t mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static pthread_cond_t queued = PTHREAD_COND_INITIALIZER;
static bool has_writer;
static struct {
    struct line lines[QUEUED_LINES_MAX];
    unsigned first, count;
    uint64_t overflowed; /* lines dropped just before the first */
} queue;
static struct allowance {
    uint64_t second, lines;
} allowances[RKV_COUNT(names)];

void rkv_report_from(enum rkv_level level)
{
    threshold = level;
}

void rkv_report_as_json(bool json)
{
    as_json = json;
}

uint64_t rkv_reports_dropped(void)
{
    return dropped;
}

/* No key or path can then forge a line, or drive the reader's terminal. */
static void escape(const char *text, bool json, char *out)
{
    const uint8_t *next = (const uint8_t *)text;
    for (size_t left = strlen(text), length; left; next += length, left -= length) {
        length = rkv_printable_length(next, left);
        if (json && (!length || *next == '"' || *next == '\\'))
            *out++ = '\\';
        if (length) {
            out = mempcpy(out, next, length);
        } else {
            out += rkv_format(out, ESCAPE_BYTES, "\\x%02x", *next);
            length = 1;
        }
    }
    *out = '\0';
}

static bool write_all(const char *bytes, size_t left)
{
    while (left > 0) {
        ssize_t written = write(STDERR_FILENO, bytes, left);
        if (written > 0) {
            bytes += written;
            left -= (size_t)written;
        } else if (written < 0 && errno == EAGAIN) {
            /* Another process has made it non-blocking. The next write() tells of any failure. */
            (void)poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else if (written == 0 || errno != EINTR) {
            return false;
        }
    }
    return true;
}

static void print(const struct line *line)
{
    struct tm parts;
    char stamp[32], safe[TEXT_BYTES * ESCAPE_BYTES], out[sizeof safe + 128];
    if (!gmtime_r(&line->time, &parts) || !strftime(stamp, sizeof stamp, "%FT%TZ", &parts))
        stamp[0] = '\0';
    bool json = as_json;
    escape(line->text, json, safe);
    size_t bytes =
        rkv_format(out, sizeof out,
                   json ? "{\"time\":\"%s\",\"level\":\"%s\",\"message\":\"%s\"}\n" : "%s %s: %s\n",
                   stamp, names[line->level], safe);
    if (!write_all(out, bytes))
        dropped++;
}

/* ---- The queue, with the mutex held */

static void remove_first(void)
{
    /* An empty queue starts over, so that a quiet server touches few of its pages. */
    queue.first = --queue.count ? (queue.first + 1) % QUEUED_LINES_MAX : 0;
}

static void submit(const struct line *line)
{
    if (!has_writer) {
        print(line);
        return;
    }
    /* The oldest goes, since the last lines say why a server ended. */
    if (queue.count == QUEUED_LINES_MAX) {
        remove_first();
        queue.overflowed++;
        dropped++;
    } else {
        unwritten++;
    }
    queue.lines[(queue.first + queue.count++) % QUEUED_LINES_MAX] = *line;
    rkv_wake_one(&queued);
}

/* ---- The writer */

static void *write_lines(void *unused)
{
    (void)unused;
    for (;; unwritten--) {
        rkv_lock(&mutex);
        while (queue.count == 0)
            rkv_wait(&queued, &mutex);
        struct line line = queue.lines[queue.first];
        uint64_t overflowed = queue.overflowed;
        queue.overflowed = 0;
        remove_first();
        rkv_unlock(&mutex);
        if (overflowed) {
            struct line gap = {.time = line.time, .level = RKV_WARNING};
            rkv_format(gap.text, sizeof gap.text,
                       "dropped %" PRIu64 " lines here, since standard error was not being read",
                       overflowed);
            print(&gap);
        }
        print(&line);
    }
    return NULL;
}

static void flush(void)
{
    uint64_t began_ns = rkv_now_ns(), moved_ns = began_ns;
    for (uint64_t before = unwritten, left; (left = unwritten) > 0; before = left) {
        uint64_t now_ns = rkv_now_ns();
        if (left < before)
            moved_ns = now_ns;
        if (now_ns > rkv_min(moved_ns + FLUSH_STALL_NS, began_ns + FLUSH_NS_MAX))
            return;
        rkv_nap();
    }
}

static void report_abort(const char *message)
{
    static _Thread_local bool aborting; /* the assertion that failed may be one of this file's */
    if (aborting)
        return;
    aborting = true;
    struct line line = {.time = time(NULL), .level = RKV_ERROR};
    rkv_format(line.text, sizeof line.text, "%s", message);
    (void)pthread_mutex_lock(&mutex); /* fails only if this thread holds it already */
    submit(&line);
    rkv_unlock(&mutex);
    flush();
}

enum rkv_status rkv_report_start(struct rkv_error *error)
{
    if (atexit(flush) != 0)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the log");
    static struct rkv_thread writer; /* it lasts as long as the process */
    enum rkv_status status = rkv_thread_start(&writer, "log", write_lines, NULL, error);
    if (status != RKV_OK)
        return status;
    rkv_lock(&mutex);
    has_writer = true;
    rkv_unlock(&mutex);
    rkv_on_abort(report_abort);
    return RKV_OK;
}

void rkv_report(enum rkv_level level, const char *format, ...)
{
    if (level < threshold)
        return;
    struct line line = {.time = time(NULL), .level = level};
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(line.text, sizeof line.text, format, arguments) < 0)
        rkv_format(line.text, sizeof line.text, "%s", format);
    va_end(arguments);

    rkv_lock(&mutex);
    uint64_t second = rkv_now_ns() / RKV_NS_PER_S;
    struct allowance *allowance = &allowances[level];
    if (second != allowance->second)
        *allowance = (struct allowance){.second = second};
    if (++allowance->lines > LINES_PER_SECOND_MAX) {
        dropped++;
        rkv_format(line.text, sizeof line.text,
                   "too many messages at this level; dropping the rest of this second's");
    }
    if (allowance->lines <= LINES_PER_SECOND_MAX + 1)
        submit(&line);
    rkv_unlock(&mutex);
}
