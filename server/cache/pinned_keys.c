#include "server/cache/pinned_keys.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/runtime/clock.h"

#define BINS 16384 /* a multiple of any count of partitions */

bool rkv_pinned_keys_open(struct rkv_pinned_keys *pinned, unsigned partition_count,
                          uint64_t bytes_max)
{
    *pinned = (struct rkv_pinned_keys){.bins = calloc(BINS, sizeof(struct rkv_pinned_key *)),
                                       .partition_count = partition_count,
                                       .bytes_max = bytes_max};
    for (unsigned i = 0; i < RKV_NAMESPACE_NUMBERS; i++)
        pinned->own_bytes_max[i] = bytes_max;
    return pinned->bins;
}

void rkv_pinned_keys_close(struct rkv_pinned_keys *pinned)
{
    for (unsigned i = 0; pinned->count && i < pinned->partition_count; i++)
        rkv_pinned_keys_prune(pinned, i, NULL, NULL);
    free(pinned->bins);
}

/* The link to the key's pin, or the NULL at the end of its bin. */
static struct rkv_pinned_key **find(const struct rkv_pinned_keys *pinned, uint64_t hash,
                                    struct rkv_bytes key)
{
    struct rkv_pinned_key **link = &pinned->bins[hash % BINS];
    while (*link && ((*link)->hash != hash ||
                     !rkv_bytes_equal((struct rkv_bytes){(*link)->key, (*link)->key_bytes}, key)))
        link = &(*link)->next;
    return link;
}

bool rkv_key_is_pinned(const struct rkv_pinned_keys *pinned, uint64_t hash, struct rkv_bytes key)
{
    const struct rkv_pinned_key *pin =
        rkv_any_key_is_pinned(pinned) ? *find(pinned, hash, key) : NULL;
    return pin && !rkv_is_expired(pin->until_ms);
}

static uint64_t charge(size_t key_bytes, uint64_t value_bytes)
{
    return RKV_PINNED_KEY_OVERHEAD_BYTES + key_bytes + value_bytes;
}

/* Replaces a part of a total, unless that would take it past `limit`. */
static bool recount(_Atomic uint64_t *total, uint64_t before, uint64_t after, uint64_t limit)
{
    for (uint64_t seen = *total; seen - before + after <= limit;)
        if (atomic_compare_exchange_weak(total, &seen, seen - before + after))
            return true;
    return false;
}

/* The same for the bytes of all pins, and those of the key's namespace. */
static bool recount_bytes(struct rkv_pinned_keys *pinned, struct rkv_bytes key, uint64_t before,
                          uint64_t after)
{
    unsigned number = rkv_namespace_of(key);
    /* A cap may have been lowered below what is pinned. */
    uint64_t own_max = after > before ? atomic_load(&pinned->own_bytes_max[number]) : UINT64_MAX;
    if (!recount(&pinned->own_bytes[number], before, after, own_max))
        return false;
    if (recount(&pinned->bytes, before, after, pinned->bytes_max))
        return true;
    pinned->own_bytes[number] += before - after;
    return false;
}

static void drop(struct rkv_pinned_keys *pinned, struct rkv_pinned_key **link)
{
    struct rkv_pinned_key *pin = *link;
    *link = pin->next;
    RKV_ASSERT(recount_bytes(pinned, (struct rkv_bytes){pin->key, pin->key_bytes},
                             charge(pin->key_bytes, pin->value_bytes), 0));
    pinned->count--;
    free(pin);
}

enum rkv_status rkv_pinned_keys_add(struct rkv_pinned_keys *pinned, uint64_t hash,
                                    struct rkv_bytes key, uint64_t value_bytes, uint64_t until_ms,
                                    struct rkv_error *error)
{
    struct rkv_pinned_key **link = find(pinned, hash, key);
    if (*link) {
        (*link)->until_ms = until_ms;
        return RKV_OK;
    }
    struct rkv_pinned_key *pin = malloc(sizeof *pin + key.size);
    if (!pin)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a pin");
    if (!recount(&pinned->count, 0, 1, RKV_PINNED_KEYS_MAX)) {
        free(pin);
        return rkv_fail(error, RKV_FULL, "the server has its limit of %d pinned keys; unpin some",
                        RKV_PINNED_KEYS_MAX);
    }
    if (!recount_bytes(pinned, key, 0, charge(key.size, value_bytes))) {
        pinned->count--;
        free(pin);
        uint64_t own_max =
            rkv_min(atomic_load(&pinned->own_bytes_max[rkv_namespace_of(key)]), pinned->bytes_max);
        return rkv_fail(
            error, RKV_FULL,
            "pinned keys may take %s%s, and this one does not fit; unpin some, or raise "
            "--pin-percent%s",
            rkv_size_text(own_max).text,
            own_max < pinned->bytes_max ? " of this namespace's memory" : "",
            own_max < pinned->bytes_max ? " or the namespace's quota" : "");
    }
    *pin = (struct rkv_pinned_key){
        .hash = hash, .until_ms = until_ms, .value_bytes = value_bytes, .key_bytes = key.size};
    rkv_copy(pin->key, key);
    *link = pin;
    return RKV_OK;
}

bool rkv_pinned_keys_remove(struct rkv_pinned_keys *pinned, uint64_t hash, struct rkv_bytes key)
{
    struct rkv_pinned_key **link = find(pinned, hash, key);
    bool held = *link && !rkv_is_expired((*link)->until_ms);
    if (*link)
        drop(pinned, link);
    return held;
}

void rkv_pinned_keys_resize(struct rkv_pinned_keys *pinned, uint64_t hash, struct rkv_bytes key,
                            uint64_t value_bytes)
{
    struct rkv_pinned_key **link = find(pinned, hash, key);
    if (!*link || (*link)->value_bytes == value_bytes)
        return;
    if (recount_bytes(pinned, key, (*link)->value_bytes, value_bytes)) {
        (*link)->value_bytes = value_bytes;
    } else {
        pinned->dropped += !rkv_is_expired((*link)->until_ms);
        drop(pinned, link);
    }
}

void rkv_pinned_keys_prune(struct rkv_pinned_keys *pinned, unsigned partition,
                           bool (*keep)(void *context, const struct rkv_pinned_key *pin),
                           void *context)
{
    if (!rkv_any_key_is_pinned(pinned))
        return;
    uint64_t now_ms = rkv_server_ms();
    for (unsigned bin = partition; bin < BINS; bin += pinned->partition_count)
        for (struct rkv_pinned_key **link = &pinned->bins[bin]; *link;) {
            if ((*link)->until_ms > now_ms && keep && keep(context, *link))
                link = &(*link)->next;
            else
                drop(pinned, link);
        }
}

/* In an image, each is followed by its key. */
struct saved_pin {
    uint64_t hash, until_ms, value_bytes, key_bytes;
};

void rkv_pinned_keys_carry(struct rkv_pinned_keys *pinned, struct rkv_image *image)
{
    RKV_CARRY(image, "pins.dropped", pinned->dropped);
    struct saved_pin saved;
    if (rkv_image_is_loading(image)) {
        struct rkv_bytes rest = rkv_image_find(image, "pins"), key;
        while (rkv_section_read(&rest, &saved, sizeof saved) &&
               rkv_section_split(&rest, saved.key_bytes, &key))
            pinned->dropped += rkv_pinned_keys_add(pinned, saved.hash, key, saved.value_bytes,
                                                   saved.until_ms, NULL) != RKV_OK;
        return;
    }
    for (unsigned bin = 0; bin < BINS; bin++)
        for (const struct rkv_pinned_key *pin = pinned->bins[bin]; pin; pin = pin->next) {
            saved = (struct saved_pin){pin->hash, pin->until_ms, pin->value_bytes, pin->key_bytes};
            rkv_image_append(image, "pins", &saved, sizeof saved);
            rkv_image_append(image, "pins", pin->key, pin->key_bytes);
        }
}
