/* A key as one line of JSON: "key" or "key_base64", "value" or "value_base64", and "ttl_ms". */
#ifndef RKV_KVCTL_RECORD_H
#define RKV_KVCTL_RECORD_H

#include "client/tools/shared/words.h"

struct rkv_dump_record {
    struct rkv_bytes key, value;
    uint64_t ttl_ms; /* 0 for none */
    void *memory;    /* after parsing: holds key and value, and is the caller's to free() */
};

/* False, with errno, if it could not be written. */
bool rkv_dump_record_write(FILE *out, const struct rkv_dump_record *record);

enum rkv_status rkv_dump_record_parse(struct rkv_word line, struct rkv_dump_record *record,
                                      struct rkv_error *error);

#endif
