/* The RDMAKV_ variables. Clients, scripts and Kubernetes use the prefix too, so an unknown one is
 * refused only where it looks like one of the server's. */
#include "server/config/environment.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/settings.h"
#include "server/runtime/report.h"

#define PREFIX "RDMAKV_"

struct variable {
    char name[256];
};

/* Patterns of NAME=VALUE for the variables that are known to be meant for others. */
static const char *const others[] = {
    "RDMAKV_URL=*",    /* the clients' */
    "RDMAKV_RAILS=*",  /* likewise */
    "RDMAKV*_IMAGE=*", /* the demo cluster's */
    /* Kubernetes gives every pod these, for each Service named rdmakv or rdmakv-ANYTHING. */
    "RDMAKV*_SERVICE_HOST=*",
    "RDMAKV*_SERVICE_PORT*=*",
    "RDMAKV*_PORT=tcp://*",
    "RDMAKV*_PORT=udp://*",
    "RDMAKV*_PORT=sctp://*",
    "RDMAKV*_PORT_[0-9]*_TCP*=*",
    "RDMAKV*_PORT_[0-9]*_UDP*=*",
    "RDMAKV*_PORT_[0-9]*_SCTP*=*",
};

/* Whether an entry of the environment has the prefix and a value, and may be the server's. */
static bool take_entry(const char *entry, struct variable *variable, const char **value)
{
    const char *equals = strchr(entry, '=');
    if (strncasecmp(entry, PREFIX, strlen(PREFIX)) != 0 || !equals || !equals[1])
        return false;
    for (size_t i = 0; i < RKV_COUNT(others); i++)
        if (fnmatch(others[i], entry, 0) == 0)
            return false;
    rkv_format(variable->name, sizeof variable->name, "%.*s", (int)(equals - entry), entry);
    *value = equals + 1;
    return true;
}

static struct variable variable_for(const char *setting)
{
    struct variable variable;
    rkv_format(variable.name, sizeof variable.name, PREFIX "%s", setting);
    for (char *letter = variable.name; *letter; letter++)
        *letter = (char)(*letter == '-' ? '_' : toupper((unsigned char)*letter));
    return variable;
}

/* The setting, or "config", that the variable stands for or resembles. NULL if there is none. */
static const char *meaning_of(const struct variable *variable)
{
    const char *name = variable->name + strlen(PREFIX);
    const struct rkv_setting *setting = rkv_setting_meant(name);
    if (setting)
        return setting->name;
    return rkv_spelling_is_near(name, "config") ? "config" : NULL;
}

enum rkv_status rkv_config_read_environment(struct rkv_config *config, struct rkv_error *error)
{
    for (char **entry = environ; *entry; entry++) {
        struct variable variable;
        const char *value;
        const char *meant = take_entry(*entry, &variable, &value) ? meaning_of(&variable) : NULL;
        if (!meant)
            continue;
        if (strcmp(variable.name, variable_for(meant).name) != 0)
            return rkv_fail(error, RKV_INVALID,
                            "the variable %.80s is no setting; use %s, or unset it", variable.name,
                            variable_for(meant).name);
        const struct rkv_setting *setting = rkv_setting_find(meant, NULL);
        if (setting && rkv_setting_apply(setting, value, false, config, error) != RKV_OK)
            return rkv_fail_within(error, RKV_INVALID, "%s", variable.name);
    }
    return RKV_OK;
}

void rkv_config_report_unused_variables(void)
{
    for (char **entry = environ; *entry; entry++) {
        struct variable variable;
        const char *value;
        if (take_entry(*entry, &variable, &value) && !meaning_of(&variable))
            rkv_report(RKV_WARNING, "the variable %s is no setting, and has no effect",
                       variable.name);
    }
}
