#include "client/tools/shared/json_line.h"

#include <string.h>

static const char *advise(struct rkv_word line, const json_error_t *syntax)
{
    char first = line.text[strspn(line.text, " \t")];
    if (line.size > 1 && (memcmp(line.text, "{\0", 2) == 0 || memcmp(line.text, "\0{", 2) == 0))
        return "if this is UTF-16, convert it to UTF-8 with iconv";
    if (memchr(line.text, '\0', line.size))
        return "this is binary data, not JSON Lines";
    if (first == '[')
        return "if this is one JSON array, convert it with `jq -c '.[]'`";
    if (first != '{')
        return rkv_is_text(rkv_word_bytes(line))
                   ? "each line must be a JSON object, so remove comments, titles and fences"
                   : "this is binary data, not JSON Lines";
    if (memchr(line.text, '\r', line.size))
        return "if lines end in a bare CR, convert them with `tr '\\r' '\\n'`";
    if (json_error_code(syntax) == json_error_invalid_utf8)
        return "convert the file to UTF-8 with iconv, or give binary data as base64";
    if (json_error_code(syntax) == json_error_premature_end_of_input)
        return "the line is cut short, or the object spans lines, which `jq -c .` joins";
    if (json_error_code(syntax) == json_error_end_of_input_expected)
        return "a line holds one object, with no comma or comment after it";
    if (json_error_code(syntax) == json_error_duplicate_key)
        return "give each field once";
    if (json_error_code(syntax) == json_error_numeric_overflow)
        return "an integer must fit in 64 bits with its sign";
    return "JSON has no comments, NaN, single or curly quotes, or trailing commas";
}

json_t *rkv_json_line_parse(struct rkv_word line, struct rkv_error *error)
{
    json_error_t syntax;
    json_t *value = json_loadb(line.text, line.size,
                               JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL | JSON_DECODE_ANY, &syntax);
    if (json_is_object(value))
        return value;
    if (value)
        rkv_fail(error, RKV_INVALID, "each line must be a JSON object, in braces%s",
                 json_is_array(value) ? "; convert an array with `jq -c '.[]'`" : "");
    else
        rkv_fail(error, RKV_INVALID, "bad JSON at column %d: %s; %s", syntax.column, syntax.text,
                 advise(line, &syntax));
    json_decref(value);
    return NULL;
}
