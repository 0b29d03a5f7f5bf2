/* The command line, and the order of the sources. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "server/config/settings.h"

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
    return status;
}

/* For a Service named rdmakv, Kubernetes gives every pod RDMAKV_PORT=tcp://IP:PORT. One named
 * rdmakv-resp or rdmakv-metrics meets the other ports' variables likewise. */
static bool is_service_link(const char *name, const char *value)
{
    return strcmp(strrchr(name, '_'), "_PORT") == 0 && strncmp(value, "tcp://", 6) == 0;
}

static enum rkv_status read_environment(struct rkv_config *config, struct rkv_error *error)
{
    for (const struct rkv_setting *setting = rkv_settings; setting->name; setting++) {
        char name[64];
        rkv_format(name, sizeof name, "RDMAKV_%s", setting->name);
        for (char *letter = name; *letter; letter++)
            *letter = (char)(*letter == '-' ? '_' : toupper((unsigned char)*letter));
        const char *value = getenv(name);
        if (!value || !*value || is_service_link(name, value))
            continue;
        if (rkv_setting_apply(setting, value, false, config, error) != RKV_OK)
            return rkv_fail_within(error, RKV_INVALID, "%s", name);
    }
    return RKV_OK;
}

static enum rkv_action action_of(const char *flag)
{
    if (strcmp(flag, "--help") == 0 || strcmp(flag, "-h") == 0)
        return RKV_ACTION_HELP;
    if (strcmp(flag, "--version") == 0)
        return RKV_ACTION_VERSION;
    if (strcmp(flag, "--print-config") == 0)
        return RKV_ACTION_PRINT;
    return strcmp(flag, "--check") == 0 ? RKV_ACTION_CHECK : RKV_ACTION_SERVE;
}

static enum rkv_status read_flags(int argc, char **argv, struct rkv_config *config,
                                  struct command_line *line, struct rkv_error *error)
{
    uint64_t seen = 0;
    for (int i = 1; i < argc; i++) {
        if (action_of(argv[i]) != RKV_ACTION_SERVE) {
            line->action = action_of(argv[i]);
            continue;
        }
        if (strncmp(argv[i], "--", 2) != 0)
            return rkv_fail(error, RKV_INVALID,
                            "\"%.60s\" is not a flag; a configuration file goes after --config",
                            argv[i]);
        char name[64];
        const char *value = strchr(argv[i], '=');
        rkv_format(name, sizeof name, "%.*s", (int)strcspn(argv[i] + 2, "="), argv[i] + 2);
        const struct rkv_setting *setting = NULL;
        if (strcmp(name, "config") != 0 && !(setting = rkv_setting_find(name, error)))
            return RKV_INVALID;

        if (value)
            value++;
        else if (setting && setting->type == RKV_SETTING_SWITCH)
            value = "yes";
        else if (i + 1 < argc && strncmp(argv[i + 1], "--", 2) != 0)
            value = argv[++i];
        else
            return rkv_fail(error, RKV_INVALID, "--%s needs a value", name);
        if (!setting && !*value)
            return rkv_fail(error, RKV_INVALID, "--config needs a value");
        if (!setting) {
            line->file = value;
            continue;
        }
        uint64_t bit = 1ULL << (setting - rkv_settings);
        if (rkv_setting_apply(setting, value, seen & bit, config, error) != RKV_OK)
            return rkv_fail(error, RKV_INVALID, "--%s", error->text);
        seen |= bit;
    }
    return RKV_OK;
}

enum rkv_status rkv_config_load(int argc, char **argv, struct rkv_config *config,
                                enum rkv_action *action, struct rkv_error *error)
{
    /* The flags are read twice: first to find the file, and last to override it. */
    struct command_line line = {.file = getenv("RDMAKV_CONFIG")};
    enum rkv_status status = apply_defaults(config, error);
    if (status == RKV_OK)
        status = read_flags(argc, argv, config, &line, error);
    *action = line.action;
    if (status != RKV_OK || line.action == RKV_ACTION_HELP || line.action == RKV_ACTION_VERSION)
        return status;
    if (line.file && *line.file)
        status = rkv_config_read_file(line.file, config, error);
    if (status == RKV_OK)
        status = read_environment(config, error);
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

bool rkv_config_print(const struct rkv_config *config, FILE *out)
{
    bool ok = true;
    for (const struct rkv_setting *setting = rkv_settings; ok && setting->name; setting++)
        ok = rkv_setting_print(setting, config, out);
    return ok && fflush(out) == 0;
}

bool rkv_config_print_help(FILE *out)
{
    bool ok =
        fputs("Usage: kvserver [--config FILE] [SETTING...]\n"
              "       kvserver --check [--data-dir DIR]   verify a stopped server's files\n"
              "       kvserver --print-config [SETTING...]   show the settings that would hold\n"
              "       kvserver --help | --version\n\n"
              "Each setting is also a line of the file (memory = 4G) and an environment\n"
              "variable (RDMAKV_MEMORY=4G). Flags override variables, which override the file.\n\n",
              out) >= 0;
    for (const struct rkv_setting *setting = rkv_settings; ok && setting->name; setting++)
        ok = fprintf(out, "  --%s%s%s\n      %s%s%s.\n", setting->name, *setting->form ? " " : "",
                     setting->form, setting->help, setting->initial ? ". Default: " : "",
                     setting->initial ? setting->initial : "") >= 0;
    return ok && fflush(out) == 0;
}
