#include "server/frontend/redis/commands/spec_words.h"

const struct rkv_command_spec rkv_script_specs[] = {
    {.name = ""},
};
