/* Strings as arrays of bits, of which the first is the highest of the first byte. */
#include <stdlib.h>

#include "server/frontend/redis/commands/spec_words.h"

#define BAD_OFFSET "ERR bit offset is not an integer or out of range"

static const struct rkv_value no_value;

static uint8_t byte_at(const struct rkv_value *value, uint64_t offset)
{
    return offset < value->size ? *(const uint8_t *)rkv_value_run(value, offset).data : 0;
}

static bool bit_at(const struct rkv_value *value, uint64_t bit)
{
    return byte_at(value, bit / 8) >> (7 - bit % 8) & 1;
}

/* The string that word `index` names, which is empty if it is absent. NULL after an error. */
static const struct rkv_value *string_of(struct rkv_command *command, size_t index)
{
    const struct rkv_transaction_key *key = rkv_command_find(command, index);
    return !key                                                 ? &no_value
           : rkv_command_expects(command, key, RKV_TYPE_STRING) ? &key->value
                                                                : NULL;
}

/* With a `width`, "#N" stands for the Nth field of that many bits. */
static bool read_offset(struct rkv_command *command, size_t index, unsigned width, uint64_t *offset)
{
    struct rkv_bytes word = command->words[index];
    bool scaled = width && word.size && *(const char *)word.data == '#';
    int64_t number;
    if (rkv_parse_integer((struct rkv_bytes){(const char *)word.data + scaled, word.size - scaled},
                          &number) &&
        !__builtin_mul_overflow(number, scaled ? width : 1, offset) &&
        *offset / 8 < RKV_VALUE_BYTES_MAX)
        return true;
    rkv_reply_error(command->out, BAD_OFFSET);
    return false;
}

static uint64_t get_bits(const struct rkv_value *value, uint64_t offset, unsigned width)
{
    uint64_t bits = 0;
    for (unsigned i = 0; i < width; i++)
        bits = bits << 1 | bit_at(value, offset + i);
    return bits;
}

/* Makes the string long enough. If it has those bits already, nothing is written. */
static void set_bits(struct rkv_command *command, struct rkv_transaction_key *key, uint64_t offset,
                     unsigned width, uint64_t bits)
{
    uint8_t bytes[9];
    uint64_t first = offset / 8, end = (offset + width + 7) / 8;
    bool differs = end > key->value.size;
    for (uint64_t at = first; at < end; at++)
        bytes[at - first] = byte_at(&key->value, at);
    for (uint64_t i = 0, at = offset % 8; i < width; i++, at++) {
        bool flips = (bits >> (width - 1 - i) & 1) != bit_at(&key->value, offset + i);
        bytes[at / 8] ^= (uint8_t)(flips << (7 - at % 8));
        differs |= flips;
    }
    if (differs && command->status == RKV_OK)
        command->status = rkv_key_write(&command->call->transaction, key, first,
                                        (struct rkv_bytes){bytes, end - first});
}

static void run_getbit(struct rkv_command *command)
{
    uint64_t offset;
    const struct rkv_value *value =
        read_offset(command, 2, 0, &offset) ? string_of(command, 1) : NULL;
    if (value)
        rkv_reply_integer(command->out, bit_at(value, offset));
}

static void run_setbit(struct rkv_command *command)
{
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    uint64_t offset;
    int64_t bit;
    if (!read_offset(command, 2, 0, &offset))
        return;
    if (!rkv_parse_integer(command->words[3], &bit) || bit & ~1) {
        rkv_reply_error(command->out, "ERR bit is not an integer or out of range");
    } else if (rkv_command_expects(command, key, RKV_TYPE_STRING)) {
        rkv_reply_integer(command->out, bit_at(&key->value, offset));
        set_bits(command, key, offset, 1, (uint64_t)bit);
    }
}

/* ---- BITCOUNT and BITPOS */

struct bit_range {
    uint64_t start, end;
};

/* Of the word at `index`, if there is one: how many bits a position counts. */
static bool read_unit(struct rkv_command *command, size_t index, uint64_t *unit)
{
    bool given = index < command->count;
    *unit = given && rkv_word_is(command->words[index], "bit") ? 1 : 8;
    if (index + 1 >= command->count &&
        (!given || *unit == 1 || rkv_word_is(command->words[index], "byte")))
        return true;
    rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
    return false;
}

static struct bit_range range_of(const struct rkv_value *value, int64_t from, int64_t to,
                                 uint64_t unit)
{
    int64_t size = (int64_t)(value->size * 8 / unit);
    from += from < 0 ? size : 0;
    to += to < 0 ? size : 0;
    uint64_t end = rkv_min(to < 0 ? 1 : (uint64_t)to + 1, (uint64_t)size);
    return (struct bit_range){rkv_min(from < 0 ? 0 : (uint64_t)from, end) * unit, end * unit};
}

/* The range's whole bytes from its start on, as many as lie together. */
static struct rkv_bytes whole_bytes(const struct rkv_value *value, struct bit_range range)
{
    if (range.start % 8 || range.end - range.start < 8)
        return (struct rkv_bytes){0};
    struct rkv_bytes run = rkv_value_run(value, range.start / 8);
    return (struct rkv_bytes){run.data, rkv_min(run.size, (range.end - range.start) / 8)};
}

static int64_t count_ones(const struct rkv_value *value, struct bit_range range)
{
    int64_t ones = 0;
    while (range.start < range.end) {
        struct rkv_bytes run = whole_bytes(value, range);
        size_t words = run.size / 8;
        for (size_t i = 0; i < words; i++) {
            uint64_t word;
            memcpy(&word, (const uint8_t *)run.data + 8 * i, sizeof word);
            ones += __builtin_popcountll(word);
        }
        ones += !words && bit_at(value, range.start);
        range.start += words ? 64 * words : 1;
    }
    return ones;
}

static void run_bitcount(struct rkv_command *command)
{
    const struct rkv_value *value = string_of(command, 1);
    int64_t from = 0, to = -1;
    uint64_t unit = 8;
    if (!value)
        return;
    if (value != &no_value && command->count > 2) {
        if (command->count == 3 || command->count > 5) {
            rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
            return;
        }
        if (!rkv_command_integer(command, 2, &from) || !rkv_command_integer(command, 3, &to) ||
            (!(from < 0 && from > to) && !read_unit(command, 4, &unit)))
            return;
    }
    bool is_empty = from < 0 && from > to;
    rkv_reply_integer(command->out,
                      is_empty ? 0 : count_ones(value, range_of(value, from, to, unit)));
}

/* The range's end if it has no such bit. */
static uint64_t find_bit(const struct rkv_value *value, struct bit_range range, bool bit)
{
    while (range.start < range.end && bit_at(value, range.start) != bit) {
        struct rkv_bytes run = whole_bytes(value, range);
        size_t passed = 0;
        while (passed < run.size && ((const uint8_t *)run.data)[passed] == (bit ? 0 : 0xff))
            passed++;
        range.start += passed ? 8 * passed : 1;
    }
    return range.start;
}

static void run_bitpos(struct rkv_command *command)
{
    int64_t bit, from = 0, to = -1;
    uint64_t unit = 8;
    if (!rkv_command_integer(command, 2, &bit))
        return;
    if (bit & ~1) {
        rkv_reply_error(command->out, "ERR The bit argument must be 1 or 0.");
        return;
    }
    const struct rkv_value *value = string_of(command, 1);
    if (value == &no_value)
        rkv_reply_integer(command->out, -bit);
    if (!value || value == &no_value ||
        (command->count > 3 && command->count <= 6 && !rkv_command_integer(command, 3, &from)) ||
        !read_unit(command, 5, &unit) ||
        (command->count > 4 && !rkv_command_integer(command, 4, &to)))
        return;
    struct bit_range range = range_of(value, from, to, unit);
    uint64_t found = find_bit(value, range, bit);
    /* With no end given, zeros follow the string. */
    bool is_hit = found < range.end || (!bit && command->count <= 4 && range.start < range.end);
    rkv_reply_integer(command->out, is_hit ? (int64_t)found : -1);
}

/* ---- BITOP */

enum bit_operation {
    BIT_AND,
    BIT_OR,
    BIT_XOR,
    BIT_NOT,
    BIT_OPERATIONS,
};

static void combine(uint8_t *result, uint64_t size, const struct rkv_value *value,
                    enum bit_operation operation)
{
    for (uint64_t at = 0; at < value->size;) {
        struct rkv_bytes run = rkv_value_run(value, at);
        const uint8_t *bytes = run.data;
        uint8_t *out = result + at;
        for (size_t i = 0; i < run.size; i++)
            out[i] = operation == BIT_AND  ? out[i] & bytes[i]
                     : operation == BIT_OR ? out[i] | bytes[i]
                                           : out[i] ^ bytes[i];
        at += run.size;
    }
    if (operation == BIT_AND)
        memset(result + value->size, 0, size - value->size);
}

static enum rkv_status store_result(struct rkv_command *command, enum bit_operation operation,
                                    uint64_t size)
{
    struct rkv_transaction *transaction = &command->call->transaction;
    struct rkv_transaction_key *target = rkv_command_key(command, 2);
    if (!size) {
        if (target->exists)
            rkv_key_delete(target);
        return RKV_OK;
    }
    if (rkv_transaction_charge(transaction, size) != RKV_OK)
        return RKV_TOO_LARGE;
    /* Apart from the target, which may be a source too. */
    uint8_t *result = malloc(size);
    enum rkv_status status = result ? RKV_OK : rkv_fail_no_memory(&transaction->request.error);
    if (result) {
        memset(result, operation == BIT_AND || operation == BIT_NOT ? 0xff : 0, size);
        for (size_t i = 3; i < command->count; i++)
            combine(result, size, string_of(command, i), operation);
        rkv_key_delete(target);
        status = rkv_key_replace(transaction, target, (struct rkv_bytes){result, size});
    }
    free(result);
    transaction->bytes -= size;
    return status;
}

static void run_bitop(struct rkv_command *command)
{
    static const char *const names[BIT_OPERATIONS] = {"and", "or", "xor", "not"};
    enum bit_operation operation = BIT_AND;
    while (operation < BIT_OPERATIONS && !rkv_word_is(command->words[1], names[operation]))
        operation++;
    if (operation == BIT_OPERATIONS || (operation == BIT_NOT && command->count != 4)) {
        rkv_reply_error(command->out, "%s",
                        operation == BIT_NOT
                            ? "ERR BITOP NOT must be called with a single source key."
                            : RKV_SYNTAX_ERROR);
        return;
    }
    uint64_t size = 0;
    for (size_t i = 3; i < command->count; i++) {
        const struct rkv_value *value = string_of(command, i);
        if (!value)
            return;
        size = rkv_max(size, value->size);
    }
    command->status = store_result(command, operation, size);
    rkv_reply_integer(command->out, (int64_t)size);
}

static enum rkv_need need_of_bitop(const struct rkv_command *command, size_t index)
{
    (void)command;
    return index == 2 ? RKV_NEED_STATE : RKV_NEED_VALUE;
}

/* ---- BITFIELD */

struct field_step {
    enum {
        STEP_GET,
        STEP_SET,
        STEP_INCRBY,
        STEP_OVERFLOW,
        STEP_KINDS,
    } kind;
    enum {
        OVERFLOW_WRAP,
        OVERFLOW_SAT,
        OVERFLOW_FAIL,
        OVERFLOW_KINDS,
    } overflow; /* stays for the steps that follow */
    bool is_signed;
    unsigned width;
    uint64_t offset;
    int64_t operand;
};

static unsigned choice_of(struct rkv_bytes word, const char *const *names, unsigned count)
{
    unsigned choice = 0;
    while (choice < count && !rkv_word_is(word, names[choice]))
        choice++;
    return choice;
}

static bool read_type(struct rkv_command *command, size_t index, struct field_step *step)
{
    struct rkv_bytes word = command->words[index];
    const char *text = word.data;
    int64_t width;
    step->is_signed = word.size && text[0] == 'i';
    if (word.size && (step->is_signed || text[0] == 'u') &&
        rkv_parse_integer((struct rkv_bytes){text + 1, word.size - 1}, &width) && width >= 1 &&
        width <= 63 + step->is_signed) {
        step->width = (unsigned)width;
        return true;
    }
    rkv_reply_error(command->out, "ERR Invalid bitfield type. Use something like i16 u8. Note that "
                                  "u64 is not supported but i64 is.");
    return false;
}

/* Reads the step at *index, and moves that past it. */
static bool read_step(struct rkv_command *command, size_t *index, struct field_step *step)
{
    static const char *const kinds[STEP_KINDS] = {"get", "set", "incrby", "overflow"};
    static const char *const overflows[OVERFLOW_KINDS] = {"wrap", "sat", "fail"};
    static const size_t words[STEP_KINDS] = {3, 4, 4, 2};
    size_t at = *index;
    step->kind = choice_of(command->words[at], kinds, STEP_KINDS);
    if (step->kind == STEP_KINDS || (*index += words[step->kind]) > command->count) {
        rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
        return false;
    }
    if (step->kind != STEP_OVERFLOW)
        return read_type(command, at + 1, step) &&
               read_offset(command, at + 2, step->width, &step->offset) &&
               (step->kind == STEP_GET || rkv_command_integer(command, at + 3, &step->operand));
    step->overflow = choice_of(command->words[at + 1], overflows, OVERFLOW_KINDS);
    if (step->overflow == OVERFLOW_KINDS)
        rkv_reply_error(command->out, "ERR Invalid OVERFLOW type specified");
    return step->overflow != OVERFLOW_KINDS;
}

/* The number that the low bits stand for. */
static int64_t wrap(const struct field_step *step, uint64_t bits)
{
    unsigned unused = (64 - step->width) % 64;
    return step->is_signed ? (int64_t)(bits << unused) >> unused
                           : (int64_t)(bits << unused >> unused);
}

static void take_step(struct rkv_command *command, struct rkv_transaction_key *key,
                      const struct field_step *step)
{
    int64_t old = wrap(step, get_bits(key ? &key->value : &no_value, step->offset, step->width));
    if (step->kind == STEP_GET) {
        rkv_reply_integer(command->out, old);
        return;
    }
    int64_t most = INT64_MAX >> ((63 + step->is_signed - step->width) % 64);
    int64_t least = step->is_signed ? -most - 1 : 0, sum;
    bool overflows =
        __builtin_add_overflow(step->kind == STEP_SET ? 0 : old, step->operand, &sum) ||
        sum < least || sum > most;
    if (overflows && step->overflow == OVERFLOW_FAIL) {
        rkv_reply_null(command->out);
        return;
    }
    /* An unsigned field takes a negative value for a very large one. */
    bool falls = step->operand < 0 && (step->is_signed || step->kind == STEP_INCRBY);
    if (overflows)
        sum = step->overflow == OVERFLOW_WRAP ? wrap(step, (uint64_t)sum) : falls ? least : most;
    set_bits(command, key, step->offset, step->width, (uint64_t)sum);
    rkv_reply_integer(command->out, step->kind == STEP_SET ? old : sum);
}

static void run_bitfield(struct rkv_command *command)
{
    struct field_step step = {0};
    uint64_t written_end = 0;
    size_t replies = 0;
    for (size_t i = 2; i < command->count; replies += step.kind != STEP_OVERFLOW) {
        if (!read_step(command, &i, &step))
            return;
        if (step.kind == STEP_SET || step.kind == STEP_INCRBY)
            written_end = rkv_max(written_end, step.offset + step.width);
    }
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    if (written_end && !(command->spec->flags & RKV_COMMAND_WRITES)) {
        rkv_reply_error(command->out, "ERR BITFIELD_RO only supports the GET subcommand");
        return;
    }
    if (!rkv_command_expects(command, key, RKV_TYPE_STRING))
        return;
    if (written_end > 8 * RKV_VALUE_BYTES_MAX) {
        rkv_reply_error(command->out, BAD_OFFSET);
        return;
    }
    /* The string grows even for a write that fails. */
    if (written_end)
        set_bits(command, key, written_end - 1, 1, bit_at(&key->value, written_end - 1));
    rkv_reply_array(command->out, replies);
    step = (struct field_step){0};
    for (size_t i = 2; i < command->count && read_step(command, &i, &step);)
        if (step.kind != STEP_OVERFLOW)
            take_step(command, key, &step);
}

const struct rkv_command_spec rkv_bit_specs[] = {
    {"bitcount", -2, R, run_bitcount, KEY(VALUE)},
    {"bitfield", -2, W, run_bitfield, NEW_KEY(VALUE)},
    {"bitfield_ro", -2, R, run_bitfield, KEY(VALUE)},
    {"bitop", -4, W, run_bitop, .first_key = 2, .last_key = -1, .key_step = 1, .first_made_key = 2,
     .need = RKV_NEED_VALUE, .need_of = need_of_bitop},
    {"bitpos", -3, R, run_bitpos, KEY(VALUE)},
    {"getbit", 3, R, run_getbit, KEY(VALUE)},
    {"setbit", 4, W, run_setbit, NEW_KEY(VALUE)},
    {.name = ""},
};
