#include "tests/support/strict/table.h"

#include "tests/support/strict/layer.h"

#define BUCKET_BITS 13

static struct strict_entry *buckets[1 << BUCKET_BITS];

static struct strict_entry **bucket_of(const void *owner, uint64_t number)
{
    /* Fibonacci hashing: the top bits of a product with 2^64 over the golden ratio. */
    return &buckets[((uintptr_t)owner + number) * 0x9e3779b97f4a7c15U >> (64 - BUCKET_BITS)];
}

void strict_table_add(struct strict_entry *entry, const void *owner, uint64_t number)
{
    struct strict_entry **bucket = bucket_of(owner, number);
    *entry = (struct strict_entry){*bucket, owner, number};
    *bucket = entry;
}

void strict_table_remove(struct strict_entry *entry)
{
    struct strict_entry **link = bucket_of(entry->owner, entry->number);
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
}

void *strict_table_find(const void *owner, uint64_t number)
{
    struct strict_entry *entry = *bucket_of(owner, number);
    while (entry && (entry->owner != owner || entry->number != number))
        entry = entry->next;
    return entry;
}

void *strict_record_of(const void *object)
{
    void *record = strict_table_find(object, STRICT_ITSELF);
    if (!record)
        strict_fault("the verbs object at %p was destroyed, or made by a call that the layer does "
                     "not know",
                     object);
    return record;
}
