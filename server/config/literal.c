/* Paths and names are taken letter for letter. This finds those that were not meant so, and would
 * otherwise make a folder called "$HOME", or one whose name ends in a carriage return. */
#include <ctype.h>
#include <string.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/config/settings.h"

/* $NAME, ${NAME}, $(NAME) or `command`; at the start also systemd's %h and Windows's %NAME%. */
static const char *find_variable(const char *value)
{
    if (*value == '%')
        return value;
    for (const char *at = value; (at = strpbrk(at, "$`")); at++)
        if (*at == '`' || isalpha((unsigned char)at[1]) || (at[1] && strchr("_{(", at[1])))
            return at;
    return NULL;
}

/* A later word that is a flag, or that is a setting's name before '='. */
static const char *find_second_setting(const char *value)
{
    for (const char *at = value; (at = strpbrk(at, " \t,;"));) {
        at += strspn(at, " \t,;");
        size_t dashes = strspn(at, "-"), length = strcspn(at + dashes, " \t=");
        const char *after = at + dashes + length;
        char name[64];
        rkv_format(name, sizeof name, "%.*s", (int)length, at + dashes);
        if ((dashes == 2 || after[strspn(after, " \t")] == '=') && rkv_setting_find(name, NULL))
            return at;
    }
    return NULL;
}

/* Returns where the value goes wrong, and sets the advice; or NULL. */
static const char *find_mistake(const char *value, bool is_list, const char **advice)
{
    const char *at, *last = value + strlen(value) - 1;
    *advice = "variables are not expanded, so write it out in full, or use ~/ for the home folder";
    if ((at = find_variable(value)))
        return at;
    *advice = "give each setting a line, a variable or a flag of its own";
    if ((at = find_second_setting(value)))
        return at;
    *advice = "only ~/ is expanded, so write the path in full";
    if (*value == '~' && value[1] && value[1] != '/')
        return value;
    *advice = "quotes or '=' would become part of it, so leave them out";
    if (strchr("\"'=", *value))
        return value;
    *advice = "a comment begins with #";
    if ((at = strstr(value, " //")))
        return at;
    if (is_list)
        return NULL;
    *advice = "remove the space, line ending or punctuation around it";
    if (isspace((unsigned char)*value))
        return value;
    return isspace((unsigned char)*last) || strchr(",;", *last) ? last : NULL;
}

/* Whether a full path really has such a file or folder, as far as the name that `at` is in. */
static bool exists(const char *path, const char *at)
{
    char part[RKV_SETTING_BYTES];
    rkv_format(part, sizeof part, "%.*s", (int)(at - path) + (int)strcspn(at, "/"), path);
    return *path == '/' && access(part, F_OK) == 0;
}

enum rkv_status rkv_setting_check_literal(const struct rkv_setting *setting, const char *value,
                                          struct rkv_error *error)
{
    const char *advice, *at = find_mistake(value, setting->type == RKV_SETTING_LIST, &advice);
    if (!at || exists(value, at))
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID, "%s is \"%.120s\"; %s", setting->name, value, advice);
}
