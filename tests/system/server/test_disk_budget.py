"""The disk budget holds at every size of value, and misses are cheap once keys have left."""

import contextlib
import hashlib
import itertools

import pytest

from harness import RkvError, Status, kvctl, program, run, wait_until

MIB = 1 << 20
BUDGET = 32 * MIB
SIZES = [10, 200, 1000, 20_000, 300_000]
OVERHEAD = 50  # a guess at what a key costs, which only sets the size of a step


def charge(size):
    """Roughly as docs/reference/storage.md has it: a value in the index counts twice."""
    return (2 * size if size <= 256 else size) + 2 * OVERHEAD


def require_within_budget(server):
    assert server.stat("disk_used_bytes") <= BUDGET
    allocated = 0
    for path in server.data_dir.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            allocated += 512 * path.stat().st_blocks
    assert allocated <= 1.6 * BUDGET, "the budget, and about half as much again for the log"


def scattered(number):
    return hashlib.sha256(b"%d" % number).hexdigest()[:8] + ":"


def kvbench(server, *words):
    run(program("kvbench"), "-s", server.url("local"), "--timeout", "60s", *words)


@pytest.mark.parametrize("size", SIZES)
def test_a_budget_that_refuses_holds_and_deletes_make_room_at_once(serve, connect, size):
    server = serve(durability="sync", disk_budget=BUDGET)
    client = connect(server.url("local"))
    step, stored = max(BUDGET // 64 // (size + OVERHEAD), 1), []
    with pytest.raises(RkvError, match="FULL: .*--disk-budget"):
        for number in range(400):
            client.fill(scattered(number), step, size, batch=2000)
            stored.append(scattered(number))
            require_within_budget(server)
    require_within_budget(server)
    assert len(stored) * step * size <= BUDGET
    assert len(stored) * step * charge(size) > 0.7 * BUDGET, "it refused too soon"

    deleted, kept = stored[:16:2], stored[1::8]
    for prefix in deleted:
        assert client.erase(prefix, step) == step
    client.put("byte", "1")
    for prefix in deleted[:6]:
        client.fill(prefix, step, size, seed=1, batch=2000)
    require_within_budget(server)
    assert all(client.hits(prefix, step, size, batch=2000) == step for prefix in kept)


@pytest.mark.parametrize("size", SIZES)
def test_the_room_of_each_deletion_is_there_when_it_is_acknowledged(serve, connect, size):
    server = serve(durability="sync", disk_budget="8M")
    client = connect(server.url("local"))
    for prefix, batch in (("key", max(MIB // 4 // (size + OVERHEAD), 1)), ("last", 1)):
        with pytest.raises(RkvError) as refusal:
            client.fill(prefix, 1_000_000, size, batch=batch)
        assert refusal.value.status == Status.FULL
    for first in range(0, 10, 2):
        assert client.erase("key", 2, first=first) == 2
        client.fill("new", 1, size, first=first)


@pytest.mark.parametrize("size", SIZES)
def test_an_eviction_keeps_most_keys_and_the_hot_ones(serve, connect, size):
    server = serve(durability="async", disk_budget=BUDGET, when_disk_full="evict")
    client = connect(server.url("tcp"))
    step = max(BUDGET // 24 // (size + OVERHEAD), 1)
    hot = [f"bench:00{digit}hot" for digit in range(8)]  # They sort among kvbench's keys.
    for prefix in hot:
        client.fill(prefix, 1, size)
    # Overwrites of keys that are drawn from so many are inserts in a scattered order.
    load = ["--workload", "put", "--no-load", "--keys", 1 << 31, "--value-size", size]
    load += ["--ops", step, "--batch", min(step, 500)]
    most, evicting_steps = 0, 0
    for seed in itertools.count(1):
        kvbench(server, *load, "--seed", seed)
        assert [client.hits(prefix, 1, size) for prefix in hot] == [1] * len(hot)
        require_within_budget(server)
        evictions = server.stat("disk_evictions")
        live = len(hot) + seed * step - evictions
        most = max(most, live)
        assert live >= 0.7 * most
        evicting_steps += evictions > 0
        if evicting_steps == 6:
            break
        assert seed < 150, "nothing is evicted"
    assert most * charge(size) > 0.7 * BUDGET, "it evicted too soon"
    listed = kvctl(server.url("local"), "scan", "--keys-only")
    assert listed.returncode == 0 and listed.stdout.count(b"\n") >= 0.7 * most


def await_cheap_misses(server, client):
    def are_cheap():
        before = server.stat("disk_loads")
        assert client.hits("absent", 500, 1) == 0
        return server.stat("disk_loads") - before <= 5

    wait_until(are_cheap, "misses no longer go to the disk")


@pytest.mark.parametrize("kept", [0, 100], ids=["every-key", "the-evicted-keys"])
@pytest.mark.parametrize("way", ["deleted", "expired"])
def test_misses_leave_the_disk_alone_once_keys_have_left_it(serve, connect, way, kept):
    server = serve(durability="async", memory="4M")
    client = connect(server.url("tcp"))
    if way == "deleted":
        client.fill("gone", 12_000, 1000, batch=500)
    else:
        kvbench(server, "--keys", 12_000, "--value-size", 1000, "--ttl", "2s", "--ops", 0)
    assert server.stat("evictions") > 0
    for number in range(kept):
        client.put(f"kept{number}", "value")
    if way == "deleted":
        assert client.erase("gone", 12_000) == 12_000
    scan = [server.url("tcp"), "scan", "--keys-only", "--prefix", "bench:", "--limit", 1]
    wait_until(lambda: not kvctl(*scan).stdout, "the keys have expired")
    assert all(client.get(f"kept{number}") == b"value" for number in range(kept))
    await_cheap_misses(server, client)


def test_keys_that_are_still_on_disk_alone_keep_their_marks(serve, connect):
    server = serve(durability="async", memory="4M")
    client = connect(server.url("local"))
    client.fill("kept", 40, 1000)
    client.fill("gone", 12_000, 1000, batch=500)
    assert client.erase("gone", 12_000) == 12_000

    def most_are_cheap():
        before = server.stat("disk_loads")
        assert client.hits("absent", 500, 1) == 0
        return server.stat("disk_loads") - before < 250

    wait_until(most_are_cheap, "most misses no longer go to the disk")
    loads = server.stat("disk_loads")
    assert client.hits("kept", 40, 1000) == 40 and server.stat("disk_loads") > loads + 20
