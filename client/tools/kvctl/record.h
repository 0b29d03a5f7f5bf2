/* The lines of a dump: a key each, as JSON. docs/reference/tools.md describes the fields.
 *
 * The first line has a field that promises a count of the keys on the last, so that a load can tell
 * when a dump broke off. Those fields have no lines of their own, which leaves a dump readable by
 * any program that expects a key on each line. */
#ifndef RKV_KVCTL_RECORD_H
#define RKV_KVCTL_RECORD_H

#include "client/tools/shared/words.h"

struct rkv_dump_record {
    struct rkv_bytes key, value; /* a dump of no keys has one line, whose key is empty */
    uint64_t ttl_ms;             /* 0 for none */
    uint64_t dumped_at_ms;       /* the Unix time from which ttl_ms counts, or 0 for the load's */

    /* For writing a hash, in place of the value. */
    struct rkv_field *fields;
    size_t field_count;

    /* Set by parsing. */
    bool is_hash;       /* the value is a packed hash */
    bool first, last;   /* of its dump */
    uint64_t dump_keys; /* if it is the last */
    void *memory;       /* holds key and value, and is the caller's to free() */
};

struct rkv_dump_writer {
    FILE *out;
    uint64_t keys;
};

/* These give false, with errno, if they could not write. A key's line stays open until the next
 * call, which knows whether it is the last. Only a `whole` dump gets its count. */
bool rkv_dump_write(struct rkv_dump_writer *writer, const struct rkv_dump_record *record);
bool rkv_dump_end(struct rkv_dump_writer *writer, bool whole);

enum rkv_status rkv_dump_record_parse(struct rkv_word line, struct rkv_dump_record *record,
                                      struct rkv_error *error);

/* A quick test, after which only parsing can tell whether the line begins or ends a dump. */
bool rkv_dump_line_may_be_marked(struct rkv_word line);

/* The time as dumped_at_ms has it. */
uint64_t rkv_dump_now_ms(void);

#endif
