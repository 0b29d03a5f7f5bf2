#include "server/frontend/redis/script/patterns.h"

#include <ctype.h>

#define DEPTH_MAX 5000
#define POLL_STEPS 65536

/* In place of a capture's length. */
#define STILL_OPEN (-1)
#define POSITION (-2)

/* As in Lua 5.1, a pattern ends at its first NUL. */
struct matcher {
    lua_State *lua;
    const char *text, *end;
    size_t steps;
    int depth, captures;
    struct {
        const char *start;
        ptrdiff_t length;
    } captured[LUA_MAXCAPTURES];
};

static void begin(struct matcher *matcher, lua_State *lua, int text_index)
{
    size_t length;
    matcher->lua = lua;
    matcher->text = luaL_checklstring(lua, text_index, &length);
    matcher->end = matcher->text + length;
    matcher->steps = 0;
}

static void spend(struct matcher *matcher, size_t steps)
{
    matcher->steps += steps;
    if (matcher->steps < POLL_STEPS)
        return;
    matcher->steps = 0;
    rkv_vm_poll(matcher->lua);
}

/* ---- Classes: a character, a dot, an escape such as %d, or a set in brackets */

struct class
{
    const char *start, *end;
};

static struct class read_class(struct matcher *matcher, const char *pattern)
{
    const char *at = pattern + 1;
    if (*pattern == '%' && !*at++)
        luaL_error(matcher->lua, "malformed pattern (ends with '%%')");
    if (*pattern == '[') {
        at += *at == '^';
        /* The first member may be a bracket. */
        for (const char *first = at; at == first || *at != ']'; at += *at == '%' && at[1] ? 2 : 1)
            if (!*at)
                luaL_error(matcher->lua, "malformed pattern (missing ']')");
        at++;
    }
    return (struct class){pattern, at};
}

static int is_nul(int byte)
{
    return !byte;
}

static bool escape_has(unsigned char letter, unsigned char byte)
{
    static int (*const tests[UINT8_MAX + 1])(int) = {
        ['a'] = isalpha, ['c'] = iscntrl, ['d'] = isdigit, ['l'] = islower,  ['p'] = ispunct,
        ['s'] = isspace, ['u'] = isupper, ['w'] = isalnum, ['x'] = isxdigit, ['z'] = is_nul};
    bool negates = letter >= 'A' && letter <= 'Z';
    int (*test)(int) = tests[negates ? letter - 'A' + 'a' : letter];
    return test ? !test(byte) == negates : letter == byte;
}

static bool set_has(struct class set, unsigned char byte)
{
    bool negates = set.start[1] == '^', found = false;
    const unsigned char *at = (const unsigned char *)set.start + 1 + negates;
    const unsigned char *close = (const unsigned char *)set.end - 1;
    while (!found && at < close) {
        int length = *at == '%' ? 2 : at[1] == '-' && at + 2 < close ? 3 : 1;
        found = length == 2 ? escape_has(at[1], byte) : *at <= byte && byte <= at[length - 1];
        at += length;
    }
    return found != negates;
}

static bool class_takes(struct matcher *matcher, struct class class, const char *at)
{
    spend(matcher, (size_t)(class.end - class.start));
    if (at == matcher->end)
        return false;
    switch (*class.start) {
    case '.':
        return true;
    case '%':
        return escape_has((unsigned char)class.start[1], (unsigned char)*at);
    case '[':
        return set_has(class, (unsigned char)*at);
    default:
        return *class.start == *at;
    }
}

/* ---- Matching. Each function returns where in the text its match ends, or NULL. */

static const char *match(struct matcher *matcher, const char *at, const char *pattern);

/* A class with one of the suffixes ? * + - and then all the rest of the pattern. */
static const char *match_repeats(struct matcher *matcher, const char *at, struct class class)
{
    const char *rest = class.end + 1, *found = NULL;
    if (*class.end == '-') {
        while (!(found = match(matcher, at, rest)) && class_takes(matcher, class, at))
            at++;
        return found;
    }
    ptrdiff_t count = 0, least = *class.end == '+', most = *class.end == '?' ? 1 : PTRDIFF_MAX;
    while (count < most && class_takes(matcher, class, at + count))
        count++;
    while (!found && count >= least)
        found = match(matcher, at + count--, rest);
    return found;
}

static const char *match_opening(struct matcher *matcher, const char *at, const char *rest)
{
    bool is_position = *rest == ')';
    if (matcher->captures == LUA_MAXCAPTURES)
        luaL_error(matcher->lua, "too many captures");
    matcher->captured[matcher->captures].start = at;
    matcher->captured[matcher->captures++].length = is_position ? POSITION : STILL_OPEN;
    const char *found = match(matcher, at, rest + is_position);
    matcher->captures -= !found;
    return found;
}

static const char *match_closing(struct matcher *matcher, const char *at, const char *rest)
{
    for (int i = matcher->captures - 1; i >= 0; i--) {
        if (matcher->captured[i].length != STILL_OPEN)
            continue;
        matcher->captured[i].length = at - matcher->captured[i].start;
        const char *found = match(matcher, at, rest);
        if (!found)
            matcher->captured[i].length = STILL_OPEN;
        return found;
    }
    luaL_error(matcher->lua, "invalid pattern capture");
    return NULL;
}

/* %bxy */
static const char *match_balanced(struct matcher *matcher, const char *at, const char *pair)
{
    if (!pair[0] || !pair[1])
        luaL_error(matcher->lua, "unbalanced pattern");
    if (at == matcher->end || *at != pair[0])
        return NULL;
    size_t open = 1;
    for (at++; open && at < matcher->end; at++) {
        spend(matcher, 1);
        open = *at == pair[1] ? open - 1 : open + (*at == pair[0]);
    }
    return open ? NULL : at;
}

/* %f[set]. Before and after the text stands a NUL. */
static const char *match_frontier(struct matcher *matcher, const char *at, const char **pattern)
{
    if (**pattern != '[')
        luaL_error(matcher->lua, "missing '[' after '%%f' in pattern");
    struct class set = read_class(matcher, *pattern);
    spend(matcher, (size_t)(set.end - set.start));
    *pattern = set.end;
    bool was_in = set_has(set, at == matcher->text ? 0 : (unsigned char)at[-1]);
    return !was_in && set_has(set, (unsigned char)*at) ? at : NULL;
}

/* %1 */
static const char *match_again(struct matcher *matcher, const char *at, int number)
{
    if (number < 0 || number >= matcher->captures ||
        matcher->captured[number].length == STILL_OPEN) {
        luaL_error(matcher->lua, "invalid capture index");
        return NULL;
    }
    ptrdiff_t length = matcher->captured[number].length;
    if (length == POSITION || length > matcher->end - at)
        return NULL;
    spend(matcher, 1 + (size_t)length);
    return memcmp(at, matcher->captured[number].start, (size_t)length) ? NULL : at + length;
}

/* Goes on until the pattern offers a choice, and leaves the rest to the function for that. */
static const char *match_items(struct matcher *matcher, const char *at, const char *pattern)
{
    while (at && *pattern) {
        char escaped = (char)(*pattern == '%' ? pattern[1] : 0);
        if (*pattern == '(')
            return match_opening(matcher, at, pattern + 1);
        if (*pattern == ')')
            return match_closing(matcher, at, pattern + 1);
        if (*pattern == '$' && !pattern[1])
            return at == matcher->end ? at : NULL;
        if (escaped == 'b') {
            at = match_balanced(matcher, at, pattern + 2);
            pattern += 4;
        } else if (escaped == 'f') {
            pattern += 2;
            at = match_frontier(matcher, at, &pattern);
        } else if (escaped >= '0' && escaped <= '9') {
            at = match_again(matcher, at, escaped - '1');
            pattern += 2;
        } else {
            struct class class = read_class(matcher, pattern);
            pattern = class.end;
            if (*pattern == '?' || *pattern == '*' || *pattern == '+' || *pattern == '-')
                return match_repeats(matcher, at, class);
            at = class_takes(matcher, class, at) ? at + 1 : NULL;
        }
    }
    return at;
}

static const char *match(struct matcher *matcher, const char *at, const char *pattern)
{
    if (++matcher->depth > DEPTH_MAX)
        luaL_error(matcher->lua, "pattern too complex");
    spend(matcher, 1);
    at = match_items(matcher, at, pattern);
    matcher->depth--;
    return at;
}

struct span {
    const char *start, *end; /* the second is NULL if nothing matched */
};

/* The first match that starts at `from`, or unless `anchored` after it. */
static struct span search(struct matcher *matcher, const char *from, const char *pattern,
                          bool anchored)
{
    for (;; from++) {
        matcher->depth = matcher->captures = 0;
        const char *end = match(matcher, from, pattern);
        if (end || anchored || from == matcher->end)
            return (struct span){from, end};
    }
}

/* ---- Lua's functions */

/* With no captures, the whole match counts as the first. */
static void push_capture(const struct matcher *matcher, int number, struct span whole)
{
    lua_State *lua = matcher->lua;
    if (!number && !matcher->captures)
        lua_pushlstring(lua, whole.start, (size_t)(whole.end - whole.start));
    else if (number >= matcher->captures)
        luaL_error(lua, "invalid capture index");
    else if (matcher->captured[number].length == STILL_OPEN)
        luaL_error(lua, "unfinished capture");
    else if (matcher->captured[number].length == POSITION)
        lua_pushinteger(lua, matcher->captured[number].start - matcher->text + 1);
    else
        lua_pushlstring(lua, matcher->captured[number].start,
                        (size_t)matcher->captured[number].length);
}

static int push_captures(const struct matcher *matcher, int least, struct span whole)
{
    int count = matcher->captures ? matcher->captures : least;
    luaL_checkstack(matcher->lua, count, "too many captures");
    for (int i = 0; i < count; i++)
        push_capture(matcher, i, whole);
    return count;
}

/* Where the third argument says to start. */
static const char *start_of(const struct matcher *matcher)
{
    ptrdiff_t length = matcher->end - matcher->text, place = luaL_optinteger(matcher->lua, 3, 1);
    ptrdiff_t offset = place < 0 ? length + place : place - 1;
    return matcher->text + (offset < 0 ? 0 : offset > length ? length : offset);
}

static int string_find(lua_State *lua)
{
    struct matcher matcher;
    struct span found;
    size_t length;
    begin(&matcher, lua, 1);
    const char *pattern = luaL_checklstring(lua, 2, &length), *from = start_of(&matcher);
    if (lua_toboolean(lua, 4) || !strpbrk(pattern, "^$*+?.([%-")) {
        matcher.captures = 0;
        found.start = memmem(from, (size_t)(matcher.end - from), pattern, length);
        found.end = found.start ? found.start + length : NULL;
    } else {
        found = search(&matcher, from, pattern + (*pattern == '^'), *pattern == '^');
    }
    if (!found.end) {
        lua_pushnil(lua);
        return 1;
    }
    lua_pushinteger(lua, found.start - matcher.text + 1);
    lua_pushinteger(lua, found.end - matcher.text);
    return 2 + push_captures(&matcher, 0, found);
}

static int string_match(lua_State *lua)
{
    struct matcher matcher;
    begin(&matcher, lua, 1);
    const char *pattern = luaL_checkstring(lua, 2);
    struct span found =
        search(&matcher, start_of(&matcher), pattern + (*pattern == '^'), *pattern == '^');
    if (found.end)
        return push_captures(&matcher, 1, found);
    lua_pushnil(lua);
    return 1;
}

/* Its upvalues are the text, the pattern, and the offset at which to go on. */
static int next_match(lua_State *lua)
{
    struct matcher matcher;
    begin(&matcher, lua, lua_upvalueindex(1));
    ptrdiff_t offset = lua_tointeger(lua, lua_upvalueindex(3));
    if (offset > matcher.end - matcher.text)
        return 0;
    struct span found =
        search(&matcher, matcher.text + offset, lua_tostring(lua, lua_upvalueindex(2)), false);
    if (!found.end)
        return 0;
    lua_pushinteger(lua, found.end - matcher.text + (found.end == found.start));
    lua_replace(lua, lua_upvalueindex(3));
    return push_captures(&matcher, 1, found);
}

static int string_gmatch(lua_State *lua)
{
    luaL_checkstring(lua, 1);
    luaL_checkstring(lua, 2);
    lua_settop(lua, 2);
    lua_pushinteger(lua, 0);
    lua_pushcclosure(lua, next_match, 3);
    return 1;
}

/* For a string with %0 to %9 in it. */
static void expand(struct matcher *matcher, struct span found, luaL_Buffer *result)
{
    size_t length;
    const char *at = lua_tolstring(matcher->lua, 3, &length);
    for (const char *end = at + length; at < end; at++) {
        bool escaped = *at == '%';
        at += escaped;
        spend(matcher, 1);
        if (!escaped || *at < '0' || *at > '9') {
            luaL_addchar(result, *at);
        } else if (*at == '0') {
            luaL_addlstring(result, found.start, (size_t)(found.end - found.start));
        } else {
            push_capture(matcher, *at - '1', found);
            luaL_addvalue(result);
        }
    }
}

/* For a function or a table, whose nil or false keeps the match. */
static void look_up(struct matcher *matcher, struct span found, luaL_Buffer *result)
{
    lua_State *lua = matcher->lua;
    if (lua_istable(lua, 3)) {
        push_capture(matcher, 0, found);
        spend(matcher, lua_objlen(lua, -1));
        lua_gettable(lua, 3);
    } else {
        lua_pushvalue(lua, 3);
        lua_call(lua, push_captures(matcher, 1, found), 1);
    }
    if (!lua_toboolean(lua, -1)) {
        lua_pop(lua, 1);
        lua_pushlstring(lua, found.start, (size_t)(found.end - found.start));
    }
    if (!lua_isstring(lua, -1))
        luaL_error(lua, "invalid replacement value (a %s)", luaL_typename(lua, -1));
    luaL_addvalue(result);
}

static int string_gsub(lua_State *lua)
{
    struct matcher matcher;
    begin(&matcher, lua, 1);
    const char *pattern = luaL_checkstring(lua, 2), *copied = matcher.text;
    bool anchored = *pattern == '^', expands = lua_isstring(lua, 3);
    int count = 0, most = luaL_optint(lua, 4, INT32_MAX);
    luaL_argcheck(lua, expands || lua_istable(lua, 3) || lua_isfunction(lua, 3), 3,
                  "string/function/table expected");
    luaL_Buffer result;
    luaL_buffinit(lua, &result);
    for (const char *from = copied; count < most && from <= matcher.end && !(anchored && count);) {
        struct span found = search(&matcher, from, pattern + anchored, anchored);
        if (!found.end)
            break;
        luaL_addlstring(&result, copied, (size_t)(found.start - copied));
        (expands ? expand : look_up)(&matcher, found, &result);
        copied = found.end;
        from = found.end + (found.end == found.start);
        count++;
    }
    luaL_addlstring(&result, copied, (size_t)(matcher.end - copied));
    luaL_pushresult(&result);
    lua_pushinteger(lua, count);
    return 2;
}

void rkv_patterns_install(lua_State *lua)
{
    static const luaL_Reg functions[] = {{"find", string_find},     {"match", string_match},
                                         {"gmatch", string_gmatch}, {"gfind", string_gmatch},
                                         {"gsub", string_gsub},     {0}};
    luaL_register(lua, NULL, functions);
}
