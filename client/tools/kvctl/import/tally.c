#include "client/tools/kvctl/import/tally.h"

#include <inttypes.h>

#include "client/tools/kvctl/import/report.h"
#include "client/tools/shared/words.h"
#include "common/format/checksum.h"

/* Past these, a key may be counted again. */
#define REMEMBERED_MAX 4000000

static bool is_new(struct rkv_import_tally *tally, uint64_t database, struct rkv_bytes key)
{
    uint64_t digest = rkv_checksum(key.data, key.size, database);
    size_t before = tally->seen.count;
    return before >= REMEMBERED_MAX ||
           !rkv_import_keys_insert(&tally->seen, (struct rkv_bytes){&digest, sizeof digest}) ||
           tally->seen.count > before;
}

void rkv_import_tally_add(struct rkv_import_tally *tally, uint64_t database, struct rkv_bytes key,
                          const char *reason)
{
    if (!is_new(tally, database, key))
        return;
    struct rkv_import_reason *row = tally->reasons;
    while (row->text && strcmp(row->text, reason) != 0)
        RKV_ASSERT(++row < tally->reasons + RKV_IMPORT_REASONS_MAX);
    row->text = reason;
    if (row->count < RKV_IMPORT_NAMED_MAX) {
        struct rkv_import_named_key *named = &row->named[row->count];
        *named = (struct rkv_import_named_key){.database = database, .size = key.size};
        rkv_copy(named->start,
                 (struct rkv_bytes){key.data, rkv_min(key.size, sizeof named->start)});
    }
    row->count++;
    tally->count++;
}

static void print_key(const struct rkv_import_named_key *key)
{
    (void)fprintf(stderr, "    db %" PRIu64 "  ", key->database);
    rkv_word_print(stderr, (struct rkv_bytes){key->start, rkv_min(key->size, sizeof key->start)});
    if (key->size > sizeof key->start)
        (void)fprintf(stderr, "... (%zu bytes)", key->size);
    (void)fputc('\n', stderr);
}

void rkv_import_tally_print(const struct rkv_import_tally *tally, const char *heading)
{
    rkv_import_say("%s", heading);
    for (size_t i = 0; i < RKV_IMPORT_REASONS_MAX && tally->reasons[i].text; i++) {
        const struct rkv_import_reason *row = &tally->reasons[i];
        (void)fprintf(stderr, "  %s: %" PRIu64 "\n", row->text, row->count);
        for (size_t k = 0; k < rkv_min(row->count, RKV_IMPORT_NAMED_MAX); k++)
            print_key(&row->named[k]);
        if (row->count > RKV_IMPORT_NAMED_MAX)
            (void)fprintf(stderr, "    and %" PRIu64 " more\n", row->count - RKV_IMPORT_NAMED_MAX);
    }
}

void rkv_import_tally_clear(struct rkv_import_tally *tally)
{
    rkv_import_keys_clear(&tally->seen);
    *tally = (struct rkv_import_tally){0};
}
