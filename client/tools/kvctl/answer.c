#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/shared/progress.h"
#include "common/base/text.h"

/* Writes to standard output are checked once, by its error flag, when an answer is finished. */

void rkv_ctl_note_output(struct rkv_ctl *ctl)
{
    if (!ctl->output_errno && ferror(stdout))
        ctl->output_errno = errno;
}

struct rkv_number_text rkv_number_text(uint64_t number)
{
    struct rkv_number_text digits;
    rkv_format(digits.text, sizeof digits.text, "%" PRIu64, number);
    return digits;
}

struct rkv_bytes rkv_text_bytes(const char *text)
{
    return (struct rkv_bytes){text, strlen(text)};
}

static void print_line(struct rkv_ctl *ctl, const char *tag, const struct rkv_bytes *fields,
                       size_t count)
{
    if (ctl->line_mode)
        (void)printf("%s ", tag);
    for (size_t i = 0; i < count; i++) {
        rkv_word_print(stdout, fields[i]);
        (void)putchar(i + 1 < count ? ' ' : '\n');
    }
    rkv_ctl_note_output(ctl);
}

void rkv_ctl_item(struct rkv_ctl *ctl, const struct rkv_bytes *fields, size_t count)
{
    print_line(ctl, "item", fields, count);
}

void rkv_ctl_named_item(struct rkv_ctl *ctl, const char *name, const char *text)
{
    if (ctl->line_mode) {
        rkv_ctl_item(ctl, (struct rkv_bytes[]){rkv_text_bytes(name), rkv_text_bytes(text)}, 2);
        return;
    }
    rkv_prose_print(stdout, name);
    (void)putchar(' ');
    rkv_prose_print(stdout, text);
    (void)putchar('\n');
}

void rkv_ctl_result(struct rkv_ctl *ctl, const struct rkv_bytes *fields, size_t count)
{
    rkv_progress_clear();
    print_line(ctl, "ok", fields, count);
    ctl->answered = true;
}

void rkv_ctl_text_result(struct rkv_ctl *ctl, const char *text)
{
    struct rkv_bytes field = rkv_text_bytes(text);
    rkv_ctl_result(ctl, &field, 1);
}

bool rkv_ctl_is_error(enum rkv_status status)
{
    return status != RKV_OK && status != RKV_NOT_FOUND && status != RKV_CONDITION_FAILED &&
           status != RKV_UNCHANGED;
}

const char *rkv_ctl_verdict(enum rkv_status status)
{
    static const char *const verdicts[] = {[RKV_OK] = "ok",
                                           [RKV_NOT_FOUND] = "miss",
                                           [RKV_CONDITION_FAILED] = "unmet",
                                           [RKV_UNCHANGED] = "unchanged"};
    return rkv_ctl_is_error(status) ? "error" : verdicts[status];
}

enum rkv_status rkv_ctl_check(struct rkv_ctl *ctl, enum rkv_status status)
{
    return rkv_ctl_is_error(status) ? rkv_fail(&ctl->error, status, "%s", rkv_last_error())
                                    : status;
}

static void complain(const struct rkv_ctl *ctl, enum rkv_status status)
{
    (void)fputs("kvctl: ", stderr);
    if (status == RKV_OUTCOME_UNKNOWN)
        (void)fprintf(stderr, "%s: ", rkv_status_text(status));
    bool explained =
        rkv_ctl_is_error(status) ||
        ((status == RKV_CONDITION_FAILED || status == RKV_NOT_FOUND) && *ctl->error.text);
    rkv_prose_print(stderr, explained ? ctl->error.text : rkv_status_text(status));
    (void)fputc('\n', stderr);
}

int rkv_ctl_finish(struct rkv_ctl *ctl, enum rkv_status status)
{
    rkv_progress_clear();
    bool failed = rkv_ctl_is_error(status);
    if (ctl->line_mode && failed) {
        (void)printf("error %d ", (int)status);
        rkv_word_print(stdout, rkv_text_bytes(ctl->error.text));
        (void)putchar('\n');
    } else if (ctl->line_mode && !ctl->answered) {
        (void)puts(rkv_ctl_verdict(status));
    }
    ctl->answered = false;

    (void)fflush(stdout);
    rkv_ctl_note_output(ctl);
    if (ctl->output_errno) {
        complain(ctl,
                 rkv_fail_errno(&ctl->error, RKV_IO, ctl->output_errno, "write standard output"));
        return 2;
    }
    if (!ctl->line_mode && status != RKV_OK)
        complain(ctl, status);
    return failed ? 2 : status != RKV_OK;
}
