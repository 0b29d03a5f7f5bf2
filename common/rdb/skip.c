#include "common/rdb/skip.h"

#include <inttypes.h>

#include "common/rdb/codes.h"

/* Passes over what a layout spells, a character for each item:
 *
 *   n  a number, encoded as a length      s  a string      1, 4, 8  that many bytes
 *   (  a count, and that many times all up to the matching )
 *
 * Returns where the layout or its group ends. With `dry`, that is all that it does. */
static const char *walk(struct rkv_rdb_input *in, const char *layout, bool dry)
{
    for (; *layout && *layout != ')'; layout++) {
        if (*layout == '(') {
            for (uint64_t left = dry ? 0 : rkv_rdb_length(in); left && rkv_rdb_ok(in); left--)
                (void)walk(in, layout + 1, false);
            layout = walk(in, layout + 1, true);
        } else if (dry) {
            continue;
        } else if (*layout == 'n') {
            (void)rkv_rdb_length(in);
        } else if (*layout == 's') {
            rkv_rdb_skip_string(in);
        } else {
            rkv_rdb_take(in, NULL, (uint64_t)(*layout - '0'));
        }
    }
    return layout;
}

static void skip(struct rkv_rdb_input *in, const char *layout)
{
    (void)walk(in, layout, false);
}

/* A stream is its entries, their count and last id, and its consumer groups. */
#define ENTRIES "(ss)nnn"
#define TRIMMING "nnnnn" /* the first id, the highest deleted one, and how many were ever added */
#define PENDING "(888n)" /* each entry's id, and when and how often it was delivered */
#define IDS "(88)"
#define PRODUCERS "nn(s(snn))nn" /* what it keeps to drop entries that are sent twice */

static const struct {
    unsigned code;
    enum rkv_rdb_kind kind;
    const char *layout;
} plain_types[] = {
    {RKV_RDB_LIST, RKV_RDB_IS_LIST, "(s)"},
    {RKV_RDB_LIST_ZIPLIST, RKV_RDB_IS_LIST, "s"},
    {RKV_RDB_LIST_ZIPLISTS, RKV_RDB_IS_LIST, "(s)"},
    {RKV_RDB_LIST_LISTPACKS, RKV_RDB_IS_LIST, "(ns)"},
    {RKV_RDB_SET, RKV_RDB_IS_SET, "(s)"},
    {RKV_RDB_SET_INTSET, RKV_RDB_IS_SET, "s"},
    {RKV_RDB_SET_LISTPACK, RKV_RDB_IS_SET, "s"},
    {RKV_RDB_ZSET, RKV_RDB_IS_SORTED_SET, "(s8)"},
    {RKV_RDB_ZSET_ZIPLIST, RKV_RDB_IS_SORTED_SET, "s"},
    {RKV_RDB_ZSET_LISTPACK, RKV_RDB_IS_SORTED_SET, "s"},
    {RKV_RDB_STREAM_1, RKV_RDB_IS_STREAM, ENTRIES "(snn" PENDING "(s8" IDS "))"},
    {RKV_RDB_STREAM_2, RKV_RDB_IS_STREAM, ENTRIES TRIMMING "(snnn" PENDING "(s8" IDS "))"},
    {RKV_RDB_STREAM_3, RKV_RDB_IS_STREAM, ENTRIES TRIMMING "(snnn" PENDING "(s88" IDS "))"},
    {RKV_RDB_STREAM_4, RKV_RDB_IS_STREAM,
     ENTRIES TRIMMING "(snnn" PENDING "(s88" IDS "))" PRODUCERS},
    {RKV_RDB_STREAM_5, RKV_RDB_IS_STREAM,
     ENTRIES TRIMMING "(snnn" PENDING "(s88" IDS ")" IDS ")" PRODUCERS},
};

/* Each item that a module saves has a tag before it, and the tag 0 ends them. */
static void skip_module_items(struct rkv_rdb_input *in)
{
    static const char *const layouts[] = {"", "n", "n", "4", "8", "s"};
    for (uint64_t tag; (tag = rkv_rdb_length(in));)
        if (tag < RKV_COUNT(layouts))
            skip(in, layouts[tag]);
        else
            rkv_rdb_damaged(in, "an item of a module has an unknown tag");
}

static void skip_array(struct rkv_rdb_input *in)
{
    static const char *const layouts[] = {"s", "8", "8", "s"};
    uint64_t left = rkv_rdb_length(in);
    if (rkv_rdb_length(in))
        skip(in, "n"); /* where the next insert goes */
    for (; left && rkv_rdb_ok(in); left--) {
        skip(in, "n"); /* its index */
        uint64_t tag = rkv_rdb_length(in);
        if (tag < RKV_COUNT(layouts))
            skip(in, layouts[tag]);
        else
            rkv_rdb_damaged(in, "an element of an array has an unknown tag");
    }
}

static void skip_text_scores(struct rkv_rdb_input *in)
{
    for (uint64_t left = rkv_rdb_length(in); left && rkv_rdb_ok(in); left--) {
        skip(in, "s");
        uint64_t digits = rkv_rdb_fixed(in, 1);
        if (digits < 253) /* the others stand for NaN and the infinities */
            rkv_rdb_take(in, NULL, digits);
    }
}

enum rkv_rdb_kind rkv_rdb_skip_value(struct rkv_rdb_input *in, unsigned code)
{
    for (size_t i = 0; i < RKV_COUNT(plain_types); i++) {
        if (plain_types[i].code == code) {
            skip(in, plain_types[i].layout);
            return plain_types[i].kind;
        }
    }
    if (code == RKV_RDB_ZSET_TEXT_SCORES) {
        skip_text_scores(in);
        return RKV_RDB_IS_SORTED_SET;
    }
    if (code == RKV_RDB_MODULE) {
        skip(in, "n"); /* the module's id */
        skip_module_items(in);
    } else if (code == RKV_RDB_ARRAY) {
        skip_array(in);
    } else if (rkv_rdb_ok(in)) {
        in->status = rkv_fail(in->error, RKV_UNSUPPORTED,
                              "it has the unknown type %u before byte %" PRIu64
                              ", so it is damaged, or from a release that is too new or too old",
                              code % RKV_RDB_VALKEY, rkv_rdb_offset(in));
    }
    return RKV_RDB_IS_OTHER;
}

bool rkv_rdb_skip_section(struct rkv_rdb_input *in, unsigned code)
{
    switch (code) {
    case RKV_RDB_SLOT_SIZES:
        skip(in, "nnn");
        return true;
    case RKV_RDB_DATABASE_SIZES:
        skip(in, "nn");
        return true;
    case RKV_RDB_IDLE_TIME:
        skip(in, "n");
        return true;
    case RKV_RDB_FREQUENCY:
        skip(in, "1");
        return true;
    case RKV_RDB_VALKEY_SLOT_IMPORT:
        skip(in, "s(nn)");
        return true;
    case RKV_RDB_MODULE_DATA:
        skip(in, "n");
        skip_module_items(in);
        return true;
    case RKV_RDB_KEY_METADATA:
        for (uint64_t left = rkv_rdb_length(in); left && rkv_rdb_ok(in); left--) {
            skip(in, "4"); /* its class */
            skip_module_items(in);
        }
        return true;
    default:
        return false;
    }
}
