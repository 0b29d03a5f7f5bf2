"""Transactions under other clients, a crash and a full arena."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from talk import Error, Null

from harness import wait_until

ACCOUNTS = [f"account{i}" for i in range(8)]
DISK = {"log_size": "4M"}


def options_for(durability):
    return {"durability": durability, **({} if durability == "none" else DISK)}


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [running.result() for running in [pool.submit(job) for job in jobs]]


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_no_client_sees_half_a_transfer(serve_resp, talk, durability):
    server = serve_resp(**options_for(durability))
    talk(server)("mset", *[word for account in ACCOUNTS for word in (account, 0)])

    def transfer():
        client = talk(server)
        for _ in range(15):
            batch = []
            for _ in range(40):
                payer, payee = random.sample(ACCOUNTS, 2)
                batch += [["multi"], ["decrby", payer, 7], ["incrby", payee, 7], ["incr", "n"]]
                batch += [["exec"], ["incr", "n"], ["mget", *ACCOUNTS]]
            for balances in client.pipeline(batch)[6::7]:
                assert sum(map(int, balances)) == 0

    together(*[transfer] * 4)
    assert talk(server)("get", "n") == b"%d" % (4 * 15 * 40 * 2)


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_watch_loses_no_update(serve_resp, talk, durability):
    server = serve_resp(**options_for(durability))

    def count():
        client, done = talk(server), 0
        while done < 25:
            _, value = client.pipeline([("watch", "n"), ("get", "n")])
            done += client.transaction(("set", "n", int(value or 0) + 1)) == ["OK"]

    together(*[count] * 4)
    assert talk(server)("get", "n") == b"100"


@pytest.mark.parametrize(
    "meanwhile",
    [
        [("set", "absent", 1), ("del", "absent")],
        [("set", "absent", 1), ("flushall",), ("set", "present", 1)],
        [("set", "present", 1)],
        [("flushall",)],
    ],
)
def test_watch_notices_a_change_that_was_undone(serve_resp, talk, meanwhile):
    server = serve_resp()
    watcher, other = talk(server), talk(server)
    watcher.pipeline([("set", "present", 1), ("watch", "absent", "present")])
    other.pipeline(meanwhile)
    assert watcher.transaction(("set", "result", 1)) == Null("*")
    assert watcher("exists", "result") == 0


def test_watch_notices_expiry_and_native_writes(serve_resp, talk, connect):
    server = serve_resp()
    client = talk(server)

    def watch_a_brief_key():
        commands = [("unwatch",), ("set", "k", 1, "px", 100), ("watch", "k"), ("exists", "k")]
        return client.pipeline(commands)[-1]

    wait_until(watch_a_brief_key, "it is watched while it lives")
    wait_until(lambda: not client("exists", "k"), "it expires")
    assert client.transaction(("ping",)) == Null("*")
    client("watch", "k")
    connect(server.url("local")).put("k", "native")
    assert client.transaction(("ping",)) == Null("*")


def test_a_slow_transaction_is_not_starved_by_a_hot_key(serve_resp, talk):
    """A long value goes to the disk between its snapshot and its commit, so it always conflicts."""
    server = serve_resp(**options_for("async"))
    slow, finished = talk(server), []

    def hammer():
        client, count = talk(server), 0
        while not finished:
            count += len(client.pipeline([("incr", "hot")] * 500))
        return count

    def append():
        try:
            wait_until(lambda: slow("exists", "hot"), "the key is hot")
            for i in range(1, 6):
                reply = slow.transaction(("incr", "hot"), ("append", "long", bytes(200_000)))
                assert reply[1] == i * 200_000
        finally:
            finished.append(True)

    first, second, _ = together(hammer, hammer, append)
    assert int(slow("get", "hot")) == first + second + 5


@pytest.mark.parametrize("durability", ["async", "sync"])
def test_long_values_stay_whole_while_they_are_moved_and_evicted(serve_resp, talk, durability):
    server = serve_resp(memory="6M", **options_for(durability))
    keys = [f"key{i}" for i in range(24)]
    talk(server).pipeline([("set", key, bytes([i]) * 250_000) for i, key in enumerate(keys)])

    def swap():
        client = talk(server)
        for _ in range(15):
            a, b, c = random.sample(keys, 3)
            moves = [("rename", a, "spare"), ("rename", b, a), ("rename", "spare", b)]
            *done, value = client.transaction(*moves, ("expire", c, 10_000), ("get", a))
            assert (done, value) == (["OK", "OK", "OK", 1], value[:1] * 250_000)

    together(*[swap] * 4)
    values = talk(server).pipeline([("get", key) for key in keys])
    assert sorted(values) == [bytes([i]) * 250_000 for i in range(len(keys))]
    assert server.stat("disk_loads") > 0
    wait_until(lambda: server.stat("upload_bytes") == 0, "no upload is left behind")


@pytest.mark.parametrize("durability", ["async", "sync"])
def test_a_crash_leaves_all_of_a_transaction_or_none(serve_resp, talk, durability):
    server = serve_resp(**options_for(durability))
    keys, stamps = [f"key{i}" for i in range(40)], itertools.count(1)
    for _ in range(3):
        client, acknowledged = talk(server), []

        def write(client=client, acknowledged=acknowledged):
            try:
                while True:
                    batch = []
                    for stamp in itertools.islice(stamps, 10):
                        pairs = [word for key in keys for word in (key, b"%500d" % stamp)]
                        flush = [("flushall",)] if stamp % 20 == 5 else []
                        batch += [("multi",), *flush, ("mset", *pairs[:40]), ("mset", *pairs[40:])]
                        batch += [("exec",)]
                    assert client.pipeline(batch)[-1] == ["OK", "OK"]
                    acknowledged.append(stamp)
            except ConnectionError:
                pass

        def crash(acknowledged=acknowledged):
            try:
                wait_until(lambda: len(acknowledged) > 2, "writes flow")
                time.sleep(random.random() / 20)
            finally:
                server.kill()

        together(write, crash)
        values = {int(value or 0) for value in talk(server.start())("mget", *keys)}
        assert len(values) == 1
        assert durability == "async" or values.pop() >= acknowledged[-1]


def test_pipelined_writes_share_syncs_and_reads_see_them(serve_resp, talk):
    server = serve_resp(**options_for("sync"))
    batch = []
    for i in range(500):
        batch += [("set", "k", i), ("get", "k"), ("mset", "a", i, "b", i)]
    replies = talk(server).pipeline(batch)
    assert replies == [reply for i in range(500) for reply in ("OK", b"%d" % i, "OK")]
    assert server.stat("log_syncs") < 200


def test_a_full_arena_refuses_all_of_an_mset(serve_resp, talk):
    client = talk(serve_resp(memory="4M", when_full="refuse"))
    for batch in itertools.count():
        keys = [f"{batch}:{i}" for i in range(6000)]
        reply = client("mset", *[word for key in keys for word in (key, "v")])
        assert client("exists", *keys) == (len(keys) if reply == "OK" else 0)
        if reply != "OK":
            break
    assert reply.text.startswith("OOM")
    assert client("dbsize") == batch * 6000 > 0


def test_a_transaction_that_cannot_fit_evicts_nothing(serve_resp, talk):
    client = talk(serve_resp(memory="4M"))
    client("set", "kept", 1)
    reply = client("mset", *[word for i in range(100) for word in (i, bytes(60000))])
    assert isinstance(reply, Error)
    assert "--memory" in reply.text
    assert client("keys", "*") == [b"kept"]
