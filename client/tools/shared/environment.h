/* The client's environment variables. */
#ifndef RKV_TOOLS_ENVIRONMENT_H
#define RKV_TOOLS_ENVIRONMENT_H

#include <stdbool.h>

#include "common/base/error.h"

/* Refuses a misspelled variable, such as RDMAKV_URI, where a default would act in its place. Other
 * names pass, since a container gives clients the server's variables too. */
enum rkv_status rkv_environment_check(bool url_given, bool secret_file_given,
                                      struct rkv_error *error);

#endif
