/* Reads the fields of JSON objects. The first that is missing or malformed is remembered, so a
 * caller reads them all and checks once. */
#ifndef RKV_SERVER_CLUSTER_JSON_H
#define RKV_SERVER_CLUSTER_JSON_H

#include <jansson.h>
#include <stdbool.h>

#include "common/base/error.h"

/* It starts as zeros. */
struct rkv_fields {
    const char *bad; /* the name of that field */
};

void rkv_fields_reject(struct rkv_fields *fields, const char *name);

/* A number may be written as a string of digits, which is how etcd writes those of 64 bits. */
uint64_t rkv_field_number(struct rkv_fields *fields, const json_t *object, const char *name,
                          uint64_t most);
bool rkv_field_flag(struct rkv_fields *fields, const json_t *object, const char *name);
void rkv_field_text(struct rkv_fields *fields, const json_t *object, const char *name, char *out,
                    size_t capacity);
/* For words that people read: what does not fit is cut off, between two characters. */
void rkv_field_words(struct rkv_fields *fields, const json_t *object, const char *name, char *out,
                     size_t capacity);
/* NULL if it is bad. */
json_t *rkv_field_array(struct rkv_fields *fields, const json_t *object, const char *name,
                        size_t most);

/* 0 if it is missing or malformed. etcd leaves out every field that is 0. */
uint64_t rkv_field_or_zero(const json_t *object, const char *name);

/* These give NULL when memory has run out. */
json_t *rkv_json_digits(uint64_t number);
/* With '?' for each byte that a terminal could not show. */
json_t *rkv_json_printable(const char *text);
/* Takes `value`, which may be NULL. The text is for the caller to free. */
char *rkv_json_finish(json_t *value);

/* Takes `item`. If that fails or is NULL, it frees the array and sets it to NULL. */
void rkv_json_append(json_t **array, json_t *item);

#endif
