/* The one table behind flags, environment variables, the file and --help. */
#ifndef RKV_SERVER_SETTINGS_H
#define RKV_SERVER_SETTINGS_H

#include <stdio.h>

#include "server/config/config.h"

enum rkv_setting_type {
    RKV_SETTING_TEXT,
    RKV_SETTING_LIST,  /* text, to which each repeat adds after a comma */
    RKV_SETTING_PATHS, /* up to RKV_PATHS_MAX texts, one for each repeat */
    RKV_SETTING_COUNT,
    RKV_SETTING_SIZE,
    RKV_SETTING_SIZE_OR_ZERO, /* 0 is allowed too, below `min` */
    RKV_SETTING_POWER_OF_TWO, /* a size */
    RKV_SETTING_CPUS,         /* text, such as "0-3,8" */
    RKV_SETTING_CHOICE,       /* one of the words of `form`, which '|' separates */
    RKV_SETTING_SWITCH,
};

struct rkv_setting {
    const char *name;
    enum rkv_setting_type type;
    size_t offset;
    const char *form;    /* what --help shows after the name */
    const char *initial; /* parsed like any other value; NULL leaves it empty */
    uint64_t min, max;
    const char *help;
};

/* Ends with an entry whose name is NULL. */
extern const struct rkv_setting rkv_settings[];

/* Whether `typed` could be a slip for `known`, or one of them begins the other. */
bool rkv_spelling_is_near(const char *typed, const char *known);

/* The setting with this name or a near one, or the counterpart of Redis's. NULL if far from all. */
const struct rkv_setting *rkv_setting_meant(const char *name);

/* Case does not matter, and '_' is '-'. If there is none, NULL and what may have been meant. */
const struct rkv_setting *rkv_setting_find(const char *name, struct rkv_error *error);

/* Whether a flag, a variable or the file set it. */
bool rkv_setting_is_given(const struct rkv_setting *setting, const struct rkv_config *config);

/* Refuses a text, not empty, that was not meant letter for letter, such as "$HOME/kv". */
enum rkv_status rkv_setting_check_literal(const struct rkv_setting *setting, const char *value,
                                          struct rkv_error *error);

/* `again` says that this source has given the setting before. */
enum rkv_status rkv_setting_apply(const struct rkv_setting *setting, const char *value, bool again,
                                  struct rkv_config *config, struct rkv_error *error);

/* Refuses a value that no line of a file could hold. */
enum rkv_status rkv_setting_check_printable(const struct rkv_setting *setting,
                                            const struct rkv_config *config,
                                            struct rkv_error *error);

/* The value of a setting that is no text, as its flag takes it. */
void rkv_setting_format(const struct rkv_setting *setting, uint64_t number, char *out,
                        size_t capacity);

/* As a line of the file, or nothing if it is unset. Returns false if the output failed. */
bool rkv_setting_print(const struct rkv_setting *setting, const struct rkv_config *config,
                       FILE *out);

#endif
