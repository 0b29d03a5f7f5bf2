/* Loading stops at the first failure, and says from which line to go on. */
#include <inttypes.h>
#include <stdlib.h>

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
    uint64_t loaded, kept;
    size_t count, bytes; /* of the batch that is being gathered */
    struct rkv_op ops[BATCH_KEYS];
    void *memory[BATCH_KEYS];
    uint64_t line_numbers[BATCH_KEYS];
};

/* `extent` tells what became of the lines from `line` on. */
static enum rkv_status stop_at(struct rkv_ctl *ctl, const struct load *load, enum rkv_status status,
                               uint64_t line, const char *extent)
{
    struct rkv_error cause = ctl->error;
    size_t name_length = strlen(load->lines.name);
    const char *name = load->lines.name + name_length - rkv_min(name_length, 80);
    if (!load->loaded && status != RKV_OUTCOME_UNKNOWN)
        return rkv_fail(&ctl->error, status, "%s, line %" PRIu64 ": %.300s. Nothing was loaded.",
                        name, line, cause.text);
    return rkv_fail(&ctl->error, status,
                    "%s, line %" PRIu64 ": %.240s. Loaded %" PRIu64
                    " key%s: every line before this one, %s. Go on with --from-line %" PRIu64 ".",
                    name, line, cause.text, load->loaded, load->loaded == 1 ? "" : "s", extent,
                    line);
}

static enum rkv_status send_batch(struct rkv_ctl *ctl, struct load *load)
{
    size_t count = load->count, first_failure = count, later = 0, unknown = 0;
    if (!count)
        return RKV_OK;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_run(ctl->client, load->ops, count));
    for (size_t i = 0; i < count; i++) {
        enum rkv_status outcome = load->ops[i].result.status;
        if (rkv_ctl_is_error(outcome) && first_failure == count)
            first_failure = i;
        load->loaded += outcome == RKV_OK;
        load->kept += outcome == RKV_CONDITION_FAILED;
        later += outcome == RKV_OK && i > first_failure;
        unknown += outcome == RKV_OUTCOME_UNKNOWN;
        free(load->memory[i]);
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

static enum rkv_status gather(struct rkv_ctl *ctl, struct load *load, struct rkv_word line)
{
    struct rkv_dump_record record;
    enum rkv_status status = rkv_dump_record_parse(line, &record, &ctl->error);
    if (status != RKV_OK)
        return status;
    load->ops[load->count] = (struct rkv_op){
        .size = sizeof(struct rkv_op),
        .kind = RKV_OP_PUT,
        .flags = ctl->options[RKV_CTL_IF_ABSENT].given ? RKV_IF_ABSENT : 0,
        .key = record.key,
        .value = record.value,
        .ttl_ms = record.ttl_ms,
    };
    load->memory[load->count] = record.memory;
    load->line_numbers[load->count++] = load->lines.number;
    load->bytes += line.size;
    return RKV_OK;
}

static enum rkv_status load_lines(struct rkv_ctl *ctl, struct load *load)
{
    for (;;) {
        struct rkv_word line;
        enum rkv_status reading = rkv_lines_next(&load->lines, &line, &ctl->error);
        if (reading == RKV_OK && !rkv_line_is_blank(line) &&
            load->lines.number >= ctl->options[RKV_CTL_FROM_LINE].number)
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
    struct load *load = calloc(1, sizeof *load);
    if (!load)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    enum rkv_status status =
        rkv_lines_open(&load->lines, named ? ctl->operands[0].text : NULL, &ctl->error);
    if (status == RKV_OK) {
        status = load_lines(ctl, load);
        rkv_lines_close(&load->lines);
    }
    rkv_progress_clear();
    if (status == RKV_OK) {
        rkv_ctl_named_item(ctl, "loaded", rkv_number_text(load->loaded).text);
        if (ctl->options[RKV_CTL_IF_ABSENT].given)
            rkv_ctl_named_item(ctl, "kept", rkv_number_text(load->kept).text);
    }
    free(load);
    return status;
}
