#include "common/format/namespace.h"

#include "common/base/text.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

enum rkv_status rkv_namespace_name_parse(struct rkv_bytes text, struct rkv_namespace_name *name,
                                         struct rkv_error *error)
{
    struct rkv_namespace_name parsed = {""};
    if (text.size < sizeof parsed.text)
        rkv_copy(parsed.text, text);
    if (text.size && strspn(parsed.text, NAME_CHARACTERS) == text.size && parsed.text[0] != '-') {
        *name = parsed;
        return RKV_OK;
    }
    char shown[80];
    rkv_escape(shown, sizeof shown, text);
    return rkv_fail(
        error, RKV_INVALID,
        "\"%s\" cannot name a namespace; use 1 to %d letters, digits, '.', '_' and '-', "
        "and no '-' first",
        shown, RKV_NAMESPACE_NAME_BYTES_MAX);
}

struct rkv_namespace_name rkv_database_name(unsigned database)
{
    struct rkv_namespace_name name = {RKV_DEFAULT_NAMESPACE};
    if (database)
        rkv_format(name.text, sizeof name.text, "db%u", database);
    return name;
}

unsigned rkv_database_named(const char *name)
{
    for (unsigned database = 1; strncmp(name, "db", 2) == 0 && database < RKV_DATABASES; database++)
        if (strcmp(name, rkv_database_name(database).text) == 0)
            return database;
    return 0;
}

enum rkv_status rkv_fail_no_namespace(struct rkv_error *error, const char *name)
{
    return rkv_fail(error, RKV_INVALID,
                    "there is no namespace \"%s\"; create it with `kvctl namespace create %s "
                    "--memory SIZE`",
                    name, name);
}

enum rkv_status rkv_check_key_in_namespace(bool named, struct rkv_bytes key,
                                           struct rkv_error *error)
{
    if (named && key.size > RKV_NAMESPACE_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID,
                        "a key or prefix has %zu bytes; in a namespace the limit is %d", key.size,
                        RKV_NAMESPACE_KEY_BYTES_MAX);
    if (!named && rkv_key_is_marked(key))
        return rkv_fail(
            error, RKV_INVALID,
            "a key may not begin with the bytes ff f8 72 6b 76 6e 73 fe, which mark the "
            "keys of namespaces");
    return RKV_OK;
}
