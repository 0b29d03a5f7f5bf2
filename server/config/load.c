#include "server/config/load.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/environment.h"
#include "server/config/file.h"
#include "server/config/settings.h"

/* What getopt_long() returns: one of these, plus the action or the row of the table. */
enum {
    OPTION_CONFIG = 256,
    OPTION_ACTION,
    OPTION_SETTING = 512,
};

static const struct option own_options[] = {
    {"config", required_argument, NULL, OPTION_CONFIG},
    {"take-over", no_argument, NULL, OPTION_ACTION + RKV_ACTION_TAKE_OVER},
    {"check", no_argument, NULL, OPTION_ACTION + RKV_ACTION_CHECK},
    {"repair", no_argument, NULL, OPTION_ACTION + RKV_ACTION_REPAIR},
    {"print-config", no_argument, NULL, OPTION_ACTION + RKV_ACTION_PRINT},
    {"help", no_argument, NULL, OPTION_ACTION + RKV_ACTION_HELP},
    {"version", no_argument, NULL, OPTION_ACTION + RKV_ACTION_VERSION},
};

struct command_line {
    const char *file;
    enum rkv_action action;
};

static enum rkv_status apply_defaults(struct rkv_config *config, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    memset(config, 0, sizeof *config);
    for (const struct rkv_setting *setting = rkv_settings; setting->name && !status; setting++)
        if (setting->initial)
            status = rkv_setting_apply(setting, setting->initial, false, config, error);
    config->given = 0;
    return status;
}

/* `word` is "--NAME" or "--NAME=VALUE", and NAME is not exactly one of the options. */
static enum rkv_status refuse_flag(const char *word, struct rkv_error *error)
{
    size_t dashes = strspn(word, "-");
    char name[64];
    rkv_format(name, sizeof name, "%.*s", (int)strcspn(word + dashes, "="), word + dashes);
    for (size_t i = 0; i < RKV_COUNT(own_options); i++) {
        if (dashes == 2 && strcmp(name, own_options[i].name) == 0)
            return rkv_fail(error, RKV_INVALID, "--%s takes no value", name);
        if (rkv_spelling_is_near(name, own_options[i].name))
            return rkv_fail(error, RKV_INVALID, "there is no flag %.*s%s; the nearest is --%s",
                            (int)dashes, word, name, own_options[i].name);
    }
    const struct rkv_setting *setting = rkv_setting_find(name, error);
    if (setting || dashes != 2)
        rkv_fail(error, RKV_INVALID, "there is no flag %.*s%s%s%s", (int)rkv_min(dashes, 9), word,
                 name, setting ? "; the nearest is --" : "", setting ? setting->name : "");
    return RKV_INVALID;
}

/* As in the file, --Data_Dir is --data-dir. */
static void respell_flags(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        if (strncmp(argv[i], "--", 2) != 0)
            continue;
        char name[64];
        size_t length =
            rkv_format(name, sizeof name, "%.*s", (int)strcspn(argv[i] + 2, "="), argv[i] + 2);
        const struct rkv_setting *setting = rkv_setting_find(name, NULL);
        if (setting)
            memcpy(argv[i] + 2, setting->name, length);
    }
}

/* `options` is all zeros. */
static void list_options(struct option *options)
{
    memcpy(options, own_options, sizeof own_options);
    for (int row = 0; rkv_settings[row].name; row++)
        options[RKV_COUNT(own_options) + (size_t)row] = (struct option){
            rkv_settings[row].name,
            rkv_settings[row].type == RKV_SETTING_SWITCH ? optional_argument : required_argument,
            NULL, OPTION_SETTING + row};
}

/* getopt_long() takes any abbreviation, which a later setting could come to mean otherwise. */
static bool is_spelt_out(const char *word, const struct option *options)
{
    if (word[1] != '-')
        return strcmp(word, "-h") == 0;
    size_t length = strcspn(word + 2, "=");
    for (; options->name; options++)
        if (length == strlen(options->name) && strncmp(word + 2, options->name, length) == 0)
            return true;
    return false;
}

static enum rkv_status take_flag(int code, struct rkv_config *config, uint64_t *seen,
                                 struct command_line *line, struct rkv_error *error)
{
    if (code == OPTION_CONFIG && line->file)
        return rkv_fail(error, RKV_INVALID, "--config is given twice; only one file is read");
    if (code == OPTION_CONFIG) {
        line->file = optarg;
        return *optarg ? RKV_OK : rkv_fail(error, RKV_INVALID, "--config needs a value");
    }
    if (code < OPTION_SETTING) {
        /* The later in the enum wins, so that --help always helps. */
        enum rkv_action action = code == 'h' ? RKV_ACTION_HELP : (unsigned)code - OPTION_ACTION;
        line->action = action > line->action ? action : line->action;
        return RKV_OK;
    }
    uint64_t bit = (uint64_t)1 << (code - OPTION_SETTING);
    if (rkv_setting_apply(&rkv_settings[code - OPTION_SETTING], optarg ? optarg : "yes",
                          *seen & bit, config, error) != RKV_OK)
        return rkv_fail(error, RKV_INVALID, "--%s", error->text);
    *seen |= bit;
    return RKV_OK;
}

static enum rkv_status read_flags(int argc, char **argv, struct rkv_config *config,
                                  struct command_line *line, struct rkv_error *error)
{
    struct option options[RKV_COUNT(own_options) + RKV_SETTINGS_MAX] = {0};
    list_options(options);
    *line = (struct command_line){0};
    uint64_t seen = 0;
    optind = 0; /* starts afresh */
    for (int at = 1, code; (code = getopt_long(argc, argv, "+:h", options, NULL)) != -1;
         at = optind) {
        const char *word = argv[at];
        if (code == '?' || !is_spelt_out(word, options))
            return refuse_flag(word, error);
        /* It would also take the next flag for a value. */
        if (code == ':' || (optind == at + 2 && strncmp(optarg, "--", 2) == 0))
            return rkv_fail(error, RKV_INVALID, "%s needs a value", word);
        if (take_flag(code, config, &seen, line, error) != RKV_OK)
            return RKV_INVALID;
    }
    if (optind < argc)
        return rkv_fail(error, RKV_INVALID,
                        "\"%.60s\" is not a flag; a configuration file goes after --config",
                        argv[optind]);
    return RKV_OK;
}

enum rkv_status rkv_config_load(int argc, char **argv, struct rkv_config *config,
                                enum rkv_action *action, struct rkv_error *error)
{
    /* The flags are read twice: first to find the file, and last to override it. */
    struct command_line line = {0};
    respell_flags(argc, argv);
    enum rkv_status status = apply_defaults(config, error);
    if (status == RKV_OK)
        status = read_flags(argc, argv, config, &line, error);
    *action = line.action;
    if (status != RKV_OK || line.action == RKV_ACTION_HELP || line.action == RKV_ACTION_VERSION)
        return status;
    const char *file = line.file ? line.file : getenv("RDMAKV_CONFIG");
    if (file && *file)
        status = rkv_config_read_file(file, config, error);
    if (status == RKV_OK)
        status = rkv_config_read_environment(config, error);
    return status == RKV_OK ? read_flags(argc, argv, config, &line, error) : status;
}

void rkv_config_locate(const struct rkv_config *config, struct rkv_error *error)
{
    if (strncmp(error->text, "--", 2) != 0)
        return;
    char name[64];
    rkv_format(name, sizeof name, "%.*s", (int)strcspn(error->text + 2, " :"), error->text + 2);
    const struct rkv_setting *setting = rkv_setting_find(name, NULL);
    unsigned line = setting ? config->line_of[setting - rkv_settings] : 0;
    if (line)
        rkv_fail_within(error, RKV_INVALID, "%s, line %u", config->file, line);
}

enum rkv_status rkv_config_check_printable(const struct rkv_config *config, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    for (const struct rkv_setting *setting = rkv_settings; setting->name && !status; setting++)
        status = rkv_setting_check_printable(setting, config, error);
    return status;
}

void rkv_config_print(const struct rkv_config *config, FILE *out)
{
    const struct rkv_setting *setting = rkv_settings;
    while (setting->name && rkv_setting_print(setting, config, out))
        setting++;
}

void rkv_config_print_help(FILE *out)
{
    bool ok =
        fputs("Usage: kvserver [--config FILE] [SETTING...]\n"
              "       kvserver --take-over [SETTING...]   replace a running server, and keep its "
              "cache\n"
              "       kvserver --check [--data-dir DIR]   verify a stopped server's files\n"
              "       kvserver --repair [--data-dir DIR]   salvage them into DIR.repaired\n"
              "       kvserver --print-config [SETTING...]   show the settings that would hold\n"
              "       kvserver --help | --version\n\n"
              "Each setting is also a line of the file (memory = 4G) and an environment\n"
              "variable (RDMAKV_MEMORY=4G). Flags override variables, which override the file.\n"
              "Defaults that take memory are lowered to fit a cgroup's limit.\n\n",
              out) >= 0;
    for (const struct rkv_setting *setting = rkv_settings; ok && setting->name; setting++)
        ok = fprintf(out, "  --%s%s%s\n      %s%s%s.\n", setting->name, *setting->form ? " " : "",
                     setting->form, setting->help, setting->initial ? ". Default: " : "",
                     setting->initial ? setting->initial : "") >= 0;
}
