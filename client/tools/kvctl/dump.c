#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/connect/url.h"
#include "client/tools/kvctl/command.h"
#include "client/tools/kvctl/output_file.h"
#include "client/tools/kvctl/record.h"
#include "client/tools/shared/progress.h"
#include "common/base/text.h"

struct dump {
    struct rkv_dump_writer writer;
    uint64_t bytes;
    uint64_t damaged; /* keys left out */
};

static enum rkv_status write_all(struct rkv_ctl *ctl, struct dump *dump, uint32_t flags)
{
    struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
    options.flags = flags | RKV_SCAN_ANY_TYPE;
    options.page_items = 1024;
    options.prefix = rkv_word_bytes(ctl->options[RKV_CTL_PREFIX].word);
    bool on_terminal = isatty(fileno(dump->writer.out));

    struct rkv_scan *scan = NULL;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_scan_open(ctl->client, &options, &scan));
    while (status == RKV_OK) {
        struct rkv_dump_record record = {0};
        struct rkv_result item;
        status = rkv_ctl_next_readable(ctl, scan, &record.key, &item, &dump->damaged);
        if (status != RKV_OK)
            break;
        record.value = item.value;
        record.ttl_ms = item.ttl_ms;
        record.dumped_at_ms = item.ttl_ms ? rkv_dump_now_ms() : 0;
        if (item.type == RKV_TYPE_HASH)
            status = rkv_ctl_unpack(item.value, &record.fields, &record.field_count, &ctl->error);
        if (status == RKV_OK && !rkv_dump_write(&dump->writer, &record))
            status = rkv_fail_errno(&ctl->error, RKV_IO, errno, "write the dump");
        free(record.fields);
        rkv_ctl_note_output(ctl);
        dump->bytes += record.value.size;
        if (!on_terminal && (dump->writer.keys % 256 == 1 || record.value.size > 4096))
            rkv_progress("dump: %" PRIu64 " keys, %s", dump->writer.keys,
                         rkv_size_text(dump->bytes).text);
    }
    rkv_scan_close(scan);
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

/* Sorted where the server can, since such dumps compare and compress better. */
static enum rkv_status write_dump(struct rkv_ctl *ctl, struct dump *dump)
{
    enum rkv_status status = write_all(ctl, dump, 0);
    if (status == RKV_UNSUPPORTED && !dump->writer.keys)
        status = write_all(ctl, dump, RKV_SCAN_ANY_ORDER);
    if (!ferror(dump->writer.out) && !rkv_dump_end(&dump->writer, status == RKV_OK) &&
        status == RKV_OK)
        status = rkv_fail_errno(&ctl->error, RKV_IO, errno, "write the dump");
    return status;
}

/* Or a dump that is meant as a backup would lack them in silence. */
static void mention_other_namespaces(struct rkv_ctl *ctl)
{
    const struct rkv_namespace *namespaces;
    size_t count;
    if (!strcasestr(ctl->url + rkv_url_bytes_before_namespace(ctl->url), "namespace=") &&
        rkv_list_namespaces(ctl->client, &namespaces, &count) == RKV_OK && count > 1)
        (void)fprintf(
            stderr,
            "kvctl: this dump has only the default namespace; for each of the %zu others, "
            "end the address in ?namespace=NAME\n",
            count - 1);
}

enum rkv_status rkv_ctl_dump(struct rkv_ctl *ctl)
{
    struct dump dump = {.writer.out = stdout};
    enum rkv_status status;
    if (!ctl->operand_count || rkv_output_is_stdout(ctl->operands[0].text)) {
        if (ctl->line_mode)
            return rkv_fail(&ctl->error, RKV_INVALID,
                            "dump needs a FILE while commands come from standard input");
        status = write_dump(ctl, &dump);
        if (status == RKV_OK)
            mention_other_namespaces(ctl);
        return status == RKV_OK ? rkv_ctl_check_damaged(ctl, dump.damaged)
                                : rkv_fail_within(&ctl->error, status, "the dump is incomplete");
    }

    struct rkv_output_file file;
    status = rkv_output_open(&file, ctl->operands[0].text, &ctl->error);
    if (status != RKV_OK)
        return status;
    dump.writer.out = file.stream;
    status = rkv_output_close(&file, write_dump(ctl, &dump), &ctl->error);
    rkv_progress_clear();
    if (status != RKV_OK)
        return status;
    mention_other_namespaces(ctl);
    rkv_ctl_named_item(ctl, "dumped", rkv_number_text(dump.writer.keys).text);
    return rkv_ctl_check_damaged(ctl, dump.damaged);
}
