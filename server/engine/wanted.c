#include "server/engine/wanted.h"

#include <stdlib.h>

#define CHARGE_MIN (4 * RKV_KIB)
#define BYTES_PER_CHAIN (4 * CHARGE_MIN) /* of the arena */
#define KEY_WEIGHT 16                    /* so that the keys take 1/16 of its size at most */

struct wanted_entry {
    struct rkv_list by_age;
    struct wanted_entry *next; /* in its chain */
    uint64_t hash, value_bytes;
    size_t key_bytes;
    bool is_used;
    uint8_t key[];
};

struct rkv_wanted {
    pthread_mutex_t mutex;
    struct rkv_list by_age; /* the oldest first */
    uint64_t charge, charge_max;
    _Atomic size_t count;
    _Atomic uint64_t arrivals;
    size_t chain_count;
    struct wanted_entry *chains[];
};

struct rkv_wanted *rkv_wanted_open(uint64_t arena_bytes)
{
    size_t chain_count = arena_bytes / BYTES_PER_CHAIN + 1;
    struct rkv_wanted *made = calloc(1, sizeof *made + chain_count * sizeof(struct wanted_entry *));
    if (made) {
        made->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        rkv_list_init(&made->by_age);
        made->charge_max = arena_bytes;
        made->chain_count = chain_count;
    }
    return made;
}

void rkv_wanted_close(struct rkv_wanted *wanted)
{
    if (!wanted)
        return;
    RKV_LIST_EACH (link, &wanted->by_age)
        free(RKV_CONTAINER(link, struct wanted_entry, by_age));
    free(wanted);
}

static uint64_t charge_of(const struct wanted_entry *entry)
{
    return rkv_max(entry->value_bytes + KEY_WEIGHT * entry->key_bytes, CHARGE_MIN);
}

/* ---- The mutex is held for these */

/* The link to the hash's entry, or else the end of its chain. */
static struct wanted_entry **find(struct rkv_wanted *wanted, uint64_t hash)
{
    struct wanted_entry **link = &wanted->chains[hash % wanted->chain_count];
    while (*link && (*link)->hash != hash)
        link = &(*link)->next;
    return link;
}

static void forget(struct rkv_wanted *wanted, uint64_t hash)
{
    struct wanted_entry **link = find(wanted, hash), *entry = *link;
    if (!entry)
        return;
    *link = entry->next;
    rkv_list_remove(&entry->by_age);
    wanted->charge -= charge_of(entry);
    wanted->count--;
    free(entry);
}

static const struct wanted_entry *oldest(const struct rkv_wanted *wanted)
{
    return RKV_CONTAINER(wanted->by_age.next, struct wanted_entry, by_age);
}

/* ---- They take it */

bool rkv_wanted_add(struct rkv_wanted *wanted, const struct rkv_wanted_key *key)
{
    /* Without the memory, the key comes in when it is read. */
    struct wanted_entry head = {.hash = key->hash,
                                .value_bytes = key->value_bytes,
                                .key_bytes = key->key.size,
                                .is_used = key->is_used};
    struct wanted_entry *entry =
        charge_of(&head) <= wanted->charge_max ? malloc(sizeof *entry + key->key.size) : NULL;
    if (!entry)
        return false;
    *entry = head;
    rkv_copy(entry->key, key->key);
    rkv_lock(&wanted->mutex);
    bool is_first = !wanted->count;
    forget(wanted, key->hash);
    while (wanted->charge + charge_of(entry) > wanted->charge_max)
        forget(wanted, oldest(wanted)->hash);
    *find(wanted, key->hash) = entry;
    rkv_list_append(&wanted->by_age, &entry->by_age);
    wanted->charge += charge_of(entry);
    wanted->count++;
    wanted->arrivals += !key->is_used;
    rkv_unlock(&wanted->mutex);
    return is_first;
}

bool rkv_wanted_take(struct rkv_wanted *wanted, uint8_t space[RKV_KEY_BYTES_MAX],
                     struct rkv_wanted_key *key)
{
    rkv_lock(&wanted->mutex);
    bool any = wanted->count;
    if (any) {
        const struct wanted_entry *entry = oldest(wanted);
        memcpy(space, entry->key, entry->key_bytes);
        *key = (struct rkv_wanted_key){
            entry->hash, entry->value_bytes, {space, entry->key_bytes}, entry->is_used};
        forget(wanted, key->hash);
    }
    rkv_unlock(&wanted->mutex);
    return any;
}

size_t rkv_wanted_count(const struct rkv_wanted *wanted)
{
    return wanted->count;
}

uint64_t rkv_wanted_arrivals(const struct rkv_wanted *wanted)
{
    return wanted->arrivals;
}
