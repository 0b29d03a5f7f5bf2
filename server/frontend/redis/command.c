#include "server/frontend/redis/command.h"

bool rkv_command_integer(struct rkv_command *command, size_t index, int64_t *number)
{
    if (rkv_parse_integer(command->words[index], number))
        return true;
    rkv_reply_error(command->out, RKV_NO_INTEGER);
    return false;
}

void rkv_command_refuse_key(struct rkv_command *command, size_t index)
{
    struct rkv_bytes stored = command->words[index];
    struct rkv_error why;
    if (rkv_is_catalog_key(stored))
        rkv_check_key_in_namespace(false, stored, &why);
    else
        rkv_fail(&why, RKV_INVALID, "a key must have 1 to %d bytes, and this one has %zu",
                 command->database || rkv_key_is_marked(stored) ? RKV_NAMESPACE_KEY_BYTES_MAX
                                                                : RKV_KEY_BYTES_MAX,
                 rkv_key_shown(stored).size);
    rkv_reply_error(command->out, "ERR %s", why.text);
}

bool rkv_command_keys_fit(struct rkv_command *command)
{
    const struct rkv_command_spec *spec = command->spec;
    RKV_KEYS_EACH (i, command)
        if (spec->first_made_key && i >= (size_t)spec->first_made_key &&
            !rkv_key_fits(command->words[i])) {
            rkv_command_refuse_key(command, i);
            return false;
        }
    return true;
}

bool rkv_parse_database(struct rkv_bytes word, unsigned *database)
{
    int64_t number;
    if (!rkv_parse_integer(word, &number) || number < 0 || number >= RKV_DATABASES)
        return false;
    *database = (unsigned)number;
    return true;
}

bool rkv_command_read_database(struct rkv_command *command, size_t index, unsigned *database)
{
    int64_t number;
    if (rkv_parse_database(command->words[index], database))
        return true;
    if (!rkv_command_integer(command, index, &number))
        return false;
    if (number < INT32_MIN || number > INT32_MAX)
        rkv_reply_error(command->out, "ERR value is out of range, value must between %d and %d",
                        INT32_MIN, INT32_MAX);
    else
        rkv_reply_error(command->out, RKV_NO_DATABASE);
    return false;
}

bool rkv_command_expiry(struct rkv_command *command, unsigned flags, uint64_t now_ms, int64_t *time)
{
    if (!__builtin_mul_overflow(*time, flags & RKV_COMMAND_MS ? 1 : 1000, time) &&
        !__builtin_add_overflow(*time, flags & RKV_COMMAND_ABSOLUTE ? 0 : now_ms, time))
        return true;
    rkv_reply_error(command->out, RKV_BAD_EXPIRY, command->spec->name);
    return false;
}

void rkv_command_fail_arity(struct rkv_command *command)
{
    rkv_reply_error(command->out, "ERR wrong number of arguments for '%s' command",
                    command->spec->name);
}
