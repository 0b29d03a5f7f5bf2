#include "server/takeover/terms.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/settings.h"

static const struct {
    const char *name;
    enum rkv_kept needed_by;
} terms[] = {
    {"bind", RKV_KEPT_LISTENER},      {"port", RKV_KEPT_LISTENER},
    {"resp-port", RKV_KEPT_LISTENER}, {"metrics-port", RKV_KEPT_LISTENER},
    {"socket", RKV_KEPT_LISTENER},    {"memory", RKV_KEPT_MEMORY},
    {"slice-size", RKV_KEPT_MEMORY},  {"huge-pages", RKV_KEPT_MEMORY},
    {"durability", RKV_KEPT_MEMORY},  {"when-full", RKV_KEPT_MEMORY},
    {"data-dir", RKV_KEPT_MEMORY},    {"shards", RKV_KEPT_MEMORY},
    {"shard-self", RKV_KEPT_MEMORY},  {"cluster-name", RKV_KEPT_MEMORY},
    {"etcd", RKV_KEPT_MEMORY},        {"namespaces", RKV_KEPT_MEMORY},
};

/* A relative path means another directory to a process that was started elsewhere. */
static bool print_directories(const struct rkv_config *config, FILE *out)
{
    bool ok = true;
    for (size_t i = 0; ok && i < RKV_PATHS_MAX && *config->data_dirs[i]; i++) {
        char *real = realpath(config->data_dirs[i], NULL);
        ok = fprintf(out, "%s%s", i ? ", " : "", real ? real : config->data_dirs[i]) >= 0;
        free(real);
    }
    return ok;
}

/* Empty if it is not set. The caller frees it. NULL if there is no memory. */
static char *value_of(const struct rkv_config *config, const char *name)
{
    const struct rkv_setting *setting = rkv_setting_find(name, NULL);
    const char *field = (const char *)config + setting->offset;
    if (setting->type == RKV_SETTING_TEXT || setting->type == RKV_SETTING_LIST)
        return strdup(field);
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (!out)
        return NULL;
    bool is_line = setting->type != RKV_SETTING_PATHS;
    bool ok = is_line ? rkv_setting_print(setting, config, out) : print_directories(config, out);
    if (fclose(out) || !ok) {
        free(text);
        return NULL;
    }
    if (is_line && bytes) {
        size_t before = strlen(name) + strlen(" = ");
        text[bytes - 1] = '\0';
        memmove(text, text + before, bytes - before);
    }
    return text;
}

struct rkv_bytes rkv_terms_write(const struct rkv_config *config)
{
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    bool ok = out;
    for (size_t i = 0; ok && i < RKV_COUNT(terms); i++) {
        char *value = value_of(config, terms[i].name);
        ok = value && fprintf(out, "%s%c%s%c", terms[i].name, 0, value, 0) >= 0;
        free(value);
    }
    if (out && fclose(out) == 0 && ok)
        return (struct rkv_bytes){text, bytes};
    free(text);
    return (struct rkv_bytes){0};
}

static const char *next_word(struct rkv_bytes *text)
{
    struct rkv_bytes word;
    return text->size && rkv_section_split(text, strnlen(text->data, text->size) + 1, &word)
               ? word.data
               : NULL;
}

static const char *find(struct rkv_bytes text, const char *wanted)
{
    for (const char *name, *value; (name = next_word(&text)) && (value = next_word(&text));)
        if (strcmp(name, wanted) == 0)
            return value;
    return NULL;
}

enum rkv_status rkv_terms_compare(struct rkv_bytes last, const struct rkv_config *config,
                                  enum rkv_kept kind, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < RKV_COUNT(terms); i++) {
        const char *before = terms[i].needed_by == kind ? find(last, terms[i].name) : NULL;
        char *now = before ? value_of(config, terms[i].name) : NULL;
        if (before && !now)
            status = rkv_fail(error, RKV_NO_RESOURCES, "no memory to compare the settings");
        else if (before && strcmp(before, now) != 0)
            status = rkv_fail(error, RKV_INVALID, "--%s was %.150s and is now %.150s",
                              terms[i].name, *before ? before : "not set", *now ? now : "not set");
        free(now);
    }
    return status;
}
