/* Replies on their way out: a queue of bytes, in which a long value is a reference to the arena. */
#ifndef RKV_SERVER_RESP_OUTPUT_H
#define RKV_SERVER_RESP_OUTPUT_H

#include "server/engine/engine.h"
#include "server/frontend/redis/protocol/words.h"

struct rkv_part;

/* Zeroed, it is empty. */
struct rkv_output {
    struct rkv_part *first, *last;
    struct rkv_part **spare; /* optional: where a large part is borrowed from, and returned */
    uint64_t bytes;          /* to be sent */
    uint64_t heap_bytes, heap_bytes_max; /* 0 for no limit */
    unsigned pins; /* long values in it, each of which pins part of the arena */
    bool resp3;
    bool has_error; /* set by rkv_reply_error(), and cleared by whoever counts it */
    bool failed;    /* for lack of memory: some of it is missing */
};

/* Lets an empty output start in this much memory of the caller's, until it is emptied again. */
#define RKV_LENT_BYTES 512
void rkv_output_lend(struct rkv_output *out, void *memory);

void rkv_reply_raw(struct rkv_output *out, struct rkv_bytes bytes);
void rkv_reply_ok(struct rkv_output *out);
void rkv_reply_status(struct rkv_output *out, const char *text);
/* Starts with its code, such as ERR. Line ends become spaces, and whatever else is not printable is
 * escaped, since tools show an error as it comes. */
void rkv_reply_error(struct rkv_output *out, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void rkv_reply_integer(struct rkv_output *out, int64_t number);
void rkv_reply_bulk(struct rkv_output *out, struct rkv_bytes bytes);
void rkv_reply_text(struct rkv_output *out, const char *text);
void rkv_reply_null(struct rkv_output *out);
void rkv_reply_null_array(struct rkv_output *out);

/* `size` bytes of a value, from `offset`. */
void rkv_reply_value(struct rkv_output *out, const struct rkv_value *value, uint64_t offset,
                     uint64_t size);

/* For a string that is sent in parts: its length, and bytes `start` to `end` of a pin. A line's end
 * must follow the last. */
void rkv_reply_bulk_head(struct rkv_output *out, uint64_t size);
void rkv_reply_pinned(struct rkv_output *out, struct rkv_pin *pin, uint64_t start, uint64_t end);

/* Each is followed by its elements. In RESP2 they are all arrays. */
void rkv_reply_array(struct rkv_output *out, size_t count);
void rkv_reply_set(struct rkv_output *out, size_t count);
void rkv_reply_map(struct rkv_output *out, size_t pairs);

/* Lines for people, gathered in an output of their own, which it empties. */
void rkv_output_print(struct rkv_output *lines, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Adds "name:text" as INFO does. Whatever the text, it stays one field on one line. */
void rkv_output_field(struct rkv_output *lines, const char *name, const char *text);
void rkv_reply_lines(struct rkv_output *out, struct rkv_output *lines);

/* Moves all of `from` to the end. */
void rkv_output_take(struct rkv_output *out, struct rkv_output *from);
void rkv_output_clear(struct rkv_output *out);

/* Lists what is to be sent next, and returns how many pieces that is. */
size_t rkv_output_gather(const struct rkv_output *out, struct iovec *pieces, size_t capacity);
void rkv_output_consume(struct rkv_output *out, uint64_t bytes);

#endif
