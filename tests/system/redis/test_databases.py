"""Redis's databases, which are the namespaces default and db1 to db15."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sequences import KEYS, NOT_INTEGERS, Commands
from talk import Error, Null, Talk, encode
from test_against_redis import ROUNDS, SEED, compare

from harness import free_port, kvctl, wait_until
from harness.namespaces import change, create, listing, within
from harness.takeover import take_over

MARK = b"\xff\xf8rkvns\xfe"
LONGEST_KEY = b"k" * 4084
DISK = {"durability": "sync", "log_size": "16M"}
WITH_AND_WITHOUT_DISK = pytest.mark.parametrize("storage", [{}, DISK], ids=["memory", "disk"])


@pytest.fixture
def select(talk):
    def select(server, database):
        client = talk(server)
        assert client("select", database) == "OK"
        return client

    return select


def keyspace(client):
    lines = client("info", "keyspace").decode().splitlines()[1:]
    return {line.split(":")[0]: line.split(":")[1].removesuffix(",avg_ttl=0") for line in lines}


def scan(client, *options):
    cursor, found = 0, set()
    while cursor != b"0":
        cursor, keys = client("scan", cursor, *options)
        found.update(keys)
    return found


COPY_BY_DUMP = """local payload = redis.call('dump', KEYS[1])
return payload and redis.pcall('restore', KEYS[2], 0, payload)"""
# Their replies depend on the time or have no order, or they may be refused here.
NOT_IN_SCRIPTS = {"ttl", "pttl", "expiretime", "pexpiretime", "flushall", "flushdb", "client"}
NOT_IN_SCRIPTS |= {"hgetall", "hkeys", "hvals", "hscan", "hrandfield"}


class AcrossDatabases(Commands):
    """Leaves out where rdmakv differs: a swap of 0, and a swap or flush within MULTI."""

    def key(self):
        return super().key()[: len(LONGEST_KEY)]

    def number(self):
        return self.pick([*[0, 1, 2, 15] * 12, 16, -1, 2**31, 2**63, *NOT_INTEGERS[:3]])

    def plain(self):
        makers = [
            lambda: ["select", self.number()],
            lambda: ["move", self.key(), self.number()],
            lambda: ["copy", self.key(), self.key(), "db", self.number()],
            lambda: ["copy", self.key(), self.key(), "DB", 1, "replace", "db", self.number()],
        ]
        if self.chance(0.02):
            return ["eval", COPY_BY_DUMP, 2, self.key(), self.key()]
        words = self.pick(makers)() if self.chance(0.25) else super().plain()
        if str(words[0]).lower() not in NOT_IN_SCRIPTS and self.chance(0.15):
            return ["eval", "return redis.pcall(unpack(ARGV))", 0, *words]
        return self.plain() if str(words[0]).startswith("flush") else words

    def group(self):
        if self.chance(0.02):
            return [[self.pick(["flushdb", "flushdb", "flushall"])]]
        if self.chance(0.005):
            # Where both are empty, Redis lets a WATCH stand.
            return [["unwatch"], ["swapdb", self.number() or 1, self.number() or 2]]
        group = super().group()
        # The other's exists, for Redis to drop expired keys, lacks this one.
        return [["exists", *KEYS, LONGEST_KEY], *group[1:]] if len(group) == 2 else group


@pytest.fixture
def redis_with_databases(folder):
    port, log = free_port(), folder / "redis.log"
    log.touch()
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", log]
    with subprocess.Popen(["redis-server", *flags], cwd=folder) as process:
        try:
            wait_until(lambda: "eady to accept" in log.read_text(), "Redis is ready")
            with Talk(port) as client:
                yield client
        finally:
            process.kill()


@pytest.mark.parametrize(("protocol", "storage"), [(2, {}), (3, DISK)], ids=["memory", "disk"])
def test_replies_match_across_databases(serve_resp, talk, redis_with_databases, protocol, storage):
    ours, theirs = talk(serve_resp(**storage)), redis_with_databases
    assert type(ours("hello", protocol)) is type(theirs("hello", protocol))
    commands = AcrossDatabases(f"{SEED} {protocol}")
    for _ in range(ROUNDS):
        batch = commands.batch()
        compare(batch, ours.pipeline(batch), theirs.pipeline(batch))
    for database in range(16):
        batch = [["select", database], ["keys", "*"], ["mget", *KEYS, LONGEST_KEY]]
        compare(batch, ours.pipeline(batch), theirs.pipeline(batch))


def test_a_lone_server_has_the_role_of_a_lone_redis(serve_resp, talk, redis_with_databases):
    ours, theirs = talk(serve_resp()), redis_with_databases
    for line in (
        "role,wait 0 0,wait 1 20,wait -1 0,wait x 0,wait 0 x,wait 0 -1,multi,wait 1 0,exec,"
        "latency latest,config get databases,swapdb 0 0,swapdb x 1,swapdb 1 x,swapdb 1 16"
    ).split(","):
        assert ours(*line.split()) == theirs(*line.split()), line


def test_native_clients_reach_a_database_by_its_name(serve_resp, select, connect, transport):
    server = serve_resp()
    native = connect(within(server.url(transport), "db7"))
    assert native.get("k") is None and list(listing(server.url("local"))) == ["default"]
    native.put("k", "native")
    seventh, first = select(server, 7), select(server, 0)
    assert (seventh("get", "k"), first("get", "k")) == (b"native", Null("$"))
    long = bytes(range(256)) * 1000
    assert seventh("set", "long", long) == first("set", "k", "first") == "OK"
    assert native.get("long") == seventh("get", "long") == long
    native.flush()
    assert (seventh("dbsize"), first("get", "k")) == (0, b"first")
    assert seventh("set", "k", "again") == "OK"
    connect(server.url(transport)).flush()
    assert (seventh("get", "k"), first("dbsize")) == (b"again", 0)


def test_each_has_its_own_figures(serve_resp, select):
    server = serve_resp(slowlog_us=0)
    client = select(server, 3)
    client.pipeline([("set", "a", 1), ("setex", "b", 100, 1), ("setex", "c", 100, 1)])
    client.pipeline([("persist", "c"), ("get", "a"), ("get", "x"), ("select", 0), ("get", "y")])
    client.pipeline([("set", "d", 1, "ex", 100), ("select", 3), ("move", "a", 4)])
    assert client("slowlog", "get", 1)[0][3] == [b"move", b"a", b"4"]
    assert keyspace(client) == {
        "db0": "keys=1,expires=1",
        "db3": "keys=2,expires=1",
        "db4": "keys=1,expires=0",
    }
    rows = listing(server.url("local"))
    assert {name: (row["keys"], row["hits"], row["misses"]) for name, row in rows.items()} == {
        "default": (1, 0, 1),
        "db3": (2, 1, 1),
        "db4": (1, 0, 0),
    }
    assert b" db=3 " in client("client", "info") and b" db=3 " in client("client", "list")
    assert client.pipeline([("reset",), ("dbsize",), ("flushall",)]) == ["RESET", 1, "OK"]
    assert keyspace(client) == {}


@WITH_AND_WITHOUT_DISK
def test_listings_keep_to_their_database(serve_resp, select, storage):
    server = serve_resp(**storage)
    keys = {n: {b"%d:%d" % (n, i) for i in range(300)} | {b"\xff\xff"} for n in (0, 1, 2, 15)}
    clients = {n: select(server, n) for n in keys}
    for n, client in clients.items():
        client.pipeline([("set", key, 1) for key in keys[n]] + [("hset", "hash", "f", n)])
    for n, client in clients.items():
        assert scan(client, "count", 50) == set(client("keys", "*")) == keys[n] | {b"hash"}
        assert scan(client, "type", "string") == keys[n]
        assert (scan(client, "type", "HASH"), scan(client, "type", "list")) == ({b"hash"}, set())
        assert scan(client, "match", b"\xff*") == {b"\xff\xff"}
        assert client("dbsize") == 302 and client("randomkey") in keys[n] | {b"hash"}
    empty = select(server, 3)
    replies = empty.pipeline([("dbsize",), ("scan", 0), ("keys", "*"), ("randomkey",)])
    assert replies == [0, [b"0", []], [], Null("$")]


@WITH_AND_WITHOUT_DISK
def test_a_key_keeps_its_type_and_ttl_wherever_it_goes(serve_resp, select, storage):
    client = select(serve_resp(**storage), 1)
    for value in (b"short", bytes(200_000)):
        client.pipeline([("flushall",), ("hset", "h", "f", value), ("expire", "h", 1000)])
        steps = [("rename", "h", "r"), ("copy", "r", "c", "db", 2), ("move", "r", 2), ("select", 2)]
        assert client.pipeline(steps) == ["OK", 1, 1, "OK"]
        for key in ("c", "r"):
            assert (client("type", key), client("hget", key, "f")) == ("hash", value)
            assert 0 < client("ttl", key) <= 1000
        assert client.pipeline([("select", 1), ("dbsize",)]) == ["OK", 0]


def test_no_key_reaches_into_another_database(serve_resp, select):
    server = serve_resp()
    first, other = select(server, 0), select(server, 1)
    assert other("mset", "k", "own", MARK, "marked") == "OK"
    stored = MARK + listing(server.url("local"))["db1"]["id"].to_bytes(4, "little") + b"k"
    assert first.pipeline([("get", stored), ("del", stored), ("move", stored, 2)]) == [
        Null("$"),
        0,
        0,
    ]
    assert first.transaction(("exists", stored), ("mget", stored)) == [0, [Null("$")]]
    for words in (("set", stored, 1), ("set", stored, bytes(100_000)), ("incr", stored)):
        assert "mark the keys of namespaces" in first(*words).text
    assert "mark the keys of namespaces" in other("move", MARK, 0).text
    assert other("mget", "k", MARK) == [b"own", b"marked"]
    for size in (0, 4085, 4097):
        assert other("set", b"k" * size, 1).text.endswith(f"4084 bytes, and this one has {size}")
    assert first("set", b"k" * 4096, 1) == "OK"
    assert "4084 bytes" in first("move", b"k" * 4096, 1).text and first("dbsize") == 1


def test_a_select_in_a_transaction_that_fails_has_no_effect(serve_resp, select):
    server = serve_resp()
    client, other = select(server, 1), select(server, 1)
    assert (client("watch", "k"), other("set", "k", 1)) == ("OK", "OK")
    assert client.transaction(("select", 2)) == Null("*")
    assert client.transaction(("select", 2), ("flushdb",)).text.startswith("EXECABORT")
    assert client.pipeline([("multi",), ("select", 2), ("discard",), ("get", "k")])[-1] == b"1"


@WITH_AND_WITHOUT_DISK
def test_a_flush_is_part_of_a_transaction_only_if_it_empties_the_server(
    serve_resp, select, storage
):
    server = serve_resp(**storage)
    ninth, first = select(server, 9), select(server, 0)
    assert ninth.transaction(("set", "a", 1), ("flushdb",), ("set", "b", 1)) == ["OK"] * 3
    elsewhere = first.transaction(("set", "a", 1), ("select", 9), ("flushdb",))
    for reply in (elsewhere, first.transaction(("flushdb",))):
        assert "cannot be part of a transaction" in reply.text
    assert (ninth("keys", "*"), first("keys", "*")) == ([b"b"], [])
    assert first.transaction(("flushall",), ("set", "c", 1)) == ["OK", "OK"]
    assert (ninth("dbsize"), first.transaction(("flushdb",))) == (0, ["OK"])


@WITH_AND_WITHOUT_DISK
def test_flushall_spares_other_namespaces(serve_resp, select, connect, storage):
    server = serve_resp(**storage)
    create(server.url("local"), other="1M", db2="1M")
    other = connect(within(server.url("local"), "other"))
    other.fill("k", 10, 10)
    clients = [select(server, n) for n in range(16)]
    for client in clients:
        assert client("set", "k", 1) == "OK"
    assert clients[5]("flushall") == "OK"
    assert [client("exists", "k") for client in clients] == [0] * 16
    assert other.hits("k", 10, 10) == 10


def test_what_is_written_after_a_flush_or_a_swap_stays(serve_resp, select, connect):
    """The flush walks all of the index, for long after it has found the database's last key."""
    server = serve_resp(memory="64M")
    connect(server.url("local")).fill("k", 300_000, 1)
    one, two = select(server, 1), select(server, 2)
    writes = [("set", i, 1) for i in range(200)]

    def size_at_rest(client):
        wait_until(lambda: not server.stat("prefix_deletions"), "no deletion is running")
        return client("dbsize")

    for key in "abcd":
        assert {*one.pipeline([("flushdb",), ("set", key, 1), ("flushdb",), *writes])} == {"OK"}
        assert size_at_rest(one) == len(writes)
    one.send(encode("flushdb"))
    wait_until(lambda: two.pipeline([("select", 1), ("dbsize",)])[1] < len(writes), "it has begun")
    assert {*two.pipeline([("swapdb", 1, 2), ("select", 2), *writes])} == {"OK"}
    assert (one.read(), size_at_rest(two)) == ("OK", len(writes))


@pytest.mark.parametrize("end", ["stop", "kill"])
@pytest.mark.parametrize(("kept", "flushed"), [(0, 4), (4, 0), (15, 1)])
def test_after_a_restart_a_flush_spares_keys_on_disk(serve_resp, select, end, kept, flushed):
    server = serve_resp(**DISK)
    assert select(server, kept)("set", b"\xff\xff", 1) == "OK"
    getattr(server, end)()
    server.start()
    assert select(server, flushed)("flushdb") == "OK"
    assert select(server, kept)("get", b"\xff\xff") == b"1"


def test_a_swap_lasts_and_is_seen_by_every_client(serve_resp, select, connect):
    server = serve_resp(**DISK)
    one, two, watcher, bystander = (select(server, n) for n in (1, 2, 1, 3))
    native = connect(within(server.url("local"), "db1"))
    assert one("set", "k", "one") == two("set", "k", "two") == "OK"
    assert native.get("k") == b"one"
    assert watcher("watch", "k") == bystander("watch", "k") == "OK"
    assert two.pipeline([("multi",), ("append", "k", "+")]) == ["OK", "QUEUED"]
    assert one.pipeline([("swapdb", 1, 2), ("get", "k")]) == ["OK", b"two"]
    assert (native.get("k"), two("exec"), two("get", "k")) == (b"two", [4], b"one+")
    assert (watcher.transaction(("ping",)), bystander.transaction(("ping",))) == (
        Null("*"),
        ["PONG"],
    )
    assert "default namespace" in one("swapdb", 0, 1).text
    server.kill()
    server.start()
    assert select(server, 1)("get", "k") == b"two"


@WITH_AND_WITHOUT_DISK
def test_no_write_straddles_a_swap(serve_resp, select, storage):
    """A swap in mid-transaction would put both increments in one namespace."""
    server = serve_resp(threads=2, **storage)
    done = threading.Event()

    def count(client):
        times = 0
        while not done.is_set() or not times:
            one, _, two, _ = client.transaction(
                ("incr", "n"), ("select", 2), ("incr", "n"), ("select", 1)
            )
            assert one == two
            times += 1
        return times

    def swap(client):
        return {client("swapdb", 1, 2) for _ in range(15)}

    assert select(server, 1)("set", "side", "first") == "OK"
    with ThreadPoolExecutor() as pool:
        counters = [pool.submit(count, select(server, 1)) for _ in range(2)]
        try:
            assert list(pool.map(swap, [select(server, 0) for _ in range(3)])) == [{"OK"}] * 3
        finally:
            done.set()
        total = sum(counter.result() for counter in counters)
    assert select(server, 2)("mget", "n", "side") == [b"%d" % total, b"first"]


def test_a_client_that_does_not_read_holds_up_no_swap(serve_resp, select):
    server = serve_resp(**DISK, memory="64M")
    value = bytes(20 << 20)
    assert select(server, 1)("set", "long", value) == "OK"
    server.stop()
    server.options["memory"] = "16M"
    server.start()
    slow = select(server, 1)
    slow.send(encode("get", "long"))
    assert slow.file.peek(1)
    assert select(server, 0)("swapdb", 1, 2) == "OK"
    assert slow.read() == value


def test_a_long_value_that_a_swap_overtakes_is_refused(serve_resp, select):
    server = serve_resp()
    slow, other = select(server, 1), select(server, 2)
    request = encode("set", "k", bytes(400_000))
    slow.send(request[:300_000])
    wait_until(lambda: server.stat("upload_bytes"), "the value is arriving")
    assert other("swapdb", 1, 2) == "OK"
    slow.send(request[300_000:])
    assert slow.read().text.startswith("TRYAGAIN ")
    assert slow("dbsize") == other("dbsize") == 0


@WITH_AND_WITHOUT_DISK
def test_an_operator_changes_a_database_under_its_clients(serve_resp, select, connect, storage):
    server = serve_resp(**storage)
    url, client = server.url("local"), select(server, 5)
    native = connect(within(url, "db5"))
    assert client("set", "k", "old") == "OK" and native.get("k") == b"old"
    change(url, "drop", "db5")
    assert (client("get", "k"), native.get("k")) == (Null("$"), None)
    assert client("set", "k", "new") == "OK"
    create(url, db5="2M", staged="1M")
    assert "exists already" in change(url, "create", "db5", "--memory", "1M", status=1)
    assert (client("get", "k"), listing(url)["db5"]["memory_bytes"]) == (b"new", 2 << 20)
    assert kvctl(within(url, "staged"), "put", "k", "staged").returncode == 0
    change(url, "swap", "db5", "staged")
    assert client("get", "k") == native.get("k") == b"staged"
    assert connect(within(url, "staged")).get("k") == b"new"


def test_databases_share_the_default_namespaces_memory(serve_resp, connect):
    url = serve_resp(memory="32M").url("local")
    create(url, promised="8M")
    promised, first, third = (connect(within(url, name)) for name in ("promised", "default", "db3"))
    promised.fill("k", 6000, 1000)
    first.fill("k", 3000, 1000)
    third.fill("k", 15_000, 1000)
    assert third.hits("k", 15_000, 1000) == 15_000
    third.fill("flood", 40_000, 1000)
    assert listing(url)["db3"]["evictions"] > 0
    assert (promised.hits("k", 6000, 1000), first.hits("k", 3000, 1000)) == (6000, 3000)


def test_where_nothing_is_evicted_they_share_its_limit(serve_resp, select):
    server = serve_resp(memory="16M", when_full="refuse")
    create(server.url("local"), db2="12M")
    first, third, roomy = (select(server, n) for n in (0, 3, 2))
    value = bytes(10_000)
    assert {*first.pipeline([("set", i, value) for i in range(300)])} == {"OK"}
    replies = third.pipeline([("set", i, value) for i in range(300)])
    assert 80 < replies.count("OK") < 130 and replies[-1].text.startswith("OOM ")
    assert roomy("set", "k", value) == "OK" and roomy("move", "k", 3).text.startswith("OOM ")
    assert first("move", 299, 3) == 1


def test_a_reader_selects_but_changes_nothing(serve_resp, talk, folder):
    secrets = {"secret_file": b"w" * 32, "read_only_secret_file": b"r" * 32}
    for name, secret in secrets.items():
        (folder / name).touch(0o600)
        (folder / name).write_bytes(secret)
    reader = talk(serve_resp(**{name: folder / name for name in secrets}))
    assert reader("select", 1).text.startswith("NOAUTH")
    assert reader.pipeline([("auth", b"r" * 32), ("select", 1), ("dbsize",)]) == ["OK", "OK", 0]
    for line in ("move k 2", "copy k k db 2", "swapdb 1 2", "flushdb"):
        assert reader(*line.split()).text.startswith("NOPERM")


@WITH_AND_WITHOUT_DISK
def test_a_take_over_keeps_each_clients_database(serve_resp, select, storage):
    server = serve_resp(**storage)
    plain, queuer = select(server, 6), select(server, 6)
    assert plain("set", "k", 1, "ex", 1000) == "OK"
    queuer.pipeline([("multi",), ("incr", "k"), ("select", 7), ("incr", "k")])
    take_over(server)
    assert (queuer("exec"), queuer("get", "k")) == ([2, "OK", 1], b"1")
    assert select(server, 0)("flushdb") == "OK" and plain("get", "k") == b"2"
    assert keyspace(plain) == {"db6": "keys=1,expires=1", "db7": "keys=1,expires=0"}


def test_a_cluster_of_several_shards_has_them_too(make_cluster, select, folder):
    cluster = make_cluster(0, create=False)
    for port in (free_port(), free_port()):
        cluster.add_member(resp_port=port).resp_port = port
    low, high = (select(member, 4) for member in cluster.create().members)
    assert low("set", "bar", 1) == "OK" and low("get", "foo").text.startswith("MOVED 12182 ")
    assert "cluster mode" in low("swapdb", 1, 2).text
    cluster.ctl("rebalance", "--slots", 5061, "--to", 2)
    assert select(cluster.members[1], 0)("flushdb") == "OK" and high("move", "bar", 5) == 1
    url = cluster.url()
    assert kvctl(url, "cluster", "backup", folder / "backup").returncode == 0
    assert high("flushall") == "OK" and select(cluster.members[1], 5)("dbsize") == 0
    assert kvctl(url, "cluster", "restore", folder / "backup").returncode == 0
    change(url, "swap", "db4", "db5")
    assert high("get", "bar") == b"1"


def test_the_types_that_are_left_out_say_why(serve_resp, talk):
    client = talk(serve_resp())
    for name, what in (
        ("LPUSH", "lists"),
        ("sadd", "sets"),
        ("zunionstore", "sorted sets"),
        ("xadd", "streams"),
        ("subscribe", "pub/sub"),
    ):
        text = client(name, "k", 1).text
        assert text.startswith(f"ERR unknown command '{name}': rdmakv has no {what}. ")
        assert "no queue" in text
    assert client("lpus") == Error("ERR unknown command 'lpus', with args beginning with: ")


def test_a_script_is_told_why_there_are_no_lists(serve_resp, talk):
    say = talk(serve_resp())
    assert say("eval", "return redis.pcall('lpush', 'k', 1)", 0) == say("lpush", "k", 1)


def test_a_restore_makes_room_for_a_namespace_that_was_a_database(serve_resp, talk, folder):
    source, target = serve_resp(), serve_resp(when_full="refuse", memory="32M")
    say = talk(source)
    say.pipeline([("select", 9), *[("set", i, "v" * 60_000) for i in range(100)]])
    for url, *words in (
        (source.url("tcp"), "namespace", "create", "swapped", "--memory", "4M"),
        (source.url("tcp"), "namespace", "swap", "swapped", "db9"),
        (source.url("tcp"), "cluster", "backup", folder / "backup"),
        (target.url("tcp"), "cluster", "restore", folder / "backup"),
    ):
        done = kvctl(url, *words)
        assert done.returncode == 0, done.stderr
    assert target.stat("keys") == 100
