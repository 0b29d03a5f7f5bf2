/* Commands on named keys, alone and in batches. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/kvctl/output_file.h"
#include "client/tools/shared/lines.h"
#include "common/base/text.h"
#include "common/base/util.h"

/* An operation on the first operand, with whatever the command's options ask for. */
static struct rkv_op make_op(const struct rkv_ctl *ctl, enum rkv_op_kind kind)
{
    static const uint32_t flags[RKV_CTL_OPTIONS] = {
        [RKV_CTL_IF_ABSENT] = RKV_IF_ABSENT,   [RKV_CTL_IF_PRESENT] = RKV_IF_PRESENT,
        [RKV_CTL_IF_VERSION] = RKV_IF_VERSION, [RKV_CTL_IF_CHANGED] = RKV_IF_CHANGED,
        [RKV_CTL_KEEP_TTL] = RKV_KEEP_TTL,     [RKV_CTL_OFFSET] = RKV_RANGE,
        [RKV_CTL_LENGTH] = RKV_RANGE,
    };
    const struct rkv_option_value *options = ctl->options;
    struct rkv_op op = RKV_OP_INIT;
    op.kind = kind;
    op.key = rkv_word_bytes(ctl->operands[0]);
    for (size_t i = 0; i < RKV_CTL_OPTIONS; i++)
        op.flags |= options[i].given ? flags[i] : 0;
    op.version = options[kind == RKV_OP_GET ? RKV_CTL_IF_CHANGED : RKV_CTL_IF_VERSION].number;
    op.ttl_ms = options[kind == RKV_OP_PIN ? RKV_CTL_FOR : RKV_CTL_TTL].number;
    if (op.flags & RKV_RANGE) {
        op.offset = options[RKV_CTL_OFFSET].number;
        op.length =
            options[RKV_CTL_LENGTH].given ? options[RKV_CTL_LENGTH].number : RKV_VALUE_BYTES_MAX;
    }
    return op;
}

static enum rkv_status run_one(struct rkv_ctl *ctl, struct rkv_op *op)
{
    enum rkv_status status = rkv_ctl_check(ctl, rkv_run(ctl->client, op, 1));
    return status == RKV_OK ? op->result.status : status;
}

static enum rkv_status check_put_options(struct rkv_ctl *ctl)
{
    const struct rkv_option_value *options = ctl->options;
    if (options[RKV_CTL_TTL].given && options[RKV_CTL_KEEP_TTL].given)
        return rkv_fail(&ctl->error, RKV_INVALID, "give --ttl or --keep-ttl, not both");
    if (options[RKV_CTL_IF_ABSENT].given + options[RKV_CTL_IF_PRESENT].given +
            options[RKV_CTL_IF_VERSION].given >
        1)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "give only one of --if-absent, --if-present and --if-version");
    return RKV_OK;
}

static enum rkv_status put_value(struct rkv_ctl *ctl, struct rkv_bytes value)
{
    struct rkv_op op = make_op(ctl, RKV_OP_PUT);
    op.value = value;
    enum rkv_status status = run_one(ctl, &op);
    if (status == RKV_OK && ctl->options[RKV_CTL_WITH_VERSION].given)
        rkv_ctl_text_result(ctl, rkv_number_text(op.result.version).text);
    return status;
}

enum rkv_status rkv_ctl_put(struct rkv_ctl *ctl)
{
    const char *path = ctl->options[RKV_CTL_FILE].word.text;
    if (check_put_options(ctl) != RKV_OK)
        return RKV_INVALID;
    if (ctl->operand_count == 2)
        return path ? rkv_fail(&ctl->error, RKV_INVALID, "give a VALUE or --file, not both")
                    : put_value(ctl, rkv_word_bytes(ctl->operands[1]));
    if (ctl->line_mode && (!path || strcmp(path, "-") == 0))
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "put needs a VALUE or --file FILE while commands come from standard input");
    if (!path && isatty(STDIN_FILENO))
        (void)fputs("kvctl: type the value, and end it with Ctrl-D\n", stderr);

    struct rkv_lines input;
    enum rkv_status status = rkv_lines_open(&input, path, &ctl->error);
    if (status != RKV_OK)
        return status;
    struct rkv_bytes value;
    status = rkv_lines_rest(&input, RKV_VALUE_BYTES_MAX, &value, &ctl->error);
    if (status == RKV_OK)
        status = put_value(ctl, value);
    rkv_lines_close(&input);
    return status;
}

static void write_bytes(FILE *out, struct rkv_bytes bytes)
{
    if (bytes.size)
        (void)fwrite(bytes.data, 1, bytes.size, out);
}

/* A file or a pipe gets every byte as it is. A terminal gets a word, unless the value is text. */
static void write_value(struct rkv_ctl *ctl, struct rkv_bytes value)
{
    bool on_terminal = isatty(STDOUT_FILENO);
    if (on_terminal && !rkv_is_plain_text(value)) {
        rkv_ctl_result(ctl, &value, 1);
        return;
    }
    write_bytes(stdout, value);
    rkv_ctl_note_output(ctl);
    /* Standard error moves a terminal's prompt to a fresh line, and leaves the output exact. */
    if (value.size && ((const char *)value.data)[value.size - 1] != '\n' && on_terminal &&
        isatty(STDERR_FILENO) && fflush(stdout) == 0)
        (void)fputc('\n', stderr);
}

enum rkv_status rkv_ctl_get(struct rkv_ctl *ctl)
{
    struct rkv_op op = make_op(ctl, RKV_OP_GET);
    enum rkv_status status = run_one(ctl, &op);
    if (status != RKV_OK)
        return status;

    struct rkv_number_text version = rkv_number_text(op.result.version);
    struct rkv_bytes fields[2];
    size_t count = 0;
    if (ctl->options[RKV_CTL_WITH_VERSION].given)
        fields[count++] = rkv_text_bytes(version.text);
    const char *path = ctl->options[RKV_CTL_OUTPUT].word.text;
    if (path && !rkv_output_is_stdout(path)) {
        struct rkv_output_file file;
        status = rkv_output_open(&file, path, &ctl->error);
        if (status != RKV_OK)
            return status;
        write_bytes(file.stream, op.result.value);
        status = rkv_output_close(&file, RKV_OK, &ctl->error);
    } else if (count || ctl->line_mode) {
        fields[count++] = op.result.value;
    } else {
        write_value(ctl, op.result.value);
    }
    if (count && status == RKV_OK)
        rkv_ctl_result(ctl, fields, count);
    return status;
}

static struct rkv_number_text ttl_text(uint64_t ttl_ms)
{
    return ttl_ms ? rkv_number_text(ttl_ms) : (struct rkv_number_text){"none"};
}

enum rkv_status rkv_ctl_stat(struct rkv_ctl *ctl)
{
    struct rkv_op op = make_op(ctl, RKV_OP_EXISTS);
    enum rkv_status status = run_one(ctl, &op);
    if (status == RKV_OK) {
        rkv_ctl_named_item(ctl, "size", rkv_number_text(op.result.value_size).text);
        rkv_ctl_named_item(ctl, "version", rkv_number_text(op.result.version).text);
        rkv_ctl_named_item(ctl, "ttl_ms", ttl_text(op.result.ttl_ms).text);
    }
    if (status == RKV_OK && op.result.type == RKV_TYPE_HASH)
        rkv_ctl_named_item(ctl, "type", "hash");
    return status;
}

enum rkv_status rkv_ctl_ttl(struct rkv_ctl *ctl)
{
    struct rkv_op op = make_op(ctl, RKV_OP_EXISTS);
    enum rkv_status status = run_one(ctl, &op);
    if (status == RKV_OK)
        rkv_ctl_text_result(ctl, ttl_text(op.result.ttl_ms).text);
    return status;
}

static enum rkv_status parse_ttl(struct rkv_ctl *ctl, struct rkv_word word, uint64_t *ttl_ms)
{
    static const struct rkv_option time = {"the TTL", .kind = RKV_OPTION_DURATION};
    if (rkv_option_number(&time, word, ttl_ms, &ctl->error) != RKV_OK)
        return RKV_INVALID;
    if (!*ttl_ms)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "a TTL of 0 is ambiguous: use persist to keep the key, or del to drop it");
    return RKV_OK;
}

enum rkv_status rkv_ctl_expire(struct rkv_ctl *ctl)
{
    struct rkv_op op = make_op(ctl, RKV_OP_EXPIRE);
    return parse_ttl(ctl, ctl->operands[1], &op.ttl_ms) == RKV_OK ? run_one(ctl, &op) : RKV_INVALID;
}

enum rkv_status rkv_ctl_persist(struct rkv_ctl *ctl)
{
    struct rkv_op op = make_op(ctl, RKV_OP_EXPIRE);
    return run_one(ctl, &op);
}

static enum rkv_status add(struct rkv_ctl *ctl, int sign)
{
    struct rkv_op op = make_op(ctl, RKV_OP_INCREMENT);
    op.delta = sign;
    if (ctl->operand_count == 2) {
        struct rkv_word word = ctl->operands[1];
        bool negative = word.text[0] == '-';
        uint64_t amount;
        if (strlen(word.text) != word.size ||
            !rkv_parse_count(word.text + (negative || word.text[0] == '+'), &amount) ||
            __builtin_mul_overflow(amount, negative ? -sign : sign, &op.delta))
            return rkv_fail(&ctl->error, RKV_INVALID, "the amount '%.60s' is not a 64-bit integer",
                            word.text);
    }
    enum rkv_status status = run_one(ctl, &op);
    if (status == RKV_OK) {
        char sum[24];
        rkv_format(sum, sizeof sum, "%" PRId64, op.result.counter);
        rkv_ctl_text_result(ctl, sum);
    }
    return status;
}

enum rkv_status rkv_ctl_incr(struct rkv_ctl *ctl)
{
    return add(ctl, 1);
}

enum rkv_status rkv_ctl_decr(struct rkv_ctl *ctl)
{
    return add(ctl, -1);
}

static void list_outcome(struct rkv_ctl *ctl, const struct rkv_op *op)
{
    enum rkv_status status = op->result.status;
    bool failed = rkv_ctl_is_error(status);
    struct rkv_bytes fields[] = {op->key, rkv_text_bytes(rkv_ctl_verdict(status)),
                                 failed ? rkv_text_bytes(rkv_status_text(status))
                                        : op->result.value};
    rkv_ctl_item(ctl, fields, failed || (status == RKV_OK && op->kind == RKV_OP_GET) ? 3 : 2);
}

/* Does what --renew asks for, after reads whose values have been used. */
static enum rkv_status renew(struct rkv_ctl *ctl, const struct rkv_op *reads, size_t count,
                             uint32_t flags)
{
    if (!ctl->options[RKV_CTL_RENEW].given || count == 0)
        return RKV_OK;
    struct rkv_op *renewals = calloc(count, sizeof *renewals);
    if (!renewals)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    size_t due = 0;
    enum rkv_status status =
        rkv_plan_renewals(reads, count, ctl->options[RKV_CTL_RENEW].number, flags, renewals, &due);
    if (status == RKV_OK)
        status = rkv_run(ctl->client, renewals, due);
    free(renewals);
    return rkv_ctl_check(ctl, status);
}

/* Returns the first error, or else the first miss or unmet condition. */
static enum rkv_status run_batch(struct rkv_ctl *ctl, enum rkv_op_kind kind, bool listed)
{
    bool has_ttls = kind == RKV_OP_EXPIRE && !ctl->options[RKV_CTL_TTL].given;
    size_t stride = kind == RKV_OP_PUT || has_ttls ? 2 : 1, count = ctl->operand_count / stride;
    struct rkv_op *ops = calloc(count, sizeof *ops);
    if (!ops)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    for (size_t i = 0; i < count; i++) {
        ops[i] = make_op(ctl, kind);
        ops[i].key = rkv_word_bytes(ctl->operands[i * stride]);
        if (kind == RKV_OP_PUT)
            ops[i].value = rkv_word_bytes(ctl->operands[i * stride + 1]);
        if (has_ttls && !rkv_word_is(ctl->operands[i * stride + 1], "none") &&
            parse_ttl(ctl, ctl->operands[i * stride + 1], &ops[i].ttl_ms) != RKV_OK) {
            free(ops);
            return RKV_INVALID;
        }
    }
    enum rkv_status status = rkv_ctl_check(ctl, rkv_run(ctl->client, ops, count));
    for (size_t i = 0; i < count; i++) {
        if (listed)
            list_outcome(ctl, &ops[i]);
        if (status == RKV_OK)
            status = ops[i].result.status;
    }
    enum rkv_status renewed = rkv_ctl_is_error(status) ? RKV_OK : renew(ctl, ops, count, 0);
    free(ops);
    return renewed == RKV_OK ? status : renewed;
}

enum rkv_status rkv_ctl_del(struct rkv_ctl *ctl)
{
    return run_batch(ctl, RKV_OP_DELETE, false);
}

enum rkv_status rkv_ctl_exists(struct rkv_ctl *ctl)
{
    return run_batch(ctl, RKV_OP_EXISTS, false);
}

enum rkv_status rkv_ctl_pin(struct rkv_ctl *ctl)
{
    if (!ctl->options[RKV_CTL_FOR].given)
        return rkv_fail(&ctl->error, RKV_INVALID, "a pin needs a time limit, such as --for 1h");
    return run_batch(ctl, RKV_OP_PIN, false);
}

enum rkv_status rkv_ctl_unpin(struct rkv_ctl *ctl)
{
    return run_batch(ctl, RKV_OP_PIN, false);
}

enum rkv_status rkv_ctl_mput(struct rkv_ctl *ctl)
{
    if (ctl->operand_count % 2)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "mput takes pairs, but the last key has no value");
    return check_put_options(ctl) == RKV_OK ? run_batch(ctl, RKV_OP_PUT, true) : RKV_INVALID;
}

enum rkv_status rkv_ctl_mget(struct rkv_ctl *ctl)
{
    return run_batch(ctl, RKV_OP_GET, true);
}

enum rkv_status rkv_ctl_mdel(struct rkv_ctl *ctl)
{
    return run_batch(ctl, RKV_OP_DELETE, true);
}

enum rkv_status rkv_ctl_mexists(struct rkv_ctl *ctl)
{
    return run_batch(ctl, RKV_OP_EXISTS, true);
}

enum rkv_status rkv_ctl_mexpire(struct rkv_ctl *ctl)
{
    if (!ctl->options[RKV_CTL_TTL].given && ctl->operand_count % 2)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "mexpire takes pairs, but the last key has no TTL; --ttl gives one to all");
    return run_batch(ctl, RKV_OP_EXPIRE, true);
}

/* Of the first `count` operands. */
static enum rkv_status renew_chain(struct rkv_ctl *ctl, size_t count)
{
    if (!ctl->options[RKV_CTL_RENEW].given || count == 0)
        return RKV_OK;
    struct rkv_op *ops = calloc(count, sizeof *ops);
    if (!ops)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    for (size_t i = 0; i < count; i++) {
        ops[i] = make_op(ctl, RKV_OP_EXISTS);
        ops[i].key = rkv_word_bytes(ctl->operands[i]);
    }
    enum rkv_status status = rkv_ctl_check(ctl, rkv_run(ctl->client, ops, count));
    if (status == RKV_OK)
        status = renew(ctl, ops, count, RKV_RENEW_CHAIN);
    free(ops);
    return status;
}

enum rkv_status rkv_ctl_leading(struct rkv_ctl *ctl)
{
    struct rkv_bytes *keys = calloc(ctl->operand_count, sizeof *keys);
    if (!keys)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    for (size_t i = 0; i < ctl->operand_count; i++)
        keys[i] = rkv_word_bytes(ctl->operands[i]);
    size_t leading;
    enum rkv_status status =
        rkv_ctl_check(ctl, rkv_count_leading(ctl->client, keys, ctl->operand_count, &leading));
    free(keys);
    if (status == RKV_OK)
        status = renew_chain(ctl, leading);
    if (status == RKV_OK)
        rkv_ctl_text_result(ctl, rkv_number_text(leading).text);
    return status;
}
