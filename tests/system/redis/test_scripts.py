"""Scripts among other clients, at their limits, across a crash, and in a cluster."""

import hashlib
import itertools
import os
import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from talk import Error, Null, encode
from test_etcd_cluster import HIGH, LOW, cluster_of, moved  # noqa: F401 (a fixture)
from test_transactions import options_for, together

from harness import run, wait_until
from harness.takeover import take_over

# Long enough to be moved off the worker on any machine.
DAWDLE = """
local function ms() local time = redis.call('time') return time[1] * 1000 + time[2] / 1000 end
local start = ms() while ms() < start + 30 do end
"""
SPIN = "redis.log(redis.LOG_WARNING, 'spinning') while true do end"
PATIENT = {"script_timeout_ms": 600_000}


def sha(script):
    return hashlib.sha1(script.encode()).hexdigest()


@pytest.mark.parametrize("library", ["django-redis", "lock", "flask-limiter"])
def test_libraries_at_their_defaults(serve_resp, library):
    assert "RKV_REDIS_CLIENTS" in os.environ, "this test needs Redis clients; use ./dev test"
    python = Path(os.environ["RKV_REDIS_CLIENTS"]) / "libraries/bin/python"
    server = serve_resp(threads=2, **options_for("sync"))
    run(python, Path(__file__).parent / "clients/with_libraries.py", library, server.resp_port)


# ---- Atomicity

TRANSFER = """
local from, to = KEYS[1] or ARGV[1], KEYS[2] or ARGV[2]
redis.call('set', from, (redis.call('get', from) or 0) - 7)
redis.call('set', to, (redis.call('get', to) or 0) + 7)
local number = redis.call('incr', 'transfers')
return redis.call('setnx', 'receipt' .. number, from)
"""
AUDIT = "local sum = 0 for i = 1, 8 do sum = sum + (redis.call('get', i) or 0) end return sum"


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_no_client_sees_half_a_script(serve_resp, talk, durability):
    server = serve_resp(threads=3, **PATIENT, **options_for(durability))

    def transfer(script, batches, size):
        client = talk(server)
        for _ in range(batches):
            batch = []
            for _ in range(size):
                batch += [("eval", script, random.randrange(2) * 2, *random.sample(range(1, 9), 2))]
                batch += [("eval_ro", AUDIT, 0)]
            assert client.pipeline(batch) == [1, 0] * size

    slow = TRANSFER.replace("local number", DAWDLE + "local number")
    together(*[lambda: transfer(TRANSFER, 20, 40)] * 3, lambda: transfer(slow, 5, 1))
    assert talk(server)("get", "transfers") == b"%d" % (3 * 20 * 40 + 5)


def test_a_script_starts_in_its_clients_database_and_may_select_another(serve_resp, talk):
    client = talk(serve_resp(**PATIENT))
    script = """
        redis.call('hset', KEYS[1], 'name', KEYS[1], 'n', 1)
        redis.call('move', KEYS[1], 5)
        redis.call('select', 5)
        redis.setresp(3)
        redis.call('hincrby', KEYS[1], 'n', 1)
        local fields = redis.call('hgetall', KEYS[1]).map
        return {fields.name, fields.n}"""
    client("select", 3)
    for key, prelude in ((b"quick", ""), (b"slow", DAWDLE)):
        assert client("eval", prelude + script, 1, key) == [key, b"2"]
        assert client("exists", key) == 0
    assert client.pipeline([("select", 5), ("exists", "quick", "slow")]) == ["OK", 2]


def test_slow_scripts_take_their_place_in_a_transaction(serve_resp, talk):
    client = talk(serve_resp(**PATIENT))
    slow = ("eval", DAWDLE + "return redis.call('incr', 'n')", 0)
    quick = ("eval", "return redis.call('incr', KEYS[1])", 1, "n")
    client("watch", "n")
    assert client.transaction(("incr", "n"), slow, quick, ("incr", "n"), slow) == [1, 2, 3, 4, 5]
    assert client.pipeline([slow, ("get", "n"), quick, slow]) == [6, b"6", 7, 8]


def test_a_slow_script_commits_although_its_keys_keep_expiring(serve_resp, talk):
    client = talk(serve_resp(**PATIENT))
    client("eval", "for i = 1, 20000 do redis.call('set', i, 1, 'px', 6 * i) end", 0)
    script = "for i = 1, 20000 do redis.call(i % 2 == 0 and 'get' or 'incr', i) end" + DAWDLE
    assert client("eval", script + "return redis.call('get', 19999)", 0) == b"2"


def test_a_command_with_all_the_arguments_that_lua_can_pass_gets_its_own_reply(serve_resp, talk):
    client = talk(serve_resp())
    client("set", "k", "mine")
    for count in range(7990, 7998):
        script = "local t = {} for i = 1, ARGV[1] do t[i] = 'k' end "
        assert client("eval", script + "return redis.call('exists', unpack(t))", 0, count) == count
        assert client("eval", "return redis.call('get', 'k')", 0) == b"mine"


def test_a_client_may_leave_while_its_script_runs(serve_resp, talk):
    server = serve_resp(**PATIENT)
    with talk(server) as leaver:
        leaver.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        leaver.send(encode("eval", "redis.call('incr', 'n') " + SPIN, 0))
        wait_until(lambda: "spinning" in server.log, "it has started")
    other = talk(server)
    wait_until(lambda: other("script", "kill") == "OK", "it is killed")
    assert other("incr", "n") == 1


FOLLOW = """
local key, links = 'link0', 0
redis.call('incr', 'runs')
redis.log(redis.LOG_WARNING, 'starting')
while key do
    redis.call('expire', key, 1000)
    key, links = redis.call('get', key), links + 1
end
return {links, redis.call('ttl', 'link0') > 0, #redis.call('get', 'long')}
"""


def test_undeclared_keys_on_disk_cost_few_new_starts(serve_resp, talk):
    server = serve_resp(memory="6M", durability="async", log_size="16M", **PATIENT)
    client = talk(server)
    client.pipeline([("set", f"link{i}", f"link{i + 1}") for i in range(1000)])
    client("set", "long", bytes(300_000))
    client.pipeline([("set", f"filler{i}", bytes(60_000)) for i in range(300)])
    assert client("eval", FOLLOW, 0) == [1001, 1, 300_000]
    assert client("get", "runs") == b"1" and client("ttl", "link999") > 0
    assert server.stat("disk_loads") > 500
    server.stop()
    assert 1 <= server.log.count("says: starting") <= 6


def test_a_crash_keeps_all_of_a_script_or_none(serve_resp, talk):
    server = serve_resp(**options_for("sync"))
    script = """
        local n = redis.call('incr', 'n')
        for i = 1, 20 do redis.call('set', 'copy' .. i, n .. ' ' .. math.random(1e9)) end
        return redis.call('get', 'copy1')"""
    client, answered = talk(server), []

    def write():
        with pytest.raises(OSError):
            for _ in itertools.count():
                answered.extend(client.pipeline([("eval", script, 0)] * 20))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        wait_until(lambda: len(answered) >= 200, "it is under way")
        server.kill()
        writing.result()
    client = talk(server.start())
    n, *copies = client("mget", "n", *(f"copy{i}" for i in range(1, 21)))
    assert int(n) >= len(answered) and {copy.split()[0] for copy in copies} == {n}
    drawn = client("eval", script, 0)
    server.kill()
    client = talk(server.start())
    assert client("get", "copy1") == drawn
    assert client("evalsha", sha(script), 0).text.startswith("NOSCRIPT")


def test_a_replica_gets_the_effects_and_keys_stay_in_their_shard(cluster_of, talk):  # noqa: F811
    cluster = cluster_of(2, 1, min_copies=1)
    (primary, replica), (other, _) = cluster.replica_group(0), cluster.replica_group(1)
    client = talk(primary)
    draw = "redis.call('mset', KEYS[1], math.random(), '{bar}time', redis.call('time')[2]) "
    read = "return redis.call('mget', KEYS[1], '{bar}time')"
    drawn = client("eval", draw + DAWDLE + read, 1, LOW)
    assert all(drawn) and len(drawn) == 2

    assert client("eval", "return 1", 1, HIGH) == moved(12182, other)
    assert client("eval", "return 1", 2, LOW, "b").text.startswith("CROSSSLOT")
    assert "non local key" in client("eval", "return redis.call('get', ARGV[1])", 0, HIGH).text
    stray = "return redis.call('incr', 'b')"
    assert client("eval", stray, 1, LOW) == 1
    assert "same slot" in client("eval", f"#!lua\nredis.call('get', KEYS[1]) {stray}", 1, LOW).text
    assert "no-cluster" in client("eval", "#!lua flags=no-cluster\nreturn 1", 0).text

    primary.kill()
    heir = talk(replica)
    wait_until(lambda: heir("eval", read, 1, LOW) == drawn, "the replica has taken over")
    assert heir("get", "b") == b"1"


# ---- Limits

ENDLESS = [
    "while true do end",
    "while true do pcall(function() while true do end end) end",
    "local function spin() while true do end end xpcall(spin, spin)",
    "xpcall(error, function() while true do end end)",
    "while true do coroutine.resume(coroutine.create(function() while true do end end)) end",
    "local function again() return again() end again()",
    "while true do redis.call('get', 'written') end",
    "return ('a'):rep(300):find(('.-'):rep(30) .. 'b')",
    "return ('a'):rep(1e6):gsub('a*b', '')",
    "return ('('):rep(1e6):match('%b()')",
    "local s, t = ('a'):rep(1e6), {} for i = 1, 1e5 do t[i] = s end table.sort(t)",
    "while true do loadstring('return a' .. (' or a'):rep(5e4)) end",
    "local s = string.char(0):rep(2e6) local t = s .. 'x' while true do if s < t then end end",
    "local s = '[' .. ('[1],'):rep(1e5) .. '1]' while true do pcall(cjson.decode, s) end",
]
GREEDY = [
    "local t = {} while true do t[#t + 1] = {} end",
    "local s = 'x' while true do pcall(function() s = s .. s end) end",
    "return pcall(string.rep, 'xx', 2^31 - 1)",
    "local t = {1} for i = 1, 60 do t = {t, t} end return cjson.encode(t)",
    "cjson.encode_sparse_array(false, 0) return cjson.encode({[2^30] = 1})",
    "return cjson.decode('[' .. ('[],'):rep(3e5) .. '1]')",
    "pcall(cjson.decode, ('['):rep(1e5)) return #('x'):rep(5e6)",
    "return redis.call('get', 'long')",
]


@pytest.mark.parametrize(
    ("scripts", "options", "cause"),
    [
        (ENDLESS, {"script_timeout_ms": 100}, "time limit of 100 ms (--script-timeout-ms)"),
        (GREEDY, {"script_memory": "4M", **PATIENT}, "memory limit of 4 MiB (--script-memory)"),
    ],
    ids=["time", "memory"],
)
def test_a_script_ends_at_a_limit_with_nothing_applied(serve_resp, talk, scripts, options, cause):
    client = talk(serve_resp(**options))
    client("set", "long", bytes(5 << 20))
    for script in scripts:
        reply = client("eval", "redis.call('set', 'written', 1) " + script, 0)
        assert isinstance(reply, Error) and cause in reply.text, script
        assert client("exists", "written") == 0
    reply = client.transaction(("set", "written", 1), ("eval", scripts[0], 0))
    assert reply.text.startswith("EXECABORT") and cause in reply.text
    assert client("exists", "written") == 0


def test_the_scripts_of_a_transaction_share_the_time_limit(serve_resp, talk):
    client = talk(serve_resp(script_timeout_ms=100))
    brief = ("eval", DAWDLE.replace("+ 30", "+ 2"), 0)
    assert "time limit" in client.transaction(*[brief] * 500).text


def test_the_limits_change_live_and_garbage_does_not_count(serve_resp, talk):
    client = talk(serve_resp(memory="16M", **PATIENT))
    churn = "local s = ('x'):rep(1e6) for i = 1, 200 do local t = s .. i end return 1"
    assert client("config", "set", "script-memory", "8M") == "OK"
    assert client("eval", churn, 0) == 1
    wide = "local t = {('x'):rep(1e5)} for i = 1, 60 do t = {t, t} end return t"
    assert "the reply is over" in client("eval", "redis.call('incr', 'n') " + wide, 0).text
    assert client("config", "set", "script-memory", "1M") == "OK"
    assert "memory limit" in client("eval", "return ('x'):rep(2e6)", 0).text
    assert client("config", "set", "script-timeout-ms", 10) == "OK"
    assert "time limit" in client("eval", "while true do end", 0).text
    assert client("exists", "n") == 0


def test_others_are_served_while_a_script_runs_and_may_kill_it(serve_resp, talk):
    server = serve_resp(threads=1, **PATIENT)
    spinner, other = talk(server), talk(server)
    spinner.send(encode("eval", "redis.call('set', 'k', 1) while true do end", 0))
    assert other("eval", "return redis.call('incr', 'unrelated')", 0) == 1
    wait_until(lambda: other("script", "kill") == "OK", "it is killed")
    assert "killed by user" in spinner.read().text
    assert (other("get", "k"), other("script", "kill").text[:7]) == (Null("$"), "NOTBUSY")


def test_a_stop_ends_a_script_and_answers_it(serve_resp, talk):
    server = serve_resp(**PATIENT)
    spinner = talk(server)
    spinner.send(encode("eval", SPIN, 0))
    wait_until(lambda: "spinning" in server.log, "it has started")
    server.stop()
    assert "shutting down" in spinner.read().text


# ---- The sandbox


def test_what_would_crash_or_hang_plain_lua_gets_an_error(serve_resp, talk):
    client = talk(serve_resp(**PATIENT))
    for script, cause in [
        (b"\x1bLuaQ", "bytecode"),
        ("assert(loadstring(string.dump(function() end)))", "bytecode"),
        ("local s = string.dump(function() end) "
         "assert(load(function() local all = s s = nil return all end))", "bytecode"),
        ("return ('a'):rep(1e6):find(('a?'):rep(1e6))", "too complex"),
        ("return unpack({}, -2^31, 2^31 - 1)", "too many results"),
        ("table.insert({}, -2^31 + 1, 1)", "out of bounds"),
        ("cjson.decode_max_depth(1e7)", "at most 1000"),
        ("return cjson.decode(('['):rep(1e5))", "too many nested"),
        ("local function f() string.gsub('a', 'a', f) end f()", "stack overflow"),
        ("-" * (17 << 20), "at most 16 MiB"),
    ]:  # fmt: skip
        assert cause in client("eval", script, 0).text
    assert client("eval", "return bit.tohex(65535, -2^31)", 0) == b"0000FFFF"
    assert client("eval", "return (''):rep(2^31 - 1)", 0) == b""
    assert client("eval", "error('\\27[2J', 0)", 0).text.startswith("ERR \\x1b[2J")
    client.send(encode("eval", "local t = {} t[1] = t return t", 0))
    assert b"stack limit" in next(line for line in client.file if line != b"*1\r\n")


def test_nothing_passes_from_one_script_to_the_next(serve_resp, talk):
    client = talk(serve_resp())
    tables = ["_G", "redis", "string", "table", "math", "cjson", "bit", "coroutine"]
    for table in [*tables, "getmetatable('')", "getmetatable('').__index", "select(2, pairs(_G))"]:
        for change in ("%s.left = 1", "rawset(%s, 1, 1)", "table.insert(%s, 1)"):
            assert "readonly table" in client("eval", change % table, 0).text
        assert "readonly table" in client("eval", f"setmetatable({table}, nil)", 0).text
        assert client("eval", f"return type(getmetatable({table}))", 0) == b"boolean"
    assert "readonly table" in client("eval", "loadstring('left = 1')()", 0).text

    look = "return {cjson.encode(1/3), #KEYS, redis.call('get', 'absent') == false}"
    before = client("eval", look, 0)
    leave = "cjson.encode_number_precision(3) redis.setresp(3) KEYS[1] = 1 return cjson.encode(1/3)"
    assert client("eval", leave, 0) == b"0.333"
    assert client("eval", look, 0) == before == [b"0.33333333333333", 0, 1]
    client("eval", "math.randomseed(1)", 0)
    first = client("eval", "return math.random(2^31 - 1)", 0)
    client("eval", "math.randomseed(1)", 0)
    assert client("eval", "return math.random(2^31 - 1)", 0) != first


def test_a_script_obeys_the_read_only_secret(serve_resp, talk, folder):
    secrets = {"secret_file": "w" * 32, "read_only_secret_file": "r" * 32}
    for name, secret in secrets.items():
        (folder / name).touch(0o600)
        (folder / name).write_text(secret)
    server = serve_resp(**PATIENT, **{name: folder / name for name in secrets})
    writer, reader = talk(server), talk(server)
    assert reader("eval", "return 1", 0).text.startswith("NOAUTH")
    writer.pipeline([("auth", "w" * 32), ("set", "k", 1)])
    reader("auth", "r" * 32)
    for prelude, words in itertools.product(("", DAWDLE), ("'del', 'k'", "'flushall'")):
        assert reader("eval", f"{prelude} return redis.call({words})", 0).text.startswith("NOPERM")
    reader.send(encode("eval", SPIN, 1, "k"))
    wait_until(lambda: "spinning" in server.log, "it has started")
    for _ in range(5):
        assert writer("eval", DAWDLE + "return redis.call('set', 'k', 1)", 0) == "OK"
    wait_until(lambda: writer("script", "kill") == "OK", "it is killed")
    assert "killed" in reader.read().text
    for words in (("script", "flush"), ("script", "kill"), ("function", "flush")):
        assert reader(*words).text.startswith("NOPERM")
    script = "return {redis.call('get', 'k'), redis.acl_check_cmd('del', 'k')}"
    assert reader("evalsha", reader("script", "load", script), 0) == [b"1", Null("$")]


# ---- The cache


def test_the_cache_is_bounded_and_evals_do_not_push_out_loaded_scripts(serve_resp, talk):
    server = serve_resp(threads=2)
    client, other = talk(server), talk(server)
    loaded = client("script", "load", "return 'loaded'")
    assert client.pipeline([("eval", f"return '{name}'", 0) for name in ("old", "hot")])
    for start in range(0, 10_500, 500):
        numbers = list(range(start, start + 500))
        assert client.pipeline([("eval", f"return {i}", 0) for i in numbers]) == numbers
        if start >= 9000:
            assert other("evalsha", sha("return 'hot'"), 0) == b"hot"
    assert client("script", "exists", loaded, sha("return 'old'"), sha("return 10499")) == [1, 0, 1]

    large = [f"--{i}" + " " * (12 << 20) for i in range(3)]
    names = [client("script", "load", script) for script in large]
    assert client("script", "exists", *names) == [0, 1, 1]
    mixed = client.transaction(("eval", "return 1", 0), ("script", "flush"))
    assert mixed[0] == 1 and "cannot share" in mixed[1].text
    assert client("script", "flush") == "OK"
    assert other("evalsha", sha("return 'hot'"), 0).text.startswith("NOSCRIPT")


def test_a_take_over_keeps_the_scripts(serve_resp, talk):
    server = serve_resp()
    client = talk(server)
    loaded = client("script", "load", "#!lua flags=no-writes\nreturn redis.pcall('del', 'k')")
    assert client("eval", "return 2", 0) == 2
    assert client.pipeline([("multi",), ("evalsha", sha("return 2"), 0)])[1] == "QUEUED"
    take_over(server)
    assert client("exec") == [2]
    assert "read-only scripts" in client("evalsha", loaded, 0).text
