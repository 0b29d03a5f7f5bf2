/* LCS: the longest common subsequence of two strings. */
#include <stdlib.h>

#include "server/frontend/redis/commands/commands.h"

#define TABLE_BYTES_MAX (512 * RKV_MIB)

struct subsequence {
    bool wants_length, wants_places, with_lengths;
    int64_t run_bytes_min;
    size_t sizes[2];
    uint8_t *texts[2], *result;
    uint32_t *lengths; /* of the subsequence, for each two beginnings of the texts */
};

static bool read_options(struct rkv_command *command, struct subsequence *lcs)
{
    for (size_t i = 3; i < command->count; i++) {
        struct rkv_bytes word = command->words[i];
        if (rkv_word_is(word, "idx")) {
            lcs->wants_places = true;
        } else if (rkv_word_is(word, "len")) {
            lcs->wants_length = true;
        } else if (rkv_word_is(word, "withmatchlen")) {
            lcs->with_lengths = true;
        } else if (!rkv_word_is(word, "minmatchlen") || ++i == command->count) {
            rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
            return false;
        } else if (!rkv_command_integer(command, i, &lcs->run_bytes_min)) {
            return false;
        }
    }
    if (!lcs->wants_length || !lcs->wants_places)
        return true;
    rkv_reply_error(command->out,
                    "ERR If you want both the length and indexes, please just use IDX.");
    return false;
}

static uint32_t *length_at(const struct subsequence *lcs, size_t first, size_t second)
{
    return &lcs->lengths[first * (lcs->sizes[1] + 1) + second];
}

static void measure(struct subsequence *lcs)
{
    for (size_t i = 0; i < lcs->sizes[0]; i++) {
        const uint32_t *above = length_at(lcs, i, 0);
        uint32_t *row = length_at(lcs, i + 1, 0);
        for (size_t j = 0; j < lcs->sizes[1]; j++)
            row[j + 1] = lcs->texts[0][i] == lcs->texts[1][j]
                             ? above[j] + 1
                             : (uint32_t)rkv_max(above[j + 1], row[j]);
    }
}

static void reply_run(struct rkv_output *out, const struct subsequence *lcs, const size_t starts[2],
                      size_t bytes)
{
    rkv_reply_array(out, 2U + lcs->with_lengths);
    for (int text = 0; text < 2; text++) {
        rkv_reply_array(out, 2);
        rkv_reply_integer(out, (int64_t)starts[text]);
        rkv_reply_integer(out, (int64_t)(starts[text] + bytes - 1));
    }
    if (lcs->with_lengths)
        rkv_reply_integer(out, (int64_t)bytes);
}

/* Follows the subsequence from its end, and fills in the result. Returns how many of its unbroken
 * runs are long enough, and replies with each unless `out` is NULL. */
static size_t trace(struct subsequence *lcs, struct rkv_output *out)
{
    size_t at[2] = {lcs->sizes[0], lcs->sizes[1]}, runs = 0;
    while (at[0] && at[1]) {
        size_t bytes = 0;
        for (; at[0] && at[1] && lcs->texts[0][at[0] - 1] == lcs->texts[1][at[1] - 1]; bytes++) {
            at[0]--, at[1]--;
            lcs->result[*length_at(lcs, at[0], at[1])] = lcs->texts[0][at[0]];
        }
        if (!bytes)
            at[*length_at(lcs, at[0] - 1, at[1]) <= *length_at(lcs, at[0], at[1] - 1)]--;
        if (!bytes || (int64_t)bytes < lcs->run_bytes_min)
            continue;
        runs++;
        if (out)
            reply_run(out, lcs, at, bytes);
    }
    return runs;
}

static void reply(struct rkv_output *out, struct subsequence *lcs)
{
    measure(lcs);
    size_t length = *length_at(lcs, lcs->sizes[0], lcs->sizes[1]), runs = trace(lcs, NULL);
    if (lcs->wants_places) {
        rkv_reply_map(out, 2);
        rkv_reply_text(out, "matches");
        rkv_reply_array(out, runs);
        (void)trace(lcs, out);
        rkv_reply_text(out, "len");
    }
    if (lcs->wants_places || lcs->wants_length)
        rkv_reply_integer(out, (int64_t)length);
    else
        rkv_reply_bulk(out, (struct rkv_bytes){lcs->result, length});
}

void rkv_run_lcs(struct rkv_command *command)
{
    struct subsequence lcs = {0};
    struct rkv_value values[2] = {0};
    for (size_t text = 0; text < 2; text++) {
        const struct rkv_transaction_key *key = rkv_command_find(command, 1 + text);
        values[text] = key ? key->value : values[text];
        lcs.sizes[text] = values[text].size;
        if (values[text].type != RKV_TYPE_STRING) {
            rkv_reply_error(command->out, "ERR The specified keys must contain string values");
            return;
        }
    }
    if (!read_options(command, &lcs))
        return;
    uint64_t table_bytes = (lcs.sizes[0] + 1) * (lcs.sizes[1] + 1) * sizeof *lcs.lengths;
    if (table_bytes <= rkv_min(TABLE_BYTES_MAX, command->call->transaction.bytes_max))
        lcs.lengths = calloc(1, table_bytes + 2 * lcs.sizes[0] + lcs.sizes[1]);
    if (!lcs.lengths) {
        rkv_reply_error(command->out, "ERR Insufficient memory, transient memory for LCS exceeds "
                                      "proto-max-bulk-len");
        return;
    }
    lcs.texts[0] = (uint8_t *)lcs.lengths + table_bytes;
    lcs.texts[1] = lcs.texts[0] + lcs.sizes[0];
    lcs.result = lcs.texts[1] + lcs.sizes[1];
    for (size_t text = 0; text < 2; text++)
        for (uint64_t at = 0; at < lcs.sizes[text];) {
            struct rkv_bytes run = rkv_value_run(&values[text], at);
            rkv_copy(lcs.texts[text] + at, run);
            at += run.size;
        }
    reply(command->out, &lcs);
    free(lcs.lengths);
}
