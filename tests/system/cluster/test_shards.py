"""Sharded clusters: routing, wrong lists and maps, dead shards, and the tools."""

import binascii
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Kind, RkvError, Status, free_port, kvctl, lab, wait_until, wire
from harness.client import LAZY_CONNECT
from harness.ports import free_ports

KEYS = [b"bar", b"demo:3", b"foo"]  # one of each of three shards
DURABLE = {"durability": "sync", "log_size": "1M"}


def address(server):
    return f"{server.host}:{server.port}"


def url_of(transport, *servers):
    """For "local", rkv:// finds each shard's socket."""
    return f"{'rkv' if transport == 'local' else transport}://{','.join(map(address, servers))}"


def shard_of(key):
    slot = binascii.crc_hqx(key, 0) % 16384
    return (slot > 5460) + (slot > 10922)


def give_map(server, *members):
    server.options["shards"] = ",".join(map(address, members))
    return server


def failure(call, *arguments, **options):
    with pytest.raises(RkvError) as caught:
        call(*arguments, **options)
    return caught.value


def succeeds(call, *arguments):
    try:
        call(*arguments)
    except RkvError:
        return False
    return True


def output(url, *words, stdin=b""):
    done = kvctl(url, "--timeout", "60s", *words, stdin=stdin)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@pytest.fixture
def cluster(serve):
    def cluster(count=3, **options):
        options = {"start": False, "memory": "8M", "threads": 1, **options}
        servers = [serve(port=port, **options) for port in free_ports(count)]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda server: give_map(server, *servers).start(), servers))

    return cluster


def test_any_part_of_the_list_in_any_order_reaches_the_same_keys(cluster, connect, transport):
    a, b, c = servers = cluster()
    connect(url_of(transport, a, b, c)).fill("k", 300, 40)
    owners = [shard_of(b"k%d" % i) for i in range(300)]
    assert [server.stat("keys") for server in servers] == [owners.count(i) for i in range(3)]
    for named in ([c, a, b], [b], [c, a, a]):
        client = connect(url_of(transport, *named))
        assert client.hits("k", 310, 40) == 300
        assert client.hits("k", 10, 40, batch=1) == 10
        stats = client.stats()
        assert stats.transport == transport
        assert stats.one_sided == (0 if transport == "tcp" else 320)


def test_a_server_refuses_other_slots_and_names_their_owner(cluster):
    a, _, c = cluster()
    with a.raw() as raw:
        for kind in (wire.GET, wire.PUT, wire.DELETE, wire.ADD, wire.EXPIRE):
            reply = raw.ask(wire.frame(kind, b"foo"))
            assert reply.status == Status.WRONG_SHARD
            assert reply.data.decode() == f"slot 12182 belongs to {address(c)}"
        first = wire.frame(wire.PUT, b"foo", b"1", size=2, flags=wire.MORE)
        assert raw.ask(first + wire.frame(wire.PIECE, data=b"2")).status == Status.WRONG_SHARD
        assert raw.ask(wire.frame(wire.PUT, b"foo{bar}")).status == Status.OK
    assert a.stat("keys") == 1


def test_a_client_of_one_shard_alone_gets_an_error_not_a_miss(cluster, connect, transport):
    a, b, c = cluster()
    whole = connect(url_of(transport, a))
    for key in KEYS:
        whole.put(key, "v")
    b.kill()
    url = a.url(transport) + ("" if transport == "local" else "/alone")
    alone = connect(url)
    assert alone.get("bar") == b"v"
    for kind in (Kind.GET, Kind.EXISTS, Kind.DELETE):
        error = failure(alone.op, kind, "foo")
        assert error.status == Status.WRONG_SHARD and address(c) in error.message
    assert output(url, "keys") == "bar\n"
    assert output(url, "stats", "shard_slots").split()[-1] == "0-5460"
    alone.flush()
    assert (whole.get("bar"), whole.get("foo")) == (None, b"v")


def test_a_list_of_unrelated_servers_is_refused(cluster, serve, connect):
    (a, b), (other, _), lone, lone2 = cluster(2), cluster(2), serve(), serve()
    for named, words in (
        ([lone, lone2], "is no shard"),
        ([a, b, lone], "is no shard"),
        ([lone, a], "is no shard"),
        ([a, b, other], "disagree"),
    ):
        error = failure(connect, url_of("tcp", *named))
        assert error.status == Status.WRONG_SHARD and words in error.message
        lazy = connect(url_of("tcp", *named), flags=LAZY_CONNECT)
        assert words in failure(lazy.put, "k", "v").message
        assert words in failure(lazy.ping).message
    assert [server.stat("keys") for server in (a, b, other, lone, lone2)] == [0] * 5


def test_a_shard_that_comes_back_with_other_slots_is_not_believed(cluster, connect, transport):
    a, b, c = cluster()
    client = connect(url_of(transport, a))
    client.put("bar", "v")
    c.stop()
    give_map(c, c, b, a).start()
    wait_until(lambda: failure(client.get, "foo").status == Status.WRONG_SHARD, "it is refused")
    assert client.get("bar") == b"v"
    error = failure(connect, url_of(transport, a))
    assert error.status == Status.WRONG_SHARD and "disagree" in error.message
    c.stop()
    give_map(c, a, b, c).start()
    wait_until(lambda: succeeds(client.put, "foo", "v"), "it is taken back")


def test_a_lone_server_that_comes_back_as_a_shard_is_not_believed(serve, connect, transport):
    server, absent = serve(), serve(start=False)
    client = connect(server.url(transport))
    server.stop()
    give_map(server, server, absent).start()
    error = failure(client.get, "foo")
    assert error.status == Status.WRONG_SHARD and "connect anew" in error.message


def test_a_dead_shard_fails_fast_for_its_own_keys_and_rejoins(cluster, connect, transport):
    a, b, c = cluster(**DURABLE)
    hour = 3_600_000  # so a call that waited for its deadline would outlast the test's patience
    early = connect(url_of(transport, a, b, c), timeout_ms=hour)
    for key in KEYS:
        early.put(key, key)
    b.kill()
    late = connect(url_of(transport, b, c), timeout_ms=hour)
    for client in (early, late):
        for call in (lambda one: one.get(KEYS[1]), lambda one: one.put(KEYS[1], "x")):
            error = failure(call, client)
            assert error.status == Status.UNAVAILABLE and address(b) in error.message
        assert address(b) in failure(client.ping).message
        assert client.get("bar") == b"bar"
        client.put("foo", "still")
    done = kvctl(url_of(transport, a), "--timeout", "1h", "mget", *map(bytes.decode, KEYS))
    outcomes = [line.split()[1] for line in done.stdout.splitlines()]
    assert outcomes == [b"ok", b"error", b"ok"], done.stderr
    b.start()
    for client in (early, late):
        wait_until(lambda one=client: succeeds(one.ping), "the shard has rejoined")
        assert client.get(KEYS[1]) == KEYS[1]


def test_a_silent_shard_holds_up_neither_connecting_nor_other_keys(cluster, connect):
    a, b, c = cluster()
    b.freeze()
    client = connect(url_of("tcp", b, a), timeout_ms=20_000)
    client.set_timeout(3_600_000)
    wait_until(lambda: succeeds(client.put, "foo", "v"), "a live shard is reached")
    assert failure(client.get, KEYS[1]).status == Status.UNAVAILABLE
    b.thaw()
    wait_until(lambda: succeeds(client.put, KEYS[1], "v"), "the shard has joined")


def test_connecting_fails_if_no_address_answers(serve, connect):
    error = failure(connect, url_of("tcp", serve(start=False), serve(start=False)))
    assert error.status == Status.UNAVAILABLE


@pytest.mark.parametrize("durable", [False, True], ids=["none", "sync"])
def test_a_dump_moves_every_key_to_a_cluster_of_another_size(cluster, durable):
    old = url_of("tcp", cluster(**(DURABLE if durable else {}))[0])
    new = url_of("local", cluster(2, **DURABLE)[1])
    records = [{"key": f"k{i:04}", "value": str(i)} for i in range(4000)]
    records[7]["value"] = "long" * 50_000
    output(old, "load", stdin="\n".join(map(json.dumps, records)).encode())
    dump = output(old, "dump")
    output(new, "load", stdin=dump.encode())
    moved = map(json.loads, output(new, "dump").splitlines())
    assert [{"key": line["key"], "value": line["value"]} for line in moved] == records
    page = output(new, "scan", "--keys-only", "--prefix", "k01", "--after", "k0150", "--limit", 3)
    assert page.split() == ["k0151", "k0152", "k0153"]
    assert output(old, "leading", "k0001", "k0002", "k0003", "no", "k0004") == "3\n"

    listed, cursor, pages = set(), [], 0
    while pages == 0 or cursor:
        done = kvctl(old, "keys", "--limit", 500, *cursor)
        assert done.returncode == 0, done.stderr
        listed |= set(done.stdout.decode().split())
        cursor, pages = done.stderr.decode().split()[-2:], pages + 1
        assert not cursor or b"cursor" in kvctl(new, "keys", *cursor).stderr
    assert pages > 1 and listed == {record["key"] for record in records}


def test_stats_backup_and_flush_cover_every_shard(cluster, connect):
    servers = cluster(**DURABLE)
    url = url_of("tcp", servers[2])
    client = connect(url)
    client.fill("k", 100, 10)
    stats = dict(line.split(" ", 1) for line in output(url, "stats").splitlines())
    assert (stats["keys"], stats["shards"], stats["durability"]) == ("100", "3", "sync")
    assert "boot_id" not in stats
    for name in ("value_bytes_max", "log_direct"):  # no amounts, and so not summed
        assert stats[name] == servers[0].stats()[name]
    for number, server in enumerate(servers, 1):
        assert stats[f"shard{number}.address"] == address(server)
        assert stats[f"shard{number}.keys"] == server.stats()["keys"]

    backups = output(url, "backup").splitlines()
    client.flush()
    assert client.hits("k", 100, 10) == 0
    for server in servers:
        server.stop()
    servers[0].options["data_dir"] = backups[1]
    assert "holds a key of slot" in servers[0].fail_to_start(2)
    for server, backup in zip(servers, backups, strict=True):
        server.options["data_dir"] = backup
        server.start()
    assert connect(url).hits("k", 100, 10) == 100


def test_a_directory_with_keys_is_not_served_under_other_slots(cluster, serve, connect):
    a, b, c = cluster(**DURABLE)
    connect(url_of("tcp", a)).put("bar", "v")
    a.kill()
    log = give_map(a, a, b).fail_to_start(2)
    assert "slots 0-5460" in log and "0-8191" in log and "kvctl dump" in log
    a.options["shards"] = None
    assert "no --shards" in a.fail_to_start(2)

    give_map(a, a, serve(start=False), c).start()  # another address, but the same slots
    alone = connect(a.url("local"))
    assert alone.get("bar") == b"v"
    alone.flush()
    a.stop()
    a.options["shards"] = None
    connect(a.start().url("tcp")).put("foo", "v")
    a.stop()
    assert "holds a key of slot 12182" in give_map(a, a, b, c).fail_to_start(2)


def test_a_server_must_find_itself_in_the_map(serve):
    port = free_port()
    for options, words in (
        ({"shards": "a:1,b:2"}, "--shard-self"),
        ({"shards": f"a:{port},b:{port}"}, "--shard-self"),
        ({"shards": "a:1,b:2", "shard_self": "c:3"}, "does not list"),
        ({"shard_self": "c:3"}, "needs --shards"),
        ({"shards": "a:1 slots 0-9"}, "no shard has the slots 10-16383"),
    ):
        assert words in serve(start=False, port=port, **options).fail_to_start(2)
    by_address = serve(port=port, shards=f"127.0.0.2:{port},127.0.0.1:{port}")
    names = [f"localhost:{other}" for other in free_ports(3)]
    by_name = serve(shards=",".join(names), shard_self=names[2])
    assert (by_address.stat("shard"), by_name.stat("shard")) == (2, 3)


def test_the_fall_back_to_tcp_is_told_once(cluster, connect):
    servers = cluster()
    for server in servers[1:]:
        server.socket_path.unlink()
    stats = connect(url_of("rkv", *servers)).stats()
    assert (stats.transport, stats.warnings) == ("mixed", 1)


@pytest.mark.lab
def test_a_default_client_of_eight_rdma_shards_fits_the_default_memlock_limit(cluster, connect):
    url = url_of("rdma", cluster(8, memory="4M")[0])
    client = connect(url, prefix=lab.as_nobody(8 << 20))
    client.fill("k", 100, 10)
    assert client.hits("k", 100, 10) == client.stats().one_sided == 100
    client.close()
    error = failure(connect, url, prefix=lab.as_nobody(4 << 20))
    assert error.status == Status.NO_RESOURCES and "memlock" in error.message
