/* Command-line options, parsed and explained from one table. */
#ifndef RKV_TOOLS_OPTIONS_H
#define RKV_TOOLS_OPTIONS_H

#include "client/tools/shared/words.h"

#define RKV_DEFAULT_URL "rkv://127.0.0.1:7477"

enum rkv_option_kind {
    RKV_OPTION_FLAG,
    RKV_OPTION_TEXT,
    RKV_OPTION_COUNT,
    RKV_OPTION_SIZE,
    RKV_OPTION_DURATION, /* written with a unit, and kept in milliseconds */
};

struct rkv_option {
    const char *name;        /* with its dashes */
    const char *placeholder; /* NULL for a flag */
    const char *help;
    enum rkv_option_kind kind;
    char letter;       /* or 0 */
    uint64_t min, max; /* of a number; a max of 0 is no limit */
};

struct rkv_option_value {
    bool given;
    uint64_t number;
    struct rkv_word word;
};

struct rkv_option_set {
    const struct rkv_option *table;
    size_t count;
    uint64_t allowed;                   /* a bit for each row that applies */
    bool leading;                       /* whether the first operand ends the options */
    bool takes_data;                    /* whether operands may be keys, values or paths */
    const struct rkv_option_set *outer; /* options that belong before the command, or NULL */
};

/* Sets a value for each option given, and leaves only the operands in `words`. Those after "--" are
 * marked as quoted. An option must be spelled in full, and "-5" is an operand. For one thread only.
 */
enum rkv_status rkv_options_parse(struct rkv_option_set set, struct rkv_word *words, size_t *count,
                                  struct rkv_option_value *values, struct rkv_error *error);

void rkv_options_print(struct rkv_option_set set, FILE *out);

/* Parses a word as the value of `option`, which may describe an operand. */
enum rkv_status rkv_option_number(const struct rkv_option *option, struct rkv_word word,
                                  uint64_t *number, struct rkv_error *error);

/* The option's text, else $RDMAKV_URL, else the default. */
const char *rkv_option_url(const struct rkv_option_value *value);

#endif
