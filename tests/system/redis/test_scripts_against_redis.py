"""The same scripts go to this server and to a real Redis, whose replies must match to the byte."""

import hashlib
import random

import pytest
from talk import Talk, encode
from test_against_redis import ROUNDS, SEED, redis_port  # noqa: F401 (a fixture)

# One to a line. Each runs with the keys a and b, and the arguments 10 and text.
SCRIPTS = r"""
return
return nil
return true
return false
return 3.99
return -3.99
return 2^53
return 'a\0b'
return {1, 'two', {3, {}}, true, false, nil, 7}
return {KEYS[1], KEYS[2], ARGV[1], ARGV[2], #KEYS, #ARGV}
return 1, 2
return function() end
return cjson.null
return {ok = 'fine\r\nindeed'}
return {err = 'MY error'}
return {err = 'one\ntwo'}
return {err = ''}
return {err = 5, 'first'}
return {{err = 'E inner'}, {ok = 'inner'}}
return {double = 3.25}
return {double = 0.1}
return {{double = 1/0}, {double = -1/0}, {double = 1e300}}
return {big_number = '12345678901234567890\r\n1'}
return {verbatim_string = {format = 'md', string = 'text'}}
return {verbatim_string = {format = 'markdown', string = ''}}
return {verbatim_string = {string = 'text'}, 1}
return {map = {name = {1, 2}}}
return {set = {member = true}}
return {map = {}}
return setmetatable({}, {__index = function() return 1 end})
redis.setresp(3) return {true, false}
redis.setresp(3) return {type(redis.call('get', 'absent')), redis.call('get', 'absent')}
redis.setresp(3) return redis.call('mget', 'absent', 'a')
redis.setresp(3) return redis.call('info', 'nothing')
redis.setresp(4)
redis.setresp()
return redis.call('set', KEYS[1], ARGV[1])
return redis.call('set', KEYS[1], 1).ok
return {redis.call('incrby', KEYS[1], ARGV[1]), redis.call('get', KEYS[1])}
return {type(redis.call('get', 'absent')), redis.call('get', 'absent')}
return redis.call('mget', 'absent', KEYS[1])
return redis.call('SET', 'undeclared', 1, 'nx', 'ex', 1000), redis.call('ttl', 'undeclared')
return {redis.call('persist', 'undeclared'), redis.call('append', 'undeclared', 'x')}
redis.call('rename', 'undeclared', 'other') return redis.call('getdel', 'other')
redis.call('set', 'long', ('x'):rep(200000)) return #redis.call('get', 'long')
redis.call('strlen', 'long') redis.call('append', 'long', 'y') return redis.call('get', 'long')
redis.call('expire', 'long', 1000) return redis.call('getrange', 'long', -2, -1)
redis.call('set', 'n', 2^53) return redis.call('get', 'n')
redis.call('mset', 'n', 0.1, 'm', -1e18) return redis.call('mget', 'n', 'm')
local t = {} for i = 1, 100 do t[i] = i end return redis.call('mset', unpack(t))
redis.call('set', 'kept', 1) error('after a write')
return redis.call('get', 'kept')
redis.call('get', 'a') redis.call('flushall') return redis.call('mget', 'a', 'kept')
redis.call('set', KEYS[2], 'text') return redis.call('incr', KEYS[2])
return redis.pcall('incr', KEYS[2])
return redis.pcall('incr', KEYS[2]).err
return {pcall(redis.call, 'incr', KEYS[2])}
return {xpcall(function() redis.call('incr', KEYS[2]) end, function(e) return e.err end)}
return {redis.call('ping'), redis.call('echo', 'x'), #redis.call('time')}
redis.call('hset', 'h', 'f', 1, 'g', ARGV[2]) return redis.call('hgetall', 'h')
redis.setresp(3) return redis.call('hgetall', 'h').map.g
redis.call('strlen', 'a') return redis.call('get', 'h')
for i = 1, 300 do redis.call('hset', 'wide', i, ('v'):rep(400)) end
redis.call('exists', 'wide') redis.call('hdel', 'wide', 1) return redis.call('hmget', 'wide', 1, 2)
return {tonumber('12'), tonumber('-7'), tonumber('0x10'), tonumber(' 1 '), tonumber('11', 2)}
return tostring(tonumber('9007199254740993'))
return cjson.decode()
return redis.call()
return redis.pcall()
return redis.call('nonsense')
return redis.call('get')
return redis.call('get', {})
return redis.call('set', 'a', true)
return redis.call('multi')
return redis.call('watch', 'a')
return redis.call('eval', 'return 1', 0)
return redis.call('script', 'flush')
return redis.call('config', 'get', 'port')
return redis.call('client', 'id')
return redis.call('hello', 3)
return redis.call('select', 0)
return redis.call('select', 'x')
return redis.call('select', 99)
return redis.status_reply('FINE')
return redis.status_reply()
return redis.error_reply('word')
return redis.error_reply('CODE and text\r\n')
return redis.error_reply('-CODE text')
return redis.error_reply('')
return redis.error_reply(1)
return {redis.sha1hex(''), redis.sha1hex('abc'), redis.sha1hex(12)}
return redis.sha1hex()
return redis.log(redis.LOG_DEBUG, 'quiet', 1)
return redis.log(redis.LOG_DEBUG)
return redis.log('loud', 'x')
return redis.log(9, 'x')
return {redis.replicate_commands(), redis.breakpoint(), redis.debug('x')}
return redis.set_repl(redis.REPL_ALL)
return redis.set_repl(8)
return redis.set_repl()
return {redis.acl_check_cmd('set', 'a', 1)}
return redis.acl_check_cmd('nonsense')
return {redis.LOG_WARNING, redis.REPL_REPLICA, redis.REDIS_VERSION_NUM > 0x70000}
error('plain')
error('placeless', 0)
error()
error(12)
error({err = 'MY table'})
error(redis.error_reply('MY reply'))
assert(false)
return nil + 1
return ('x'):nonsense()
local function f() return 1 + f() end return f()
return (
retur 1
return {pcall(error, 'caught')}
return {pcall(error, {err = 'caught'})}
x = 1
function f() end
return absent
redis = nil
redis.call = nil
string.upper = nil
cjson.encode = nil
_G.x = 1
return io
return os
return debug
return require
return loadfile
return dofile
return print
return getfenv
return setfenv
return newproxy
return {type(rawget(_G, 'cjson')), type(rawget(_G, 'absent')), _VERSION}
local n = 0 for name in pairs(math) do n = n + 1 end return n
return loadstring('return 1 + ...')(2)
return {loadstring('(') == nil, select(2, loadstring('('))}
local pieces = {'return ', '4'} return load(function() return table.remove(pieces, 1) end)()
return coroutine.wrap(function() coroutine.yield(redis.call('get', KEYS[2])) end)()
math.randomseed(7) return {math.random(1000), math.random(5, 9), tostring(math.random())}
return math.random(0)
return math.random(1, 2, 3)
return {('ab'):rep(3), ('ab'):rep(0), ('ab'):rep(-1), (''):rep(9)}
return string.rep()
local t = {3, 1, 2} table.sort(t) table.insert(t, 1, 9) table.remove(t, 2) return t
local t = {3, 1, 2} table.sort(t, function(a, b) return a > b end) return t
table.sort({1, 'x'})
table.insert(nil, 1)
return {unpack({1, 2, 3}, 2)}
return unpack({}, 1, 1e6)
return {bit.tohex(255, -4), bit.tohex(-1, 20), bit.band(7, 12), bit.lshift(1, 31), bit.bxor(1, 3)}
return cjson.encode({1, 'a/"\n', {x = 1.5}, true, cjson.null})
return cjson.decode('{"a": [1, "\\u00e9\\"[", {"b": 2}]}').a
return cjson.decode('{')
return cjson.encode(type)
return cjson.encode({[1000] = 1})
local t = {} t[1] = t return cjson.encode(t)
return {('k=v, x=y'):gsub('(%w+)=(%w+)', '%2=%1%%%0')}
return {('abc'):gsub('%w', {a = 1, b = false}), ('abc'):gsub('', '-', 2)}
return {('abc'):gsub('.', function(c) return c ~= 'b' and c:upper() end)}
return {('f(a(b))c'):match('%b()'), ('THE (quick) fox'):find('%f[%a]%l+')}
return {('a.b'):find('.', 1, true), ('a\0b'):find('%z'), ('abc'):find('', 10)}
return ('abc'):gsub('.', '%2')
return ('abc'):gsub('.', {a = {}})
return ('abc'):gsub('.', true)
return ('abc'):find(('()'):rep(33))
"""

SHEBANGS = [
    "#!lua\nreturn redis.call('set', 'a', 1)",
    "#!lua flags=no-writes\nreturn redis.call('set', 'a', 1)",
    "#!lua flags=no-writes,allow-stale  flags=allow-oom\r\nreturn redis.call('get', 'a')",
    "#!lua flags=no-cluster,allow-cross-slot-keys\n\nerror('on the third line')",
    "#!lua flags=\nreturn 1",
    "#!lua flags=nonsense\nreturn 1",
    "#!lua name=library\nreturn 1",
    "#!python\nreturn 1",
    "#!lua",
]

ONE = hashlib.sha1(b"return 1").hexdigest()
COMMANDS = [
    ("evalsha", ONE, 0),
    ("script", "exists", ONE, "short"),
    ("script", "load", "return 1"),
    ("script", "load", "return ("),
    ("script", "exists", ONE, ONE.upper(), "0" * 40),
    ("evalsha", ONE, 0),
    ("evalsha_ro", ONE.upper(), 1, "a"),
    ("evalsha", "short", "x"),
    ("evalsha", "0" * 40, "x"),
    ("eval", "", 0),
    ("eval", "return 1"),
    *(("eval", "return 1", count, "a") for count in ("x", -1, 2, 1, 0)),
    ("eval", "return KEYS", 2, "", "k" * 5000),
    ("eval_ro", "return redis.call('del', 'a')", 0),
    ("eval_ro", "return redis.pcall('del', 'a')", 0),
    *(("script", "flush", *words) for words in (["now"], ["sync", "x"], ["async"], ["SYNC"], [])),
    ("evalsha", ONE, 0),
    ("eval", "return 1", 0),
    ("evalsha", ONE, 0),
    ("script", "kill"),
    ("script", "exists"),
    ("script", "nonsense"),
    *(("function", "flush", *words) for words in (["now"], ["sync", "x"], ["async"], [])),
    ("function", "list"),
    ("function", "list", "libraryname", "*", "withcode"),
    ("function", "list", "libraryname"),
    ("function", "list", "nonsense"),
    ("command", "getkeys", "eval", "return 1", 2, "a", "b", "c"),
]


def raw_reply(client, *commands):
    """The bytes, up to the echo of a mark."""
    client.send(b"".join(encode(*words) for words in (*commands, ("echo", "end of replies"))))
    reply = b""
    while (line := client.file.readline()) != b"end of replies\r\n":
        assert line, f"the connection ended after {commands!r:.300}"
        reply += line
    return reply


@pytest.fixture
def compare(serve_resp, talk, cleanup, redis_port):  # noqa: F811
    ours, theirs = talk(serve_resp()), cleanup.enter_context(Talk(redis_port))
    differences = []

    def compare(*commands, clean=lambda reply: reply):
        our, their = (clean(raw_reply(client, *commands)) for client in (ours, theirs))
        if our != their:
            differences.append(f"{commands!r:.300}\n  ours:  {our!r:.300}\n  Redis: {their!r:.300}")

    yield compare
    assert not differences, "\n".join(differences[:40])


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("queued", [False, True], ids=["alone", "in-multi"])
def test_replies_match(compare, protocol, queued):
    compare(("hello", protocol), clean=lambda reply: reply[:1])
    scripts = [("eval", script, 2, "a", "b", 10, "text") for script in SCRIPTS.strip().splitlines()]
    shebangs = [(name, script, 0) for script in SHEBANGS for name in ("eval", "eval_ro")]
    for words in COMMANDS + scripts + shebangs:
        compare(*([("multi",), ("incr", "n0"), words, ("exec",)] if queued else [words]))


TRY_PATTERN = """
local text, pattern, results = ARGV[1], ARGV[2], {}
local function try(...) results[#results + 1] = {pcall(...)} end
try(string.find, text, pattern, tonumber(ARGV[3]))
try(string.match, text, pattern)
try(string.gsub, text, pattern, '<%1>')
try(function() for a, b in text:gmatch(pattern) do results[#results + 1] = {a, b} end end)
return results
"""


def test_random_patterns_match_as_in_redis(compare):
    pick = random.Random(SEED)
    pieces = "a b . * + - ? ( ) () ^ $ % %a %D %1 %b() %f [ ] [^ [a-c] [%d-] (.-)"
    for _ in range(25 * ROUNDS):
        text = "".join(pick.choices("aab1()-]^", k=pick.randrange(9)))
        pattern = "".join(pick.choices(pieces.split(), k=pick.randrange(7)))
        compare(("eval", TRY_PATTERN, 0, text, pattern, pick.randrange(-4, 5)))
