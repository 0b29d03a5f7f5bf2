#include "server/frontend/redis/script/convert.h"

#include <stdlib.h>

#include "common/base/text.h"

/* ---- From a reply, which this server wrote, and so is well formed */

void rkv_lua_push_tagged(lua_State *lua, const char *tag, struct rkv_bytes text)
{
    lua_createtable(lua, 0, 1);
    rkv_lua_push_bytes(lua, text);
    lua_setfield(lua, -2, tag);
}

/* Puts the value at the top of the stack into a table with one field. */
static void tag_top(lua_State *lua, const char *tag)
{
    lua_createtable(lua, 0, 1);
    lua_insert(lua, -2);
    lua_setfield(lua, -2, tag);
}

/* These two return where the next reply starts. */
static const char *push_reply(lua_State *lua, const char *at);

static const char *push_elements(lua_State *lua, char kind, int count, const char *at)
{
    lua_createtable(lua, kind == '*' ? count : 0, kind == '*' ? 0 : count);
    for (int i = 1; i <= count; i++) {
        rkv_vm_poll_at(lua, (size_t)i);
        at = push_reply(lua, at);
        if (kind == '*') {
            lua_rawseti(lua, -2, i);
            continue;
        }
        if (kind == '%')
            at = push_reply(lua, at);
        else
            lua_pushboolean(lua, true);
        lua_rawset(lua, -3);
    }
    if (kind != '*')
        tag_top(lua, kind == '%' ? "map" : "set");
    return at;
}

static const char *push_reply(lua_State *lua, const char *at)
{
    char kind = *at++;
    struct rkv_bytes line = {at, 0};
    while (at[line.size] != '\r')
        line.size++;
    at += line.size + 2;
    int64_t number = 0;
    (void)rkv_parse_integer(line, &number); /* for the kinds that have one */
    luaL_checkstack(lua, 4, "for a command's reply");
    if (kind == '+' || kind == '-') {
        rkv_lua_push_tagged(lua, kind == '+' ? "ok" : "err", line);
    } else if (kind == ':') {
        lua_pushnumber(lua, (lua_Number)number);
    } else if (kind == ',') {
        lua_pushnumber(lua, strtod(line.data, NULL));
        tag_top(lua, "double");
    } else if (kind == '_') {
        lua_pushnil(lua);
    } else if (number < 0) {
        lua_pushboolean(lua, false);
    } else if (kind == '$') {
        lua_pushlstring(lua, at, (size_t)number);
        at += number + 2;
    } else if (kind == '=') {
        rkv_lua_push_tagged(lua, "string", (struct rkv_bytes){at + 4, (size_t)number - 4});
        lua_pushlstring(lua, at, 3);
        lua_setfield(lua, -2, "format");
        tag_top(lua, "verbatim_string");
        at += number + 2;
    } else {
        at = push_elements(lua, kind, (int)number, at);
    }
    return at;
}

bool rkv_lua_push_reply(lua_State *lua, struct rkv_output *reply)
{
    struct iovec piece;
    if (reply->failed)
        rkv_vm_stop(lua, RKV_VM_OUT_OF_MEMORY);
    RKV_ASSERT(rkv_output_gather(reply, &piece, 1));
    bool is_error = *(const char *)piece.iov_base == '-';
    if (piece.iov_len == reply->bytes) {
        push_reply(lua, piece.iov_base);
    } else {
        char *whole = lua_newuserdata(lua, reply->bytes);
        for (char *at = whole; rkv_output_gather(reply, &piece, 1); at += piece.iov_len) {
            memcpy(at, piece.iov_base, piece.iov_len);
            rkv_output_consume(reply, piece.iov_len);
        }
        push_reply(lua, whole);
        lua_remove(lua, -2);
    }
    rkv_output_clear(reply);
    return is_error;
}

/* ---- To a reply. No code of the script's runs here, since every access is raw. */

/* Pops it. */
static void reply_value(struct rkv_output *out, lua_State *lua, bool booleans);

static void add_without_line_ends(struct rkv_output *out, struct rkv_bytes text, bool escapes)
{
    const uint8_t *at = text.data, *end = at + text.size;
    while (at < end && !out->failed) {
        char escaped[RKV_ESCAPE_GROWTH + 1];
        size_t length = escapes ? rkv_printable_length(at, (size_t)(end - at)) : 1;
        struct rkv_bytes piece = {at, length};
        if (*at == '\r' || *at == '\n')
            piece = rkv_word(" ");
        else if (!length)
            piece = (struct rkv_bytes){
                escaped, rkv_escape(escaped, sizeof escaped, (struct rkv_bytes){at, 1})};
        rkv_reply_raw(out, piece);
        at += rkv_max(length, 1);
    }
}

void rkv_reply_script_line(struct rkv_output *out, char kind, struct rkv_bytes text)
{
    rkv_reply_raw(out, (struct rkv_bytes){&kind, 1});
    add_without_line_ends(out, text, kind == '-');
    rkv_reply_raw(out, rkv_word("\r\n"));
}

/* Pushes that field of the table at the top of the stack, but only if it has this type. */
static bool push_field(lua_State *lua, const char *name, int type)
{
    lua_pushstring(lua, name);
    lua_rawget(lua, -2);
    if (lua_type(lua, -1) == type)
        return true;
    lua_pop(lua, 1);
    return false;
}

static void reply_double(struct rkv_output *out, lua_Number number)
{
    char text[32];
    struct rkv_bytes digits = {text, rkv_format(text, sizeof text, "%.17g", number)};
    if (out->resp3)
        rkv_reply_script_line(out, ',', digits);
    else
        rkv_reply_bulk(out, digits);
}

static void reply_big_number(struct rkv_output *out, struct rkv_bytes digits)
{
    if (out->resp3)
        rkv_reply_raw(out, rkv_word("("));
    else
        rkv_reply_bulk_head(out, digits.size);
    add_without_line_ends(out, digits, false);
    rkv_reply_raw(out, rkv_word("\r\n"));
}

/* False if the table at the top of the stack is no {format = ..., string = ...}. */
static bool reply_verbatim(struct rkv_output *out, lua_State *lua)
{
    if (!push_field(lua, "format", LUA_TSTRING))
        return false;
    const char *format = lua_tostring(lua, -1);
    lua_pop(lua, 1);
    if (!push_field(lua, "string", LUA_TSTRING))
        return false;
    struct rkv_bytes text = rkv_lua_bytes(lua, -1);
    if (out->resp3) {
        rkv_output_print(out, "=%zu\r\n%-3.3s:", text.size + 4, format);
        rkv_reply_raw(out, text);
        rkv_reply_raw(out, rkv_word("\r\n"));
    } else {
        rkv_reply_bulk(out, text);
    }
    return true;
}

static void reply_pairs(struct rkv_output *out, lua_State *lua, bool booleans, bool is_map)
{
    size_t count = 0;
    for (lua_pushnil(lua); lua_next(lua, -2); lua_pop(lua, 1))
        count++;
    (is_map ? rkv_reply_map : rkv_reply_set)(out, count);
    for (lua_pushnil(lua); lua_next(lua, -2);) {
        lua_pushvalue(lua, -2);
        reply_value(out, lua, booleans);
        if (is_map)
            reply_value(out, lua, booleans);
        else
            lua_pop(lua, 1);
    }
}

/* It ends at the first nil. */
static void reply_array(struct rkv_output *out, lua_State *lua, bool booleans)
{
    int count = 0;
    for (bool more = true; more; count += more) {
        lua_rawgeti(lua, -1, count + 1);
        more = !lua_isnil(lua, -1);
        lua_pop(lua, 1);
    }
    rkv_reply_array(out, (size_t)count);
    for (int i = 1; i <= count; i++) {
        lua_rawgeti(lua, -1, i);
        reply_value(out, lua, booleans);
    }
}

/* It may leave more on the stack. */
static void reply_table(struct rkv_output *out, lua_State *lua, bool booleans)
{
    int table = lua_gettop(lua);
    rkv_vm_poll(lua);
    if (push_field(lua, "err", LUA_TSTRING)) {
        rkv_reply_script_line(out, '-', rkv_word(lua_tostring(lua, -1)));
    } else if (push_field(lua, "ok", LUA_TSTRING)) {
        rkv_reply_script_line(out, '+', rkv_word(lua_tostring(lua, -1)));
    } else if (push_field(lua, "double", LUA_TNUMBER)) {
        reply_double(out, lua_tonumber(lua, -1));
    } else if (push_field(lua, "big_number", LUA_TSTRING)) {
        reply_big_number(out, rkv_lua_bytes(lua, -1));
    } else if (!push_field(lua, "verbatim_string", LUA_TTABLE) || !reply_verbatim(out, lua)) {
        lua_settop(lua, table);
        bool is_map = push_field(lua, "map", LUA_TTABLE);
        if (is_map || push_field(lua, "set", LUA_TTABLE))
            reply_pairs(out, lua, booleans, is_map);
        else
            reply_array(out, lua, booleans);
    }
}

static void reply_boolean(struct rkv_output *out, bool truth, bool booleans)
{
    if (booleans && out->resp3)
        rkv_reply_raw(out, rkv_word(truth ? "#t\r\n" : "#f\r\n"));
    else if (booleans || truth)
        rkv_reply_integer(out, truth);
    else
        rkv_reply_null(out);
}

/* What no integer can hold becomes the least one, as it does in Redis on x86-64. */
static int64_t truncated(lua_Number number)
{
    return number >= -0x1p63 && number < 0x1p63 ? (int64_t)number : INT64_MIN;
}

static void reply_value(struct rkv_output *out, lua_State *lua, bool booleans)
{
    int below = lua_gettop(lua) - 1, type = lua_type(lua, -1);
    if (out->failed)
        rkv_vm_stop(lua, RKV_VM_ABANDONED);
    if (type == LUA_TSTRING)
        rkv_reply_bulk(out, rkv_lua_bytes(lua, -1));
    else if (type == LUA_TNUMBER)
        rkv_reply_integer(out, truncated(lua_tonumber(lua, -1)));
    else if (type == LUA_TBOOLEAN)
        reply_boolean(out, lua_toboolean(lua, -1), booleans);
    else if (type != LUA_TTABLE)
        rkv_reply_null(out);
    else if (lua_checkstack(lua, 4))
        reply_table(out, lua, booleans);
    else
        rkv_reply_script_line(out, '-', rkv_word("ERR reached lua stack limit"));
    lua_settop(lua, below);
}

void rkv_reply_lua_result(struct rkv_output *out, lua_State *lua, bool booleans)
{
    if (lua_istable(lua, -1) && push_field(lua, "err", LUA_TSTRING)) {
        out->has_error = true;
        lua_pop(lua, 1);
    }
    reply_value(out, lua, booleans);
}
