#include "server/frontend/redis/protocol/output.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"

#define PART_BYTES_MIN 192
#define PART_BYTES_MAX (64 * RKV_KIB)
#define COPIED_BYTES_MAX 4096 /* a shorter run is not worth a piece of its own */
#define HEADER_BYTES_MAX (RKV_INTEGER_BYTES + 3)
#define LINE_BYTES_MAX 1024

/* Bytes `start` to `end` of `data`, or of the pinned value. */
struct rkv_part {
    struct rkv_part *next;
    struct rkv_pin *pin;
    uint64_t start, end, capacity;
    bool is_lent;
    char data[];
};

static void link_part(struct rkv_output *out, struct rkv_part *part)
{
    part->next = NULL;
    *(out->last ? &out->last->next : &out->first) = part;
    out->last = part;
    out->bytes += part->end - part->start;
    out->heap_bytes += sizeof *part + part->capacity;
    out->pins += part->pin != NULL;
}

static struct rkv_part *unlink_first(struct rkv_output *out)
{
    struct rkv_part *part = out->first;
    out->first = part->next;
    if (!out->first)
        out->last = NULL;
    out->bytes -= part->end - part->start;
    out->heap_bytes -= sizeof *part + part->capacity;
    out->pins -= part->pin != NULL;
    return part;
}

static void free_part(struct rkv_output *out, struct rkv_part *part)
{
    if (part->is_lent)
        return;
    rkv_pin_release(part->pin);
    if (out->spare && !*out->spare && part->capacity == PART_BYTES_MAX)
        *out->spare = part;
    else
        free(part);
}

static bool may_grow(const struct rkv_output *out, uint64_t capacity)
{
    return !out->failed &&
           (!out->heap_bytes_max || out->heap_bytes + capacity <= out->heap_bytes_max);
}

static struct rkv_part *new_part(struct rkv_output *out, uint64_t capacity)
{
    struct rkv_part *part = NULL;
    if (out->spare && *out->spare && capacity == PART_BYTES_MAX) {
        part = *out->spare;
        *out->spare = NULL;
    } else if (may_grow(out, capacity)) {
        part = malloc(sizeof *part + capacity);
    }
    if (part)
        *part = (struct rkv_part){.capacity = capacity};
    else
        out->failed = true;
    return part;
}

void rkv_output_lend(struct rkv_output *out, void *memory)
{
    _Static_assert(RKV_LENT_BYTES <= COPIED_BYTES_MAX, "no other output takes such a part over");
    struct rkv_part *part = memory;
    *part = (struct rkv_part){.capacity = RKV_LENT_BYTES - sizeof *part, .is_lent = true};
    link_part(out, part);
}

static char *add_room(struct rkv_output *out, uint64_t bytes)
{
    uint64_t usual = out->spare && !out->first ? PART_BYTES_MAX : out->heap_bytes;
    usual = rkv_min(rkv_max(usual, PART_BYTES_MIN), PART_BYTES_MAX);
    struct rkv_part *part = new_part(out, rkv_max(bytes, usual));
    if (!part)
        return NULL;
    link_part(out, part);
    return part->data;
}

/* Where up to `bytes` can be written, before filled(); or NULL. */
static inline char *room(struct rkv_output *out, uint64_t bytes)
{
    struct rkv_part *last = out->last;
    return last && last->end + bytes <= last->capacity ? last->data + last->end
                                                       : add_room(out, bytes);
}

static inline void filled(struct rkv_output *out, const char *end)
{
    uint64_t bytes = (uint64_t)(end - out->last->data) - out->last->end;
    out->last->end += bytes;
    out->bytes += bytes;
}

static inline char *end_line(char *at)
{
    at[0] = '\r';
    at[1] = '\n';
    return at + 2;
}

static inline char *write_header(char *at, char type, int64_t number)
{
    *at++ = type;
    return end_line(at + rkv_format_integer(number, at));
}

static void reply_header(struct rkv_output *out, char type, int64_t number)
{
    char *at = room(out, HEADER_BYTES_MAX);
    if (at)
        filled(out, write_header(at, type, number));
}

void rkv_reply_raw(struct rkv_output *out, struct rkv_bytes bytes)
{
    char *at = bytes.size ? room(out, bytes.size) : NULL;
    if (!at)
        return;
    rkv_copy(at, bytes);
    filled(out, at + bytes.size);
}

void rkv_reply_ok(struct rkv_output *out)
{
    rkv_reply_raw(out, rkv_word("+OK\r\n"));
}

void rkv_reply_status(struct rkv_output *out, const char *text)
{
    rkv_reply_raw(out, rkv_word("+"));
    rkv_reply_raw(out, rkv_word(text));
    rkv_reply_raw(out, rkv_word("\r\n"));
}

__attribute__((format(printf, 2, 0))) static size_t format_line(char line[LINE_BYTES_MAX],
                                                                const char *format, va_list list)
{
    int length = vsnprintf(line, LINE_BYTES_MAX, format, list);
    return length < 0 ? 0 : rkv_min((size_t)length, LINE_BYTES_MAX - 1);
}

void rkv_reply_error(struct rkv_output *out, const char *format, ...)
{
    char raw[LINE_BYTES_MAX], line[1 + RKV_ESCAPE_GROWTH * LINE_BYTES_MAX + 2];
    va_list list;
    va_start(list, format);
    size_t length = format_line(raw, format, list);
    va_end(list);
    for (size_t i = 0; i < length; i++)
        if (raw[i] == '\r' || raw[i] == '\n')
            raw[i] = ' ';
    out->has_error = true;
    line[0] = '-';
    length = 1 + rkv_escape(line + 1, sizeof line - 3, (struct rkv_bytes){raw, length});
    end_line(line + length);
    rkv_reply_raw(out, (struct rkv_bytes){line, length + 2});
}

void rkv_reply_integer(struct rkv_output *out, int64_t number)
{
    reply_header(out, ':', number);
}

void rkv_reply_bulk(struct rkv_output *out, struct rkv_bytes bytes)
{
    char *at = room(out, HEADER_BYTES_MAX + bytes.size + 2);
    if (!at)
        return;
    at = write_header(at, '$', (int64_t)bytes.size);
    rkv_copy(at, bytes);
    filled(out, end_line(at + bytes.size));
}

void rkv_reply_text(struct rkv_output *out, const char *text)
{
    rkv_reply_bulk(out, rkv_word(text));
}

void rkv_reply_null(struct rkv_output *out)
{
    rkv_reply_raw(out, rkv_word(out->resp3 ? "_\r\n" : "$-1\r\n"));
}

void rkv_reply_null_array(struct rkv_output *out)
{
    rkv_reply_raw(out, rkv_word(out->resp3 ? "_\r\n" : "*-1\r\n"));
}

void rkv_reply_bulk_head(struct rkv_output *out, uint64_t size)
{
    reply_header(out, '$', (int64_t)size);
}

void rkv_reply_pinned(struct rkv_output *out, struct rkv_pin *pin, uint64_t start, uint64_t end)
{
    struct rkv_part *part = new_part(out, 0);
    if (!part)
        return;
    part->pin = rkv_pin_retain(pin);
    part->start = start;
    part->end = end;
    link_part(out, part);
}

void rkv_reply_value(struct rkv_output *out, const struct rkv_value *value, uint64_t offset,
                     uint64_t size)
{
    uint64_t pinned = rkv_value_pinned_bytes(value), end = offset + size;
    if (offset >= pinned || !size) {
        rkv_reply_bulk(out,
                       (struct rkv_bytes){size ? value->bytes + (offset - pinned) : NULL, size});
        return;
    }
    rkv_reply_bulk_head(out, size);
    rkv_reply_pinned(out, value->pin, offset, rkv_min(end, pinned));
    if (end > pinned)
        rkv_reply_raw(out, (struct rkv_bytes){value->bytes, end - pinned});
    rkv_reply_raw(out, rkv_word("\r\n"));
}

void rkv_reply_array(struct rkv_output *out, size_t count)
{
    reply_header(out, '*', (int64_t)count);
}

void rkv_reply_set(struct rkv_output *out, size_t count)
{
    reply_header(out, out->resp3 ? '~' : '*', (int64_t)count);
}

void rkv_reply_map(struct rkv_output *out, size_t pairs)
{
    reply_header(out, out->resp3 ? '%' : '*', (int64_t)(out->resp3 ? pairs : 2 * pairs));
}

void rkv_output_print(struct rkv_output *lines, const char *format, ...)
{
    char line[LINE_BYTES_MAX];
    va_list list;
    va_start(list, format);
    rkv_reply_raw(lines, (struct rkv_bytes){line, format_line(line, format, list)});
    va_end(list);
}

void rkv_output_field(struct rkv_output *lines, const char *name, const char *text)
{
    char safe[LINE_BYTES_MAX - 128];
    rkv_escape(safe, sizeof safe, rkv_word(text));
    /* Client libraries would take it for a list of a=1,b=2. */
    for (char *sign = safe; (sign = strchr(sign, '='));)
        *sign = ':';
    rkv_output_print(lines, "%s:%s\r\n", name, safe);
}

void rkv_reply_lines(struct rkv_output *out, struct rkv_output *lines)
{
    struct rkv_bytes kind = rkv_word(out->resp3 ? "txt:" : "");
    reply_header(out, out->resp3 ? '=' : '$', (int64_t)(kind.size + lines->bytes));
    rkv_reply_raw(out, kind);
    rkv_output_take(out, lines);
    rkv_reply_raw(out, rkv_word("\r\n"));
}

void rkv_output_take(struct rkv_output *out, struct rkv_output *from)
{
    while (from->first) {
        struct rkv_part *part = unlink_first(from);
        uint64_t bytes = part->end - part->start;
        if (!part->pin && bytes <= COPIED_BYTES_MAX) {
            rkv_reply_raw(out, (struct rkv_bytes){part->data + part->start, bytes});
            free_part(from, part);
        } else if (may_grow(out, part->capacity)) {
            link_part(out, part);
        } else {
            out->failed = true;
            free_part(from, part);
        }
    }
    out->failed |= from->failed;
}

void rkv_output_clear(struct rkv_output *out)
{
    while (out->first)
        free_part(out, unlink_first(out));
    out->failed = out->has_error = false;
}

size_t rkv_output_gather(const struct rkv_output *out, struct iovec *pieces, size_t capacity)
{
    size_t count = 0;
    for (const struct rkv_part *part = out->first; part && count < capacity; part = part->next)
        for (uint64_t at = part->start; at < part->end && count < capacity;) {
            struct rkv_bytes run = part->pin ? rkv_pin_bytes_at(part->pin, at)
                                             : (struct rkv_bytes){part->data + at, part->end};
            run.size = rkv_min(run.size, part->end - at);
            pieces[count++] = (struct iovec){(void *)run.data, run.size};
            at += run.size;
        }
    return count;
}

void rkv_output_consume(struct rkv_output *out, uint64_t bytes)
{
    while (out->first && out->first->end - out->first->start <= bytes) {
        bytes -= out->first->end - out->first->start;
        free_part(out, unlink_first(out));
    }
    if (out->first) {
        out->first->start += bytes;
        out->bytes -= bytes;
    }
}
