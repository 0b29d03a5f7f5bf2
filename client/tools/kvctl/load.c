/* Loading stops at the first failure, and says from which line to go on. */
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/kvctl/record.h"
#include "client/tools/shared/lines.h"
#include "client/tools/shared/progress.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define BATCH_KEYS 1024
#define BATCH_BYTES (4 * RKV_MIB)

struct load {
    struct rkv_lines lines;
    uint64_t loaded, kept, expired;

    /* Of all lines, skipped ones too. Sums, so that dumps may be sorted, or joined by `cat`. */
    uint64_t keys_seen, keys_promised, dumps_begun, dumps_ended;

    size_t count, bytes; /* of the batch that is being gathered */
    struct rkv_op ops[BATCH_KEYS];
    struct rkv_dump_record records[BATCH_KEYS];
    uint64_t line_numbers[BATCH_KEYS];
};

/* Its end, so that a long path leaves room for the rest of a message. */
static const char *short_name(const struct load *load)
{
    size_t length = strlen(load->lines.name);
    return load->lines.name + length - rkv_min(length, 80);
}

/* `extent` tells what became of the lines from `line` on. */
static enum rkv_status stop_at(struct rkv_ctl *ctl, const struct load *load, enum rkv_status status,
                               uint64_t line, const char *extent)
{
    struct rkv_error cause = ctl->error;
    const char *name = short_name(load);
    if (!load->loaded && !load->expired && status != RKV_OUTCOME_UNKNOWN)
        return rkv_fail(&ctl->error, status, "%s, line %" PRIu64 ": %.300s. Nothing was loaded.",
                        name, line, cause.text);
    return rkv_fail(&ctl->error, status,
                    "%s, line %" PRIu64 ": %.240s. Loaded %" PRIu64
                    " key%s: every line before this one, %s. Go on with --from-line %" PRIu64 ".",
                    name, line, cause.text, load->loaded, load->loaded == 1 ? "" : "s", extent,
                    line);
}

/* A key whose time is up ends as it would have if it had been loaded sooner: it replaces the key of
 * that name, and is gone. With --if-absent it replaces nothing. */
static struct rkv_op make_op(const struct rkv_dump_record *record, bool if_absent, uint64_t now_ms)
{
    struct rkv_op op = RKV_OP_INIT;
    op.key = record->key;
    bool ages = record->ttl_ms && record->dumped_at_ms && record->dumped_at_ms < now_ms;
    uint64_t age_ms = ages ? now_ms - record->dumped_at_ms : 0;
    if (ages && age_ms >= record->ttl_ms) {
        op.kind = if_absent ? RKV_OP_EXISTS : RKV_OP_DELETE;
        return op;
    }
    op.kind = RKV_OP_PUT;
    op.flags = (if_absent ? RKV_IF_ABSENT : 0U) | (record->is_hash ? RKV_HASH : 0U);
    op.value = record->value;
    op.ttl_ms = record->ttl_ms - age_ms;
    return op;
}

static enum rkv_status send_batch(struct rkv_ctl *ctl, struct load *load)
{
    size_t count = load->count, first_failure = count, later = 0, unknown = 0;
    if (!count)
        return RKV_OK;
    uint64_t now_ms = rkv_dump_now_ms(); /* not when the line was read: the input may have paused */
    for (size_t i = 0; i < count; i++)
        load->ops[i] = make_op(&load->records[i], ctl->options[RKV_CTL_IF_ABSENT].given, now_ms);
    enum rkv_status status = rkv_ctl_check(ctl, rkv_run(ctl->client, load->ops, count));
    for (size_t i = 0; i < count; i++) {
        enum rkv_status outcome = load->ops[i].result.status;
        if (rkv_ctl_is_error(outcome) && first_failure == count)
            first_failure = i;
        bool put = load->ops[i].kind == RKV_OP_PUT;
        load->loaded += put && outcome == RKV_OK;
        load->expired += !put && !rkv_ctl_is_error(outcome);
        load->kept += outcome == RKV_CONDITION_FAILED;
        later += put && outcome == RKV_OK && i > first_failure;
        unknown += outcome == RKV_OUTCOME_UNKNOWN;
        free(load->records[i].memory);
    }
    load->count = load->bytes = 0;
    if (first_failure == count) {
        rkv_progress("load: %" PRIu64 " keys, %s read", load->loaded,
                     rkv_size_text(load->lines.bytes).text);
        return status;
    }

    char extent[128] = "and none from it on";
    if (later || unknown)
        rkv_format(extent, sizeof extent,
                   "%zu more (%zu unknown) up to line %" PRIu64 ", and none after that", later,
                   unknown, load->line_numbers[count - 1]);
    return stop_at(ctl, load, unknown ? RKV_OUTCOME_UNKNOWN : status,
                   load->line_numbers[first_failure], extent);
}

static void count_line(struct load *load, const struct rkv_dump_record *record)
{
    load->keys_seen += record->key.size > 0;
    load->keys_promised += rkv_min(record->dump_keys, UINT64_MAX - load->keys_promised);
    load->dumps_begun += record->first;
    load->dumps_ended += record->last;
}

/* A line before --from-line need not be sound, since skipping it is one way past a bad one. */
static void skip(struct load *load, struct rkv_word line)
{
    struct rkv_dump_record record;
    if (rkv_dump_line_may_be_marked(line) && rkv_dump_record_parse(line, &record, NULL) == RKV_OK) {
        count_line(load, &record);
        free(record.memory);
    } else {
        load->keys_seen++;
    }
}

static enum rkv_status gather(struct rkv_ctl *ctl, struct load *load, struct rkv_word line)
{
    if (load->lines.number < ctl->options[RKV_CTL_FROM_LINE].number) {
        skip(load, line);
        return RKV_OK;
    }
    struct rkv_dump_record record;
    enum rkv_status status = rkv_dump_record_parse(line, &record, &ctl->error);
    if (status != RKV_OK)
        return status;
    count_line(load, &record);
    if (!record.key.size) {
        free(record.memory);
        return RKV_OK;
    }
    load->records[load->count] = record;
    load->line_numbers[load->count++] = load->lines.number;
    load->bytes += line.size;
    return RKV_OK;
}

static enum rkv_status check_whole(struct rkv_ctl *ctl, const struct load *load)
{
    char lack[128];
    if (!load->keys_seen && !load->dumps_begun && !load->dumps_ended)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "%s is empty, so the dump may have failed before its first key. Nothing "
                        "was loaded. If it is meant to be empty, give --partial.",
                        short_name(load));
    if (load->dumps_begun > load->dumps_ended)
        rkv_format(lack, sizeof lack, "its last line, which has \"dump_keys\", is missing");
    else if (load->keys_seen < load->keys_promised)
        rkv_format(lack, sizeof lack, "it has %" PRIu64 " of its %" PRIu64 " keys", load->keys_seen,
                   load->keys_promised);
    else
        return RKV_OK;
    return rkv_fail(
        &ctl->error, RKV_INVALID,
        "%s: the dump is incomplete: %s. Loaded %" PRIu64
        " key%s from it. Dump again, or give --partial if lines were removed on purpose.",
        short_name(load), lack, load->loaded, load->loaded == 1 ? "" : "s");
}

static enum rkv_status load_lines(struct rkv_ctl *ctl, struct load *load)
{
    for (;;) {
        struct rkv_word line;
        enum rkv_status reading = rkv_lines_next(&load->lines, &line, &ctl->error);
        if (reading == RKV_OK && !rkv_line_is_blank(line))
            reading = gather(ctl, load, line);
        if (reading == RKV_OK && load->count < BATCH_KEYS && load->bytes < BATCH_BYTES)
            continue;

        enum rkv_status sending = send_batch(ctl, load);
        if (sending != RKV_OK || reading == RKV_NOT_FOUND)
            return sending;
        if (reading != RKV_OK)
            return stop_at(ctl, load, reading, load->lines.number, "and none from it on");
    }
}

enum rkv_status rkv_ctl_load(struct rkv_ctl *ctl)
{
    bool named = ctl->operand_count && !rkv_word_is(ctl->operands[0], "-");
    if (ctl->line_mode && !named)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "load needs a FILE while commands come from standard input");
    struct stat about;
    if (named && stat(ctl->operands[0].text, &about) == 0 && S_ISDIR(about.st_mode))
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "%.200s is a folder, but load reads a file from `kvctl dump`; to restore a "
                        "backup, start kvserver with it as --data-dir",
                        ctl->operands[0].text);
    struct load *load = calloc(1, sizeof *load);
    if (!load)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    enum rkv_status status =
        rkv_lines_open(&load->lines, named ? ctl->operands[0].text : NULL, &ctl->error);
    if (status == RKV_OK) {
        status = load_lines(ctl, load);
        if (status == RKV_OK && !ctl->options[RKV_CTL_PARTIAL].given)
            status = check_whole(ctl, load);
        rkv_lines_close(&load->lines);
    }
    rkv_progress_clear();
    if (status == RKV_OK) {
        rkv_ctl_named_item(ctl, "loaded", rkv_number_text(load->loaded).text);
        if (ctl->options[RKV_CTL_IF_ABSENT].given)
            rkv_ctl_named_item(ctl, "kept", rkv_number_text(load->kept).text);
        if (load->expired)
            rkv_ctl_named_item(ctl, "expired", rkv_number_text(load->expired).text);
    }
    free(load);
    return status;
}
