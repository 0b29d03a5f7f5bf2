#include "common/rdb/compact.h"

#include "common/rdb/input.h"

#define END_MARK 0xff
#define UNCOUNTED 0xffff /* in a header, for this many entries or more */

static struct rkv_bytes take(struct rkv_rdb_compact *list, uint64_t bytes)
{
    if (list->damaged || bytes > (uint64_t)(list->end - list->at)) {
        list->damaged = true;
        return (struct rkv_bytes){0};
    }
    list->at += bytes;
    return (struct rkv_bytes){list->at - bytes, bytes};
}

/* The lowest byte comes first. */
static uint64_t take_number(struct rkv_rdb_compact *list, unsigned bytes)
{
    struct rkv_bytes raw = take(list, bytes);
    uint64_t number = 0;
    for (size_t i = 0; i < raw.size; i++)
        number |= (uint64_t)((const uint8_t *)raw.data)[i] << 8 * i;
    return number;
}

static struct rkv_bytes spell(struct rkv_rdb_compact *list, int64_t number)
{
    return (struct rkv_bytes){list->digits, rkv_format_integer(number, list->digits)};
}

static struct rkv_bytes take_integer(struct rkv_rdb_compact *list, unsigned bytes)
{
    return spell(list, rkv_rdb_signed(take_number(list, bytes), 8 * bytes));
}

void rkv_rdb_compact_open(struct rkv_rdb_compact *list, struct rkv_bytes bytes, bool ziplist)
{
    *list = (struct rkv_rdb_compact){.ziplist = ziplist, .damaged = true};
    if (!bytes.size)
        return;
    list->at = bytes.data;
    list->end = list->at + bytes.size - 1;
    list->damaged = *list->end != END_MARK;
    if (take_number(list, 4) != bytes.size)
        list->damaged = true;
    if (ziplist)
        (void)take(list, 4); /* where the last entry is */
    list->promised_count = take_number(list, 2);
}

static struct rkv_bytes ziplist_entry(struct rkv_rdb_compact *list)
{
    /* The length of the entry before, for walking backwards. */
    if (take_number(list, 1) == 0xfe)
        (void)take(list, 4);
    uint64_t head = take_number(list, 1);
    if (head < 0x40)
        return take(list, head);
    if (head < 0x80)
        return take(list, (head & 0x3f) << 8 | take_number(list, 1));
    if (head >= 0xf1 && head <= 0xfd)
        return spell(list, (int64_t)head - 0xf1);
    switch (head) {
    case 0x80:
        return take(list, __builtin_bswap32((uint32_t)take_number(list, 4)));
    case 0xfe:
        return take_integer(list, 1);
    case 0xc0:
        return take_integer(list, 2);
    case 0xf0:
        return take_integer(list, 3);
    case 0xd0:
        return take_integer(list, 4);
    case 0xe0:
        return take_integer(list, 8);
    default:
        list->damaged = true;
        return (struct rkv_bytes){0};
    }
}

static struct rkv_bytes listpack_content(struct rkv_rdb_compact *list)
{
    static const unsigned integer_bytes[] = {2, 3, 4, 8};
    uint64_t head = take_number(list, 1);
    if (head < 0x80)
        return spell(list, (int64_t)head);
    if (head < 0xc0)
        return take(list, head & 0x3f);
    if (head < 0xe0)
        return spell(list, rkv_rdb_signed(head << 8 | take_number(list, 1), 13));
    if (head < 0xf0)
        return take(list, (head & 0x0f) << 8 | take_number(list, 1));
    if (head == 0xf0)
        return take(list, take_number(list, 4));
    if (head <= 0xf4)
        return take_integer(list, integer_bytes[head - 0xf1]);
    list->damaged = true;
    return (struct rkv_bytes){0};
}

static struct rkv_bytes listpack_entry(struct rkv_rdb_compact *list)
{
    const uint8_t *start = list->at;
    struct rkv_bytes entry = listpack_content(list);
    /* Its own length follows, 7 bits to a byte, for walking backwards. A length that exactly fills
     * two bytes or more may have one more before them, which is zero. */
    uint64_t length = (uint64_t)(list->at - start);
    unsigned bytes = 1;
    while (length >> 7 * bytes)
        bytes++;
    (void)take(list, bytes + (list->at < list->end && !*list->at));
    return entry;
}

bool rkv_rdb_compact_next(struct rkv_rdb_compact *list, struct rkv_bytes *entry)
{
    if (list->damaged)
        return false;
    if (list->at == list->end) {
        list->damaged = list->promised_count != UNCOUNTED && list->promised_count != list->count;
        return false;
    }
    *entry = list->ziplist ? ziplist_entry(list) : listpack_entry(list);
    list->count++;
    return !list->damaged;
}
