/* One hash table for all of the layer's records, each of which begins with an entry. Every call
 * needs the layer's lock. */
#ifndef RKV_TESTS_STRICT_TABLE_H
#define RKV_TESTS_STRICT_TABLE_H

#include <stdint.h>

/* A verbs object's record has the key (object, STRICT_ITSELF), a region's (domain, lkey), and a
 * work request's (NULL, serial). */
#define STRICT_ITSELF UINT64_MAX

struct strict_entry {
    struct strict_entry *next;
    const void *owner;
    uint64_t number;
};

void strict_table_add(struct strict_entry *entry, const void *owner, uint64_t number);
void strict_table_remove(struct strict_entry *entry);

/* The newest record with that key, or NULL. */
void *strict_table_find(const void *owner, uint64_t number);

/* The record of a verbs object. It ends the process if there is none. */
void *strict_record_of(const void *object) __attribute__((returns_nonnull));

#endif
