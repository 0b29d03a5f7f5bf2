"""Namespaces over several shards: swaps at one moment, lost shards, failovers and moves."""

import itertools
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import RkvError, Status, kvctl, wait_until, wire
from harness.namespaces import change, create, listing, within
from harness.ports import free_ports

KEYS = [b"bar", b"demo:3", b"foo"]  # one of each of three shards
FRAME_NAMESPACES, SWAPPING = 26, 2


@pytest.fixture
def shards(serve):
    def shards(**options):
        options = {"start": False, "memory": "8M", "threads": 1, **options}
        servers = [serve(port=port, **options) for port in free_ports(3)]
        for server in servers:
            server.options["shards"] = ",".join(f"{one.host}:{one.port}" for one in servers)
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda server: server.start(), servers))

    return shards


def url_of(server, transport="tcp"):
    return f"{'rkv' if transport == 'local' else transport}://{server.host}:{server.port}"


def put_tables(connect, url):
    create(url, live="2M", next="2M")
    for name in ("live", "next"):
        client = connect(within(url, name))
        for key in KEYS:
            client.put(key, name)


def test_no_shard_shows_the_old_table_once_one_has_shown_the_new(shards, connect, transport):
    first = shards()[0]
    put_tables(connect, url_of(first))
    reader = connect(within(url_of(first, transport), "live"))
    with ThreadPoolExecutor() as pool:
        for old, new in [(b"live", b"next"), (b"next", b"live")] * 3:
            swap, seen = pool.submit(change, url_of(first), "swap", "live", "next"), []
            while not swap.done():
                seen += map(reader.get, KEYS)
            swap.result()
            olds = seen.count(old)
            assert seen == [old] * olds + [new] * (len(seen) - olds)
            assert list(map(reader.get, KEYS)) == [new] * 3
    row = listing(url_of(first))["live"]
    assert (row["keys"], row["shards"], row["memory_bytes"]) == (3, 3, 2 << 20)


@pytest.mark.parametrize("reached", [1, 3])
def test_an_interrupted_swap_serves_no_mixture_and_is_finished_by_giving_it_again(
    shards, connect, reached
):
    servers = shards()
    url = url_of(servers[0])
    put_tables(connect, url)
    rows = listing(url)
    half_done = struct.pack("<Q", 3)
    for was in sorted(("live", "next"), key=lambda name: rows[name]["id"] % 256):
        name = b"next" if was == "live" else b"live"
        half_done += struct.pack("<IQBB", rows[was]["id"], 2 << 20, SWAPPING, 4) + name
    for server in servers[:reached]:
        with server.raw("tcp") as raw:
            offer = wire.frame(FRAME_NAMESPACES, data=half_done)
            wait_until(lambda raw=raw, offer=offer: half_done in raw.ask(offer).data, "it has it")
    assert not listing(url)["live"]["settled"]
    reader = connect(within(url, "live"))
    with pytest.raises(RkvError, match="run that `kvctl namespace swap` again") as caught:
        reader.get(KEYS[0])
    assert caught.value.status == Status.BUSY
    if reached == 1:
        assert reader.get(KEYS[2]) == b"live"
    change(url, "swap", "next", "live")
    assert list(map(reader.get, KEYS)) == [b"next"] * 3


def test_clients_that_change_them_at_the_same_time_all_succeed(shards):
    servers = shards(memory="16M")
    names = [f"n{i}" for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: create(url_of(servers[0]), **{name: "1M"}), names))
        make = ("namespace", "create", "same", "--memory", "1M")
        outcomes = pool.map(lambda _: kvctl(url_of(servers[1]), *make).returncode, names)
        assert sorted(outcomes) == [0] + [1] * 7
    ids = [{n: row["id"] for n, row in listing(one.url("local")).items()} for one in servers]
    assert ids[0] == ids[1] == ids[2] and list(ids[0]) == ["default", *names, "same"]


def test_a_shard_that_is_down_stops_changes_but_not_the_others_keys(shards, connect):
    servers = shards()
    url = url_of(servers[1])
    put_tables(connect, url)
    change(url, "swap", "live", "next")
    assert "reaches one alone" in change(servers[1].url("local"), "drop", "live", status=2)
    reader = connect(within(url, "live"))
    servers[0].kill()
    assert str(servers[0].port) in change(url, "swap", "live", "next", status=2)
    assert reader.get(KEYS[1]) == b"next"
    servers[0].start()  # with no disk, it has them from the others
    reader = connect(within(url, "live"))
    assert list(map(reader.get, KEYS)) == [None, b"next", b"next"]


def test_shards_may_list_them_in_any_order_but_not_different_ones(shards, connect):
    names = [f"n{i}=1M" for i in range(60)]  # enough for two to want the same number
    servers = shards(memory="64M", namespaces=",".join(names))
    url = url_of(servers[0])
    for listed in (names[1:], names[::-1]):
        servers[1].stop()
        servers[1].options["namespaces"] = ",".join(listed)
        servers[1].start()
        if len(listed) < len(names):
            assert "different --namespaces" in change(url, "drop", "n1", status=2)
    assert all(row["settled"] for row in listing(url).values())
    connect(within(url, "n7")).fill("k", 100, 10)
    create(url, another="1M")
    assert connect(within(url, "n7")).hits("k", 100, 10) == 100


def test_a_shard_back_from_a_backup_learns_of_a_later_swap(shards, connect):
    servers = shards(durability="sync", log_size="1M")
    url = url_of(servers[0])
    put_tables(connect, url)
    backup = kvctl(servers[2].url("local"), "backup").stdout.decode().strip()
    change(url, "swap", "live", "next")
    servers[2].stop()
    servers[2].options["data_dir"] = backup
    servers[2].start()
    assert list(map(connect(within(url, "live")).get, KEYS)) == [b"next"] * 3


def test_durable_shards_restart_with_them(shards, connect):
    servers = shards(durability="sync", log_size="1M")
    url = url_of(servers[0])
    put_tables(connect, url)
    for server in servers:
        server.kill()
    for server in servers:
        server.start()
    assert list(map(connect(within(url, "next")).get, KEYS)) == [b"next"] * 3


def test_they_survive_a_failover_and_reach_a_new_replica(make_cluster, connect, transport):
    cluster = make_cluster(1, 1, min_copies=1, memory="8M")
    primary, replica = cluster.replica_group()
    put_tables(connect, cluster.url())
    reader = connect(within(cluster.url(transport, replica), "live"))
    assert reader.get(KEYS[0]) == b"live"
    change(cluster.url(), "swap", "live", "next")
    assert reader.get(KEYS[0]) == b"next"
    late = cluster.add_member()
    cluster.await_registered()
    cluster.ctl("add", "--to", cluster.status()["shards"][0]["id"], late.address)
    cluster.settle()
    for member in (primary, replica):
        member.kill()
        assert list(map(reader.get, KEYS)) == [b"next"] * 3
        reader.put("written", "after a failover")
    change(cluster.url("tcp", late), "swap", "live", "next")
    assert reader.get(KEYS[0]) == b"live"


def test_they_move_with_slots_to_a_new_shard_and_back(make_cluster, connect):
    cluster = make_cluster(1, lease_ms=500, memory="8M")
    url = cluster.url()
    create(url, a="2M", b="2M", gone="1M")
    clients = {name: connect(within(cluster.url("local"), name)) for name in ("a", "b", "gone")}
    for name, client in clients.items():
        client.fill(name, 300, 100)
    new = cluster.add_member()
    cluster.await_registered()
    cluster.ctl("add", new.address)
    first, second = (shard["id"] for shard in cluster.settle()["shards"])
    cluster.ctl("rebalance", "--slots", "8192-16383", "--to", second)
    assert clients["a"].hits("a", 300, 100) == 300
    change(url, "swap", "a", "b")
    change(url, "drop", "gone")
    assert clients["a"].hits("b", 300, 100) == 300
    assert len(kvctl(within(url, "b"), "scan").stdout.splitlines()) == 300

    cluster.ctl("rebalance", "--slots", "0-8191", "--to", second)
    change(url, "swap", "a", "b")  # of which the first shard, with no slots, hears nothing
    cluster.ctl("rebalance", "--slots", "0-8191", "--to", first)
    assert clients["a"].hits("a", 300, 100) == 300
    for member in cluster.members:
        member.stop()
    for member in cluster.members:
        member.start()
    cluster.settle()
    assert clients["b"].hits("b", 300, 100) == 300
    clients["b"].flush()
    assert clients["a"].hits("a", 300, 100) == 300
    wait_until(lambda: sum(one.stat("keys") for one in cluster.members) == 300, "the rest are gone")


def test_swaps_succeed_while_slots_move(make_cluster, connect):
    cluster = make_cluster(2, lease_ms=500, memory="8M")
    put_tables(connect, cluster.url())
    reader = connect(within(cluster.url(), "live"))
    first, second = (shard["id"] for shard in cluster.status()["shards"])
    values = itertools.cycle([b"next", b"live"])
    with ThreadPoolExecutor() as pool:
        for slots, to in (("0-8191", second), ("0-6000", first)):
            move = pool.submit(cluster.ctl, "rebalance", "--slots", slots, "--to", to)
            while not move.done():
                change(cluster.url(), "swap", "live", "next")
                assert list(map(reader.get, KEYS)) == [next(values)] * 3
            move.result()
