#include "client/tools/shared/environment.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"

struct tool_variable {
    const char *name;
    const char *guess; /* what one would try who has not read the manual, or NULL */
    size_t slips_max;
    bool overridden;
};

static bool is_near_miss(const char *typed, const struct tool_variable *variable)
{
    const char *value = getenv(variable->name);
    if (variable->overridden || (value && *value))
        return false;
    return rkv_edit_distance(typed, variable->name) <= variable->slips_max ||
           (variable->guess && strcmp(typed, variable->guess) == 0);
}

enum rkv_status rkv_environment_check(bool url_given, bool secret_file_given,
                                      struct rkv_error *error)
{
    const struct tool_variable variables[] = {
        {"RDMAKV_URL", "RDMAKV_SERVER", 1, url_given},
        {"RDMAKV_SECRET_FILE", "RDMAKV_SECRET", 2, secret_file_given},
        {"RDMAKV_TRAFFIC_CLASS", NULL, 2, false},
        {"RDMAKV_TLS_CA_FILE", "RDMAKV_TLS_CA", 1, false},
        {"RDMAKV_TLS_CERT_FILE", "RDMAKV_TLS_CERT", 1, false},
        {"RDMAKV_TLS_KEY_FILE", "RDMAKV_TLS_KEY", 1, false},
        {"RDMAKV_TLS_SERVER_NAME", NULL, 1, false},
        {"RDMAKV_RAILS", NULL, 1, false},
    };
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (!equals || !equals[1])
            continue;
        char typed[64];
        rkv_format(typed, sizeof typed, "%.*s", (int)(equals - *entry), *entry);
        for (size_t i = 0; i < RKV_COUNT(variables); i++)
            if (is_near_miss(typed, &variables[i]))
                return rkv_fail(error, RKV_INVALID,
                                "the variable %s would be ignored; did you mean %s?", typed,
                                variables[i].name);
    }
    return RKV_OK;
}
