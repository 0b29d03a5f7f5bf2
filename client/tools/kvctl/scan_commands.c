/* Listing keys: in order with their values, or in any order with a cursor. */
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/shared/progress.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define PAGE_ITEMS 1024
#define CURSOR_BYTES_MAX (RKV_KEY_BYTES_MAX + 64) /* a key, and what the library adds */

struct typed_cursor {
    uint8_t bytes[CURSOR_BYTES_MAX];
    size_t size;
};

static struct rkv_bytes text_of(const struct rkv_ctl *ctl, enum rkv_ctl_option option)
{
    return rkv_word_bytes(ctl->options[option].word);
}

static uint64_t limit_of(const struct rkv_ctl *ctl)
{
    return ctl->options[RKV_CTL_LIMIT].given ? ctl->options[RKV_CTL_LIMIT].number : UINT64_MAX;
}

static struct rkv_scan_options scan_options(const struct rkv_ctl *ctl, uint32_t flags)
{
    struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
    options.flags = flags;
    options.page_items = (uint32_t)rkv_min(limit_of(ctl), PAGE_ITEMS);
    options.prefix = text_of(ctl, RKV_CTL_PREFIX);
    return options;
}

enum rkv_status rkv_ctl_next_readable(struct rkv_ctl *ctl, struct rkv_scan *scan,
                                      struct rkv_bytes *key, struct rkv_result *item,
                                      uint64_t *damaged)
{
    enum rkv_status status;
    while ((status = rkv_scan_next(scan, key, item)) == RKV_CORRUPT && key->size > 0) {
        rkv_progress_clear();
        (void)fputs("kvctl: damaged value, left out: ", stderr);
        rkv_word_print(stderr, *key);
        (void)fputc('\n', stderr);
        ++*damaged;
    }
    return rkv_ctl_check(ctl, status);
}

enum rkv_status rkv_ctl_check_damaged(struct rkv_ctl *ctl, uint64_t damaged)
{
    if (damaged == 0)
        return RKV_OK;
    return rkv_fail(&ctl->error, RKV_CORRUPT, "%" PRIu64 " %s damaged on the server", damaged,
                    damaged == 1 ? "key was left out, since its value is"
                                 : "keys were left out, since their values are");
}

enum rkv_status rkv_ctl_unpack(struct rkv_bytes packed, struct rkv_field **fields, size_t *count,
                               struct rkv_error *error)
{
    *fields = NULL;
    enum rkv_status status = rkv_unpack_hash(packed, NULL, 0, count);
    if (status == RKV_BUFFER_TOO_SMALL && !(*fields = calloc(*count, sizeof **fields)))
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    if (*fields)
        status = rkv_unpack_hash(packed, *fields, *count, count);
    return status == RKV_OK ? RKV_OK : rkv_fail(error, status, "%s", rkv_last_error());
}

/* A line for each field, with the key before it. */
static enum rkv_status list_hash(struct rkv_ctl *ctl, struct rkv_bytes key, struct rkv_bytes packed)
{
    struct rkv_field *fields;
    size_t count;
    enum rkv_status status = rkv_ctl_unpack(packed, &fields, &count, &ctl->error);
    for (size_t i = 0; status == RKV_OK && fields && i < count; i++)
        rkv_ctl_item(ctl, (struct rkv_bytes[]){key, fields[i].name, fields[i].value}, 3);
    free(fields);
    return status;
}

enum rkv_status rkv_ctl_scan(struct rkv_ctl *ctl)
{
    bool keys_only = ctl->options[RKV_CTL_KEYS_ONLY].given;
    bool after = ctl->options[RKV_CTL_AFTER].given;
    if (after && ctl->options[RKV_CTL_FROM].given)
        return rkv_fail(&ctl->error, RKV_INVALID, "give --from or --after, not both");
    struct rkv_scan_options options =
        scan_options(ctl, keys_only ? RKV_SCAN_KEYS_ONLY : RKV_SCAN_ANY_TYPE);
    options.from = text_of(ctl, after ? RKV_CTL_AFTER : RKV_CTL_FROM);
    options.before = text_of(ctl, RKV_CTL_BEFORE);

    uint64_t damaged = 0;
    struct rkv_scan *scan = NULL;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_scan_open(ctl->client, &options, &scan));
    for (uint64_t left = limit_of(ctl); status == RKV_OK && left && !ferror(stdout);) {
        struct rkv_bytes key;
        struct rkv_result item;
        status = rkv_ctl_next_readable(ctl, scan, &key, &item, &damaged);
        if (status == RKV_OK && !(after && rkv_bytes_equal(key, options.from))) {
            if (item.type == RKV_TYPE_HASH && !keys_only)
                status = list_hash(ctl, key, item.value);
            else
                rkv_ctl_item(ctl, (struct rkv_bytes[]){key, item.value}, keys_only ? 1 : 2);
            left--;
        }
    }
    rkv_scan_close(scan);
    if (status == RKV_UNSUPPORTED)
        rkv_fail_within(&ctl->error, status, "cannot scan in order (`kvctl keys` needs none)");
    return status == RKV_OK || status == RKV_NOT_FOUND ? rkv_ctl_check_damaged(ctl, damaged)
                                                       : status;
}

static struct rkv_bytes cursor_bytes(const struct typed_cursor *cursor)
{
    return (struct rkv_bytes){cursor->bytes, cursor->size};
}

static bool parse_cursor(struct rkv_word hex, struct typed_cursor *cursor)
{
    return sodium_hex2bin(cursor->bytes, sizeof cursor->bytes, hex.text ? hex.text : "", hex.size,
                          NULL, &cursor->size, NULL) == 0;
}

/* Returns whether the scan has moved on from `cursor`, which is brought up to date. */
static bool follow_cursor(const struct rkv_scan *scan, struct typed_cursor *cursor)
{
    struct rkv_bytes now = rkv_scan_cursor(scan);
    if (!now.size || now.size > CURSOR_BYTES_MAX || rkv_bytes_equal(now, cursor_bytes(cursor)))
        return false;
    rkv_copy(cursor->bytes, now);
    cursor->size = now.size;
    return true;
}

static void print_cursor(struct rkv_ctl *ctl, const struct typed_cursor *cursor)
{
    char hex[2 * CURSOR_BYTES_MAX + 1];
    sodium_bin2hex(hex, sizeof hex, cursor->bytes, cursor->size);
    if (ctl->line_mode)
        rkv_ctl_text_result(ctl, hex);
    else if (fflush(stdout) == 0)
        (void)fprintf(stderr, "kvctl: go on with --cursor %s\n", hex);
}

enum rkv_status rkv_ctl_keys(struct rkv_ctl *ctl)
{
    struct typed_cursor cursor;
    if (!parse_cursor(ctl->options[RKV_CTL_CURSOR].word, &cursor))
        return rkv_fail(&ctl->error, RKV_INVALID, "that cursor is not one that `keys` printed");
    struct rkv_scan_options options = scan_options(ctl, RKV_SCAN_ANY_ORDER | RKV_SCAN_KEYS_ONLY);
    options.cursor = cursor_bytes(&cursor);

    struct rkv_scan *scan = NULL;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_scan_open(ctl->client, &options, &scan));
    for (uint64_t count = 1; status == RKV_OK && !ferror(stdout); count++) {
        struct rkv_bytes key;
        struct rkv_result item;
        status = rkv_ctl_check(ctl, rkv_scan_next(scan, &key, &item));
        if (status != RKV_OK)
            break;
        rkv_ctl_item(ctl, &key, 1);
        /* A cursor moves a page at a time. Stopping within one would make no progress. */
        if (follow_cursor(scan, &cursor) && count >= limit_of(ctl)) {
            print_cursor(ctl, &cursor);
            break;
        }
    }
    rkv_scan_close(scan);
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}
