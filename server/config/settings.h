/* The one table behind flags, environment variables, the file and --help. */
#ifndef RKV_SERVER_SETTINGS_H
#define RKV_SERVER_SETTINGS_H

#include "server/config/config.h"

enum rkv_setting_type {
    RKV_SETTING_TEXT,
    RKV_SETTING_LIST, /* text, to which each repeat adds after a comma */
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

/* Case does not matter, and '_' is '-'. If there is none, NULL and the name of the nearest. */
const struct rkv_setting *rkv_setting_find(const char *name, struct rkv_error *error);

/* `again` says that this source has given the setting before. */
enum rkv_status rkv_setting_apply(const struct rkv_setting *setting, const char *value, bool again,
                                  struct rkv_config *config, struct rkv_error *error);

/* As a line of the file, or nothing if it is unset. Returns false if the output failed. */
bool rkv_setting_print(const struct rkv_setting *setting, const struct rkv_config *config,
                       FILE *out);

/* The letters to add, drop or change. */
size_t rkv_spelling_distance(const char *typed, const char *known);

enum rkv_status rkv_config_read_file(const char *path, struct rkv_config *config,
                                     struct rkv_error *error);

#endif
