"""What a namespace's memory promises: protection from floods, lending, and limits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Kind, RkvError, Status, failure
from harness.namespaces import change, create, listing, within

MIB = 1 << 20


def used_mib(url):
    return {name: row["used_bytes"] / MIB for name, row in listing(url).items()}


@pytest.mark.parametrize(
    ("quiet_size", "flood_size"), [(1000, 1000), (100, 300_000), (300_000, 100), (20_000, 3 * MIB)]
)
@pytest.mark.parametrize(("quiet", "flooder"), [("a", "b"), ("a", "default"), ("default", "b")])
def test_a_flood_evicts_no_one_who_is_within_quota(
    serve, connect, quiet, flooder, quiet_size, flood_size
):
    url = serve(memory="32M", threads=2).url("local")
    create(url, a="10M", b="10M")
    client, count = connect(within(url, quiet)), 8 * MIB // (quiet_size + 100)
    client.fill("k", count, quiet_size)  # and never read, so they are as cold as can be
    connect(within(url, flooder)).fill("f", 64 * MIB // (flood_size + 100), flood_size)
    rows = listing(url)
    assert rows[quiet]["evictions"] == 0 and rows[flooder]["evictions"] > 0
    assert client.hits("k", count, quiet_size) == count


def test_unused_memory_is_lent_and_taken_back(serve, connect, transport):
    server = serve(memory="16M")
    url = server.url(transport)
    create(url, a="4M", b="10M")
    connect(within(url, "a")).fill("k", 2000, 10_000)
    assert used_mib(url)["a"] > 13
    owner = connect(within(url, "b"))
    owner.fill("k", 800, 10_000)
    assert owner.hits("k", 800, 10_000) == 800
    assert 4 < used_mib(url)["a"] < 7


def test_borrowers_get_equal_loans(serve, connect):
    url = serve(memory="64M").url("local")
    create(url, a="4M", b="16M", idle="40M")
    for name in ("a", "b", "a"):
        connect(within(url, name)).fill("k", 20_000, 4000)
    used = used_mib(url)
    assert used["a"] - 4 == pytest.approx(used["b"] - 16, abs=1) and used["a"] > 20


def test_quotas_that_take_the_whole_arena_shrink_alike(serve, connect):
    url = serve(memory="32M").url("local")
    create(url, small="2M", large="30M")
    for name in ("small", "large"):
        connect(within(url, name)).fill("k", 15_000, 4000)
    used = used_mib(url)
    assert used["small"] / 2 == pytest.approx(used["large"] / 30, abs=0.03) and used["large"] > 27


def test_a_namespace_keeps_its_used_keys_while_both_it_and_another_flood(serve, connect):
    url = serve(memory="32M").url("tcp")
    create(url, a="8M", b="24M")
    own, other = connect(within(url, "a")), connect(within(url, "b"))
    own.fill("hot", 300, 4000)
    for turn in range(12):
        assert own.hits("hot", 300, 4000) == 300
        own.fill(f"cold{turn}-", 400, 4000)
        other.fill(f"flood{turn}-", 10_000, 4000)  # the whole arena, and more
    assert listing(url)["a"]["evictions"] > 1000


def test_pins_are_capped_by_the_quota_and_never_block_others_writes(serve, connect):
    url = serve(memory="16M", pin_percent=50).url("local")
    create(url, a="8M", b="8M")
    client = connect(within(url, "a"))
    client.fill("k", 100, 50_000)
    pinned = 0
    with pytest.raises(RkvError, match="4 MiB of this namespace's memory"):
        while True:
            client.op(Kind.PIN, f"k{pinned}", ttl_ms=600_000)
            pinned += 1
    assert 80 <= pinned < 84
    change(url, "resize", "a", "--memory", "1M")  # so it is the borrower, with nothing to give
    connect(within(url, "b")).fill("k", 3000, 10_000)
    assert client.hits("k", pinned, 50_000) == pinned == listing(url)["a"]["keys"]


def test_a_namespace_that_had_only_pinned_keys_cannot_flood(serve, connect):
    url = serve(memory="32M").url("local")
    plain = connect(url)
    plain.fill("pinned", 40, 50_000)
    for i in range(40):
        plain.op(Kind.PIN, f"pinned{i}", ttl_ms=600_000)
    create(url, a="32M")
    connect(within(url, "a")).fill("k", 800, 50_000)
    before = listing(url)["a"]["keys"]
    plain.fill("flood", 1500, 50_000)
    assert listing(url)["a"]["keys"] > 0.95 * before and plain.hits("pinned", 40, 50_000) == 40


def test_long_values_on_their_way_in_count_against_their_namespace(serve, connect):
    url = serve(memory="64M").url("tcp")
    create(url, a="52M", b="12M")
    quiet = connect(within(url, "a"))
    quiet.fill("k", 4700, 10_000)
    writers = [connect(within(url, "b")) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda i: writers[i].fill(f"w{i}-", 4, 2 * MIB), range(16)))
    with pytest.raises(RkvError, match="has or can borrow"):
        writers[0].fill("huge", 1, 28 * MIB)
    assert quiet.hits("k", 4700, 10_000) == 4700


def test_where_nothing_is_evicted_a_quota_is_a_limit(serve, connect):
    url = serve(memory="16M", when_full="refuse").url("local")
    create(url, a="4M", b="8M")
    clients = {name: connect(within(url, name)) for name in ("default", "a", "b")}
    for name in ("default", "a"):
        with pytest.raises(RkvError, match="namespace's memory of 4 MiB is full"):
            clients[name].fill("k", 5000, 1000)
        assert used_mib(url)[name] == pytest.approx(4, abs=0.05)
    clients["a"].put("k1", "shorter")
    assert failure(clients["a"].put, "long", bytes(200_000)) == Status.FULL
    clients["b"].fill("k", 5000, 1000)
    change(url, "drop", "default", status=2)
    change(url, "drop", "a")


def test_a_disk_budget_that_evicts_spares_what_is_within_quota(serve, connect):
    disk = {"durability": "async", "log_size": "4M", "when_disk_full": "evict"}
    server = serve(memory="16M", disk_budget="24M", **disk)
    url = server.url("local")
    create(url, a="6M", b="6M")
    client = connect(within(url, "a"))
    client.fill("k", 500, 10_000)
    connect(within(url, "b")).fill("f", 6000, 10_000)
    assert server.stat("disk_evictions") > 1000
    assert client.hits("k", 500, 10_000) == 500
    server.stop()
    assert list(listing(server.start().url("local"))) == ["default", "a", "b"]
