"""kvctl import from a running Redis. $RKV_IMPORT_KEYS and $RKV_SEED set the test under writes."""

import os
import pty
import random
import select
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from rdb_sample import HELD, SETTINGS, put_all
from sources import Follower, Relay, contents, differences
from talk import Error, Talk

from harness import PATIENCE_S, free_port, kvctl, program, wait_until
from harness.process import ROOT

KEYS = int(os.environ.get("RKV_IMPORT_KEYS", "12000"))
SEED = int(os.environ.get("RKV_SEED", "1"))
WRITES_MAX = 30 * KEYS
DATABASES = (0, 3, 15)

FILL = """
for i = tonumber(ARGV[1]), tonumber(ARGV[2]) - 1 do
    redis.call('select', i % 10 == 9 and 3 or 0)
    local key = 'key' .. i
    if i % 4 == 0 then
        for f = 0, i % 5000 == 0 and 3000 or i % 7 do redis.call('hset', key, 'f' .. f, i + f) end
    else
        redis.call('set', key, i % 4 == 1 and i or string.rep(key, i % 5003 == 0 and 20000 or 3))
    end
    if i % 3 == 0 then redis.call('expire', key, 10000 + i % 50 * 1000) end
end"""


@pytest.fixture
def follow(request, folder, cleanup):
    def follow(*words, url=None):
        follower = Follower(folder, url or request.getfixturevalue("target").url, *words)
        cleanup.callback(lambda: print(follower.log))
        cleanup.callback(follower.kill)
        return follower

    return follow


def fill(source, keys):
    for first in range(0, keys, 10_000):
        assert not source.talk("eval", FILL, 0, first, min(first + 10_000, keys))


def add_the_guides_user(source, password):
    lines = (ROOT / "docs/reference/import.md").read_text().splitlines()
    command = next(line for line in lines if line.startswith("ACL SETUSER"))
    assert source.talk(*command.replace("PASSWORD", password).split()) == "OK"


def assert_equal(target, source, databases=DATABASES):
    assert not differences(contents(target.talk, databases), contents(source.talk, databases))


def wait_for_value(target, key, value):
    wait_until(lambda: (target.talk("get", key) or None) == value, f"{key} is {value}")


def random_write(chance):
    key, other = (f"key{chance.randrange(KEYS + KEYS // 10)}" for _ in range(2))
    number, ttl = chance.randrange(10**6), 10_000 + chance.randrange(50) * 1000
    return chance.choice(
        [
            ("set", key, number),
            ("set", key, number, "ex", ttl),
            ("set", f"brief{number % 500}", number, "px", 50),
            ("incr", key),
            ("append", key, "x"),
            ("hset", key, f"f{number % 9}", number),
            ("hdel", key, f"f{number % 3}"),
            ("del", key),
            ("expire", key, ttl),
            ("persist", key),
            ("rename", key, other),
            ("copy", key, other, "replace"),
            ("move", key, chance.choice(DATABASES)),
            ("select", chance.choice((0, 0, 0, 3))),
        ]
    )


@contextmanager
def writing(source):
    """Yields a list whose length is the number of pipelines so far."""
    stop, rounds, chance = threading.Event(), [], random.Random(SEED)

    def write():
        with Talk(source.port) as talk:
            while len(rounds) * 100 < WRITES_MAX and not stop.wait(0.002):
                talk.pipeline([random_write(chance) for _ in range(100)])
                rounds.append(None)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        wait_until(lambda: rounds, "writes have begun")
        yield rounds
    finally:
        stop.set()
        writer.join()


def test_mixed_keys_under_writes_end_equal(target_for, real_redis, follow):
    source = real_redis()
    target = target_for(durability="async", memory=f"{32 + KEYS // 2000}M")
    fill(source, KEYS)
    with writing(source) as rounds:
        follower = follow(source.url, url=target.url)
        follower.wait_for("caught up", timeout_s=PATIENCE_S + KEYS / 1000)
        during_the_copy = len(rounds)
        later = min(during_the_copy + 30, WRITES_MAX // 100)
        wait_until(lambda: len(rounds) >= later, "more has been written")
    follower.switch()
    for talk in (source.talk, target.talk):
        for database in DATABASES:
            talk("select", database)
            wait_until(lambda talk=talk: not talk("keys", "brief*"), "the brief keys have expired")
    ours, theirs = contents(target.talk, DATABASES), contents(source.talk, DATABASES)
    assert not differences(ours, theirs), f"seed {SEED}"
    assert len(theirs) > KEYS // 2 and "\nupdated " in follower.log
    print(f"{len(theirs)} keys agree, after {100 * len(rounds)} writes")


def test_one_copy_keeps_everything_and_changes_nothing_in_the_source(target, real_redis):
    source = real_redis(**SETTINGS)
    put_all(source.talk, HELD)
    changes = source.talk.info("rdb_changes_since_last_save")
    source.talk("config", "resetstat")
    target.talk("set", "own", "stays")
    assert target.imports(source.url) == {"imported": len(HELD)}
    assert not differences(contents(target.talk, DATABASES), HELD | {(0, b"own"): (b"stays", -1)})
    assert source.talk.info("rdb_changes_since_last_save") == changes
    stats = source.talk("info", "all").decode()
    assert not any(part in stats for part in ("config|get", "config|set", "errorstat_"))

    source.talk("select", 15)
    source.talk("flushdb")
    assert target.imports(source.url, "--delete") == {"imported": len(HELD) - 1, "deleted": 2}
    assert_equal(target, source)


def test_the_address_may_choose_a_database(target, real_redis):
    source = real_redis()
    put_all(source.talk, HELD)
    assert target.imports(source.url + "/3") == {"imported": 1}
    assert f"which are left out: {len(HELD) - 1}" in target.said
    assert contents(target.talk, DATABASES) == {(3, b"expiring"): HELD[3, b"expiring"]}
    assert "different databases" in target.refuses(source.url + "/3", "--db", 0)


def test_other_types_stop_it_before_it_writes(target, real_redis):
    source = real_redis()
    source.talk.pipeline([("rpush", f"list{i}", "a") for i in range(12)])
    source.talk.pipeline([("set", "fine", 1), ("set", "", 1), ("xadd", "events", "*", "a", 1)])
    said = target.refuses(source.url)
    for part in ("a list: 12", "and 2 more", "a stream: 1\n    db 0  events", "an empty key: 1"):
        assert part in said
    assert "Nothing was imported" in said and not contents(target.talk)
    assert target.imports(source.url, "--skip-unsupported") == {"imported": 1, "skipped": 14}


def test_a_key_that_becomes_a_list_while_it_is_followed(target, real_redis, follow):
    source = real_redis()
    for words in ((), ("--skip-unsupported",)):
        source.talk("set", "key", "value")
        follower = follow(source.url, *words)
        follower.wait_for("caught up")
        source.talk.transaction(("del", "key"), ("rpush", "key", "a"))
        if words:
            wait_for_value(target, "key", None)
            source.talk("rpush", "key", "b")
            follower.switch()
            assert "skipped 1\n" in follower.log
        else:
            assert follower.wait() == 2
            assert "a list: 1\n    db 0  key" in follower.log


@pytest.mark.parametrize("managed", [False, True], ids=["notices", "passes"])
def test_flushes_and_swaps_are_followed(target, real_redis, follow, managed):
    """The managed one is like a service that hides its administration."""
    source = real_redis()
    url = source.url
    if managed:
        rights = "-@all +@read +@transaction +info +select -memory"
        assert source.talk("acl", "setuser", "mover", "on", ">pw", "~*", *rights.split()) == "OK"
        url = url.replace("//", "//mover:pw@")
    fill(source, 300)
    follower = follow(url)
    follower.wait_for("caught up")
    assert ("again and again" in follower.log) == managed
    source.talk.pipeline([("flushdb",), ("set", "after", "the flush")])
    wait_for_value(target, "key1", None)
    source.talk("swapdb", 3, 15)
    follower.switch()
    assert len(contents(target.talk, DATABASES)) == 31
    assert_equal(target, source)


def test_a_terminal_shows_progress_and_the_lag(target, real_redis):
    source, (ours, theirs) = real_redis(), pty.openpty()
    fill(source, 300)
    command = [program("kvctl"), "-s", target.url, "import", source.url, "--follow"]
    with open(ours, "rb", 0) as screen, subprocess.Popen(command, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        try:
            while b" ms, no write for " not in shown:
                assert select.select([screen], [], [], PATIENCE_S)[0], shown
                shown += screen.read(4096)
        finally:
            process.kill()
    assert b" of 300 keys" in shown and b"following: lag " in shown


def test_it_is_not_safe_to_switch_while_writes_go_on(real_redis, follow):
    source = real_redis()

    def stop_under_writes():
        with writing(source):
            follower = follow(source.url, "--delete")
            follower.wait_for("caught up")
            return follower.stop() == 1 and "not safe to switch" in follower.log

    # A loaded machine may hold the writer up for the whole second that kvctl listens.
    assert any(stop_under_writes() for _ in range(5))


def test_after_a_break_it_deletes_only_if_asked(target, real_redis, follow):
    source = real_redis()
    fill(source, 300)
    follower = follow(source.url)
    follower.wait_for("caught up")
    follower.kill()
    source.talk.pipeline([("del", "key1"), ("set", "key2", "new")])

    said = target.refuses(source.url, "--follow")
    assert "only in rdmakv: 1\n    db 0  key1" in said and "--delete" in said
    assert target.talk("get", "key1") == b"1"
    follower = follow(source.url, "--delete")
    follower.wait_for("caught up")
    follower.switch()
    assert_equal(target, source)


def test_lost_connections_are_made_up_for(target, real_redis, follow):
    source = real_redis()
    fill(source, 300)
    follower = follow(source.url)
    follower.wait_for("caught up")
    source.talk.pipeline([("client", "kill", "type", "pubsub"), ("del", "key1"), ("incr", "key5")])
    follower.wait_for("caught up", 2)
    assert_equal(target, source)
    target.restart()
    wait_for_value(target, "key5", b"6")
    follower.switch()
    assert_equal(target, source)


@pytest.mark.parametrize("loss", ["restart", "demotion", "restart of its primary"])
def test_a_source_that_loses_its_keys_does_not_empty_the_copy(target, real_redis, follow, loss):
    source, other = (real_redis(repl_diskless_sync_delay=0) for _ in range(2))
    if loss == "restart of its primary":
        other.talk("set", "precious", 1)
        source.talk("replicaof", "127.0.0.1", other.port)
        wait_until(lambda: source.talk.info("master_link_status") == "up", "it has synced")
    else:
        source.talk("set", "precious", 1)
    follower = follow(source.url, "--delete")
    follower.wait_for("caught up")
    if loss == "demotion":
        source.talk("replicaof", "127.0.0.1", other.port)
    else:
        restarting = source if loss == "restart" else other
        restarting.kill()
        (restarting.folder / "dump.rdb").unlink(missing_ok=True)
        restarting.start()
    assert follower.wait() == 2
    assert "may have lost keys" in follower.log
    assert target.talk("get", "precious") == b"1"


def test_a_replica_cannot_vouch_for_a_switch(target, real_redis, follow):
    primary, replica = real_redis(repl_diskless_sync_delay=0), real_redis()
    replica.talk("replicaof", "127.0.0.1", primary.port)
    wait_until(lambda: replica.talk.info("master_link_status") == "up", "it has synced")
    follower = follow(replica.url)
    follower.wait_for("caught up")
    primary.talk("set", "key", "value")
    wait_for_value(target, "key", b"value")
    assert follower.stop() == 0
    assert "copied up to its offset" in follower.log and "safe to switch" not in follower.log


@pytest.mark.parametrize("upset", ["swapped", "restarted"])
def test_a_plain_import_fails_if_its_source_is_upset_part_way(target, real_redis, upset):
    source = real_redis()
    fill(source, 300)
    relay = Relay(source.port, b"MULTI")
    with relay, ThreadPoolExecutor(1) as pool:
        said = pool.submit(target.refuses, f"redis://127.0.0.1:{relay.port}")
        assert relay.holding.wait(PATIENCE_S)
        if upset == "swapped":
            source.talk("swapdb", 0, 3)
        else:
            source.kill()
            source.start()
        relay.released.set()
        assert upset in said.result()


def test_ttls_are_exact_to_within_the_time_that_it_takes(target, real_redis):
    source = real_redis()
    source.talk("set", "key", "value", "px", 5_000_000)
    for origin in (source.url, source.save()):
        target.talk("del", "key")
        began = time.monotonic()
        theirs = source.talk("pttl", "key")
        target.imports(origin)
        ours = target.talk("pttl", "key")
        assert abs(theirs - ours) <= 1000 * (time.monotonic() - began) + 5


def test_rdmakv_is_no_source(target):
    assert "is rdmakv" in target.refuses(f"redis://127.0.0.1:{target.resp_port}", "--delete")


def test_stopping_while_the_source_is_down_is_an_error(real_redis, follow):
    source = real_redis()
    follower = follow(source.url)
    follower.wait_for("caught up")
    source.kill()
    follower.wait_for("starting over")
    assert follower.stop() == 2
    assert "the copy is incomplete" in follower.log


def test_passwords_are_taken_and_never_shown(target, real_redis, follow, folder, monkeypatch):
    source, password = real_redis(), "s3cret@/:pw"
    source.talk("set", "key", "value")
    add_the_guides_user(source, password)
    source.talk("config", "set", "requirepass", password)
    place = f"127.0.0.1:{source.port}"
    (folder / "password").write_text(password + "\n")
    (folder / "password").chmod(0o600)
    from_file = ("--source-password-file", folder / "password")

    assert target.imports(f"redis://:{password}@{place}")
    assert target.imports(f"valkey://mover:s3cret%40%2f%3Apw@{place}/0")
    assert target.imports(f"redis://mover:@{place}", *from_file)
    assert "needs a password" in target.refuses(source.url)
    for wrong, cause in {
        f"redis://:s3cret-not@{place}": "refused the user or the password",
        f"redis://nobody:s3cret@{place}": "refused the user or the password",
        f"reddis://:s3cret@{place}": "unknown scheme",
        f"redis://{place}?password=s3cret": "as a parameter",
        f"redis://{place}?password=a@s3cret": "as a parameter",
        f"redis://:s3cret@{place}/zero": "number of a database",
        "redis://:s3cret@127.0.0.1:99999": "no valid port",
        "redis://mover:s3cret": "no valid port",
        f"mover:s3cret@{place}": "begins with redis://",
        f"redis://:s3cret@127.0.0.1:{free_port()}": "Connection refused",
    }.items():
        said = target.refuses(wrong)
        assert cause in said and "s3cret" not in said

    for misplaced in (
        kvctl(f"redis://:s3cret@{place}", "import", "-"),
        target.kvctl(f"redis://:s3cret@{place}"),
    ):
        assert b"after" in misplaced.stderr and b"s3cret" not in misplaced.stderr

    follower = follow(f"redis://mover:{password}@{place}")
    follower.wait_for("caught up")
    assert b"s3cret" not in Path(f"/proc/{follower.process.pid}/cmdline").read_bytes()
    assert "again and again" not in follower.log
    monkeypatch.setenv("REDISCLI_AUTH", password)
    assert target.imports(source.url)


def test_tls(target, real_redis, follow, authority):
    own, client, port = authority.issue("redis"), authority.issue("client"), free_port()
    source = real_redis(tls_port=port, tls_ca_cert_file=authority.cert, **own.options)
    put_all(source.talk, HELD)
    url = f"rediss://127.0.0.1:{port}"
    trust = ("--source-tls-ca-file", authority.cert)
    identity = ("--source-tls-cert-file", client.cert, "--source-tls-key-file", client.key)
    assert "certificate" in target.refuses(url, *identity)
    other_name = ("--source-tls-server-name", "other.test")
    assert "other.test" in target.refuses(url, *trust, *identity, *other_name)
    assert "write rediss://" in target.refuses(url.replace("rediss", "redis"))
    assert "rediss://" in target.refuses(source.url, *trust)

    follower = follow(url, *trust, *identity)
    follower.wait_for("caught up")
    source.talk("set", "later", random.Random(1).randbytes(1 << 20))
    follower.switch()
    assert_equal(target, source)


def test_the_target_may_be_a_cluster(real_redis, make_cluster, follow):
    source, url = real_redis(), make_cluster(shards=2).url("tcp")
    fill(source, 300)
    follower = follow(source.url, url=url)
    follower.wait_for("caught up")
    source.talk.pipeline([("flushdb",), *(("hset", f"new{i}", "field", i) for i in range(20))])
    follower.switch()
    assert set(kvctl(url, "keys").stdout.split()) == {b"new%d" % i for i in range(20)}
    assert kvctl(url, "get-hash", "new7").stdout == b"field 7\n"
    assert len(kvctl(url + "?namespace=db3", "keys").stdout.split()) == 30


def make_cluster_of(real_redis):
    bus_ports = [free_port() for _ in range(3)]
    nodes = [real_redis(cluster_enabled="yes", cluster_port=port) for port in bus_ports]
    for i, node in enumerate(nodes):
        node.talk("cluster", "set-config-epoch", i + 1)
        node.talk("cluster", "addslotsrange", i * 6000, min(i * 6000 + 5999, 16383))
    for node in nodes:
        for other, bus_port in zip(nodes, bus_ports, strict=True):
            if other is not node:
                node.talk("cluster", "meet", "127.0.0.1", other.port, bus_port)
    wait_until(
        lambda: all(b"cluster_state:ok" in node.talk("cluster", "info") for node in nodes),
        "the cluster has formed",
    )
    return nodes


def test_a_cluster_is_followed_while_a_slot_moves(target, real_redis, follow):
    nodes = make_cluster_of(real_redis)

    def everywhere(commands):
        for node in nodes:
            node.talk.pipeline(commands)  # each refuses the others' keys

    def held():
        return {key: value for node in nodes for key, value in contents(node.talk).items()}

    everywhere([("set", f"key{i}", i, "ex", 10_000 + i * 1000) for i in range(300)])
    everywhere([("hset", f"{{b}}{i}", "field", i) for i in range(20)])
    assert target.imports(nodes[1].url) == {"imported": 320}
    assert not differences(contents(target.talk), held())

    for node in nodes:
        add_the_guides_user(node, "pw")
    follower = follow(nodes[2].url.replace("//", "//mover:pw@"))
    follower.wait_for("caught up")
    giver, taker, slot = nodes[0], nodes[1], nodes[0].talk("cluster", "keyslot", "b")
    giver_id, taker_id = giver.talk("cluster", "myid"), taker.talk("cluster", "myid")
    assert taker.talk("cluster", "setslot", slot, "importing", giver_id) == "OK"
    assert giver.talk("cluster", "setslot", slot, "migrating", taker_id) == "OK"
    keys = giver.talk("cluster", "getkeysinslot", slot, 100)
    assert giver.talk("migrate", "127.0.0.1", taker.port, "", 0, 100_000, "keys", *keys) == "OK"
    follower.wait_for("starting over")
    assert "moving slots" in target.refuses(giver.url)
    assert target.talk("exists", *keys) == len(keys)
    for node in (taker, giver, nodes[2]):
        assert node.talk("cluster", "setslot", slot, "node", taker_id) == "OK"
    everywhere([("del", "key1"), ("del", "{b}1"), ("hset", "{b}2", "more", 1), ("incr", "key2")])
    follower.wait_for("caught up", 2)
    follower.switch()
    assert len(held()) == 318
    assert not differences(contents(target.talk), held())


@pytest.mark.campaign
def test_hash_fields_with_ttls_are_not_lost_in_silence(target, real_redis, follow):
    """It needs a newer source than Debian's, which the campaign provides."""
    source = real_redis()
    source.talk.pipeline([("hset", key, "a", 1, "b", 2) for key in ("plain", "timed", "later")])
    assert not isinstance(source.talk("hexpire", "timed", 9999, "fields", 1, "b"), Error)
    assert "their own TTLs: 1\n    db 0  timed" in target.refuses(source.url)
    source.talk("hpersist", "timed", "fields", 1, "b")
    follower = follow(source.url)
    follower.wait_for("caught up")
    assert_equal(target, source)
    source.talk("hexpire", "later", 9999, "fields", 1, "a")
    assert follower.wait() == 2
    assert "their own TTLs: 1\n    db 0  later" in follower.log
