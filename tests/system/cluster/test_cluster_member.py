"""One member of a cluster: its settings, its directory, its clock, and what peers may send it."""

import ctypes
import re
import shutil
import socket
import struct
import urllib.request

import pytest

from harness import PATIENCE_S, Kind, Status, eventually, failure, free_port, wait_until, wire
from harness.process import ROOT, program, run

HOUR_MS = 3_600_000
IDENTITY = struct.Struct("<QQq16Q")
FOLLOW = struct.Struct("<5QII")
LOOSE, COMPLETE = 1, 2
UNREACHED = {"etcd": "http://127.0.0.1:1", "durability": "sync"}


def summed(rest):
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.restype, xxh3.argtypes = ctypes.c_uint64, [ctypes.c_char_p, ctypes.c_size_t]
    return struct.pack("<Q", xxh3(rest, len(rest))) + rest


def identity_of(member):
    return list(IDENTITY.unpack((member.data_dir / "CLUSTER").read_bytes()))


def start_with_clock_off(member, skew_ms):
    """The recorded skew is added to the host's clock, so this is a host whose clock is wrong."""
    member.stop()
    fields = identity_of(member)
    fields[2] = skew_ms
    (member.data_dir / "CLUSTER").write_bytes(summed(IDENTITY.pack(*fields)[8:]))
    member.start()


def clock_of(member):
    with member.raw() as connection:
        return connection.ask(wire.frame(wire.PING)).number


@pytest.mark.parametrize(
    "options, words",
    [
        ({"durability": "async"}, "--durability must be sync"),
        ({"shards": "127.0.0.1:1"}, "--shards cannot go with --etcd"),
        ({"etcd": None, "min_copies": 2}, "--min-copies needs --etcd"),
        ({"etcd": None, "shards": "a:1 replica b:1", "shard_self": "a:1"}, "need --etcd"),
        ({"advertise": "db1:7477"}, "without a port"),
        ({"advertise": "0.0.0.0"}, "no address that others can dial"),
        ({"advertise": "::"}, "no address that others can dial"),
        ({"backlog_size": "1M"}, "backlog-size"),
    ],
)
def test_settings_that_cannot_work_stop_the_start(serve, options, words):
    assert words in serve(start=False, **{**UNREACHED, **options}).fail_to_start(2)


@pytest.mark.parametrize("host, name", [("db1", "db1"), ("::1", "[::1]"), ("[::1]", "[::1]")])
def test_a_member_starts_without_etcd_and_says_that_it_cannot_serve(serve, host, name):
    server = serve(advertise=host, metrics_port=free_port(), **UNREACHED)
    wait_until(lambda: "etcd cannot be read" in server.log, "it names the trouble")
    stats = server.stats()
    assert stats["cluster_address"] == f"{name}:{server.port}"
    assert stats["cluster_etcd"] == "unreachable"
    with server.raw() as connection:
        assert connection.ask(wire.frame(wire.GET, b"key")).status == Status.WRONG_SHARD
        assert connection.ask(wire.frame(wire.MAP)).data == b""

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{server.options['metrics_port']}/metrics") as page:
        text = page.read().decode()
    own = r"rdmakv_((?:cluster|replication)_\w+)"
    documented = re.findall(f"`{own}", (ROOT / "docs/reference/monitoring.md").read_text())
    assert set(re.findall(f"# TYPE {own}", text)) == set(documented) != set()


def test_a_directory_changes_sides_only_when_its_owner_says_so(
    make_cluster, serve, connect, attach
):
    cluster = make_cluster()
    attach(cluster).put("ours", "replicated")
    lone = serve(durability="sync")
    connect(lone.url("local")).put("theirs", "kept")
    lone.stop()

    stranger = cluster.add_member(data_dir=lone.data_dir)
    cluster.await_entry(stranger, state="stranger")
    assert "outside this cluster" in cluster.try_ctl("add", "--to", 1, stranger.address).stderr
    stranger.stop()
    assert connect(lone.start().url("local")).get("theirs") == b"kept"

    member = cluster.members[0]
    member.stop()
    escaped = serve(start=False, durability="sync", data_dir=member.data_dir)
    assert "start it with --etcd" in escaped.fail_to_start(2)
    identity = member.data_dir / "CLUSTER"
    identity.write_bytes(identity.read_bytes()[:-1] + b"!")
    assert "CLUSTER is damaged" in member.fail_to_start()
    identity.unlink()
    assert connect(escaped.start().url("local")).get("ours") == b"replicated"


@pytest.mark.parametrize("options", [UNREACHED, {"durability": "sync"}], ids=["member", "lone"])
@pytest.mark.parametrize(
    "mark, status, words",
    [
        (b"rdmakv data directory, format 3\n", 1, "has format 3, which is newer"),
        (b"someone else's", 2, "is not an rdmakv data directory"),
        (None, 2, "is not an rdmakv data directory"),
    ],
    ids=["newer", "foreign", "unmarked"],
)
def test_a_directory_of_another_format_is_not_called_damaged(serve, options, mark, status, words):
    server = serve(start=False, **options)
    server.data_dir.mkdir()
    files = {"CLUSTER": b"laid out in another way", **({"FORMAT": mark} if mark else {})}
    for name, contents in files.items():
        (server.data_dir / name).write_bytes(contents)
    log = server.fail_to_start(status)
    assert words in log and "remove" not in log
    assert {path.name: path.read_bytes() for path in server.data_dir.iterdir()} == files


def test_a_presence_of_a_newer_format_counts_as_down_and_is_reported_once(make_cluster):
    cluster = make_cluster(replicas=1)
    primary, replica = cluster.replica_group()
    replica.stop()
    cluster.etcd.ctl("put", f"/rdmakv/default/servers/{replica.address}", '{"format":2}')
    for _ in range(3):
        cluster.await_entry(replica, state="down")
    assert primary.log.count("presence: it has format 2, and this release reads 1") == 1


def test_a_primary_that_restarts_often_is_still_the_heir(make_cluster, attach):
    cluster = make_cluster()
    member = cluster.members[0]
    attach(cluster).put("key", "value")
    member.kill()
    fields = identity_of(member)
    # As after many runs that reached etcd, but died before they could claim the shard.
    fields[3:] = [*range(1, 16), fields[3]]
    (member.data_dir / "CLUSTER").write_bytes(summed(IDENTITY.pack(*fields)[8:]))
    member.start()
    cluster.settle()
    assert attach(cluster).get("key") == b"value"


def test_the_replica_and_charter_of_format_1_take_over_with_their_keys(make_cluster, attach):
    """The fixture never changes. Its replica took a snapshot and then the log, and was killed."""
    fixture = ROOT / "tests/support/fixtures/format-1-replica"
    cluster = make_cluster(shards=0, create=False)
    primary, replica = cluster.add_member(start=False), cluster.add_member(start=False)
    shutil.copytree(fixture / "data", replica.data_dir)
    (replica.data_dir / "blobs").mkdir()  # git keeps no empty folder
    assert "is sound" in run(program("kvserver"), "--check", "--data-dir", replica.data_dir).stderr
    charter = (fixture / "charter.json").read_text().strip()
    charter = charter.replace("127.0.0.1:7481", primary.address)
    charter = charter.replace("127.0.0.1:7482", replica.address)
    cluster.etcd.ctl("put", "/rdmakv/default/charter", charter)
    replica.start()
    cluster.settle()
    client = attach(cluster)
    assert [client.get(key) for key in ("early", "late", "deleted")] == [b"before", b"after", None]
    versions = [client.op(Kind.GET, key).version for key in ("early", "late")]
    assert versions == [0x1000000001, 0x1000000002]

    # Its charter says nothing of copies, and a write needs two all the same.
    client.set_timeout(500)
    assert failure(client.put, "new", "one copy") == Status.UNAVAILABLE
    primary.start()
    eventually(client.put, "new", "two copies")


def test_ttls_hold_between_hosts_whose_clocks_differ_by_hours(make_cluster, attach):
    cluster = make_cluster(shards=2, replicas=1, create=False)
    cluster.await_registered()
    for member, hours in zip(cluster.members, (5, -3, -7, 2), strict=True):
        start_with_clock_off(member, hours * HOUR_MS)
    cluster.create(1, 1000)
    ahead, its_replica, behind, _ = cluster.members
    assert clock_of(ahead) - clock_of(behind) > 11 * HOUR_MS
    assert abs(clock_of(ahead) - clock_of(its_replica)) < HOUR_MS / 10
    client = attach(cluster)
    keys = [f"key{n}" for n in range(20)]
    for key in keys:
        client.put(key, "value", ttl_ms=HOUR_MS)

    def check():
        for key in keys:
            assert HOUR_MS * 0.9 < eventually(client.op, Kind.GET, key).ttl_ms <= HOUR_MS

    # What answers at the dead primary's address has no shard's clock, and must not be believed.
    ahead.kill()
    ahead.wipe()
    ahead.start()
    cluster.settle()
    check()
    cluster.ctl("rebalance", "--slots", "0-16383", "--to", 2)
    check()
    cluster.ctl("rebalance", "--slots", "0-16383", "--to", 1)
    for member in (ahead, its_replica):
        member.kill()
    for member in (ahead, its_replica):
        member.start()
    cluster.settle()
    check()


def test_a_primary_refuses_what_no_follower_would_send(make_cluster, attach):
    cluster = make_cluster(replicas=1, min_copies=1)
    primary, replica = cluster.replica_group()
    replica.stop()
    cluster.await_entry(replica, in_sync=False)
    asked = [identity_of(primary)[1], 1, 99, 0, 0, 1, 0]

    def follow(address=replica.address, **changed):
        fields = [changed.get(f"field{n}", value) for n, value in enumerate(asked)]
        return wire.frame(wire.FOLLOW, data=FOLLOW.pack(*fields) + address.encode())

    with primary.raw() as peer:
        for wrong in ({"field0": 1}, {"field1": 2}, {"field2": 0}, {"field4": 7}, {"field5": 2}):
            assert peer.ask(follow(**wrong)).status == Status.BUSY
        for address in ("", "127.0.0.1:1", primary.address):
            assert peer.ask(follow(address)).status == Status.BUSY
        assert peer.ask(follow("x" * 300)).status == Status.INVALID
        assert peer.ask(wire.frame(wire.FOLLOW, data=b"short")).status == Status.INVALID
        assert peer.ask(follow()).status == Status.OK
        for size, status in (
            (1, Status.INVALID),
            ((1 << 32) - 1, Status.INVALID),
            (1 << 17, Status.NOT_FOUND),
        ):
            reference = struct.pack("<QQQII", 5, size, 1 << 40, 0, size)
            assert peer.ask(wire.frame(wire.FETCH, b"key", reference)).status == status

    fetch, ack = wire.frame(wire.FETCH), wire.frame(wire.ACK, version=1 << 60)
    promise = wire.frame(wire.ACK, version=(1 << 64) - 2, number=1 << 62)
    later = ([ack], [promise], [follow()], [fetch] * 9)
    for frames in ([fetch], [ack], [promise], *([follow(), *rest] for rest in later)):
        with primary.raw() as peer:
            peer.socket.sendall(b"".join(frames))
            replies = list(iter(peer.receive, None))
        assert (replies[-1].type, replies[-1].status) == (wire.GOODBYE, Status.PROTOCOL)
    attach(cluster).put("key", "value")
    replica.start()
    cluster.settle()


def test_long_values_are_sent_from_memory_and_only_a_window_at_a_time(make_cluster, attach):
    cluster = make_cluster(replicas=1, min_copies=1)
    primary, replica = cluster.replica_group()
    attach(cluster).fill("long", 8, 1 << 20, batch=8)
    assert primary.stat("disk_read_bytes") == 0 and primary.stat("cluster_copies") == 2
    replica.stop()
    cluster.await_entry(replica, in_sync=False)

    asked = FOLLOW.pack(identity_of(primary)[1], 1, 99, 0, 0, 1, 0) + replica.address.encode()
    with primary.raw() as peer:
        assert peer.ask(wire.frame(wire.FOLLOW, data=asked)).status == Status.OK
        page = peer.ask(wire.frame(wire.FETCH)).data
        key, reference = page[88:93], page[93:125]
        assert key == b"long0"
        peer.socket.sendall(wire.frame(wire.FETCH, key, reference) * 65)
        wait_until(lambda: "too many long values at once" in primary.log, "it hangs up")


def record(kind=1, key=b"key", value=b"", flags=0, version=1):
    shape = len(value) | flags << 20 | kind << 24
    head = struct.pack("<8xQQIH2x", version, 0, shape, len(key)) + key + value
    return head + bytes(-len(head) % 8)


def batch(records=b"", flags=LOOSE):
    return summed(struct.pack("<6Q", 8, 1, 0, 0, 0, flags) + records)


def test_a_replica_names_what_is_wrong_with_a_batch_and_tries_again(make_cluster):
    cluster = make_cluster(lease_ms=5000)
    primary, replica = cluster.members[0], cluster.add_member()
    cluster.await_registered()
    with primary.raw("tcp", greet=False) as connection:
        welcome = connection.ask(wire.hello()).data
    primary.stop()
    cluster.ctl("add", "--to", 1, replica.address, "--no-wait")
    bad = {
        "a batch was damaged on its way": batch(record())[:-1] + b"!",
        "a batch has a malformed record": batch(record(value=b"12345678")[:-8]),
        "a batch ends within a transaction": batch(record(flags=2), flags=0),
        "a long value has an impossible length": batch(record(value=bytes(32), flags=1)),
        "a batch does not follow from the last": batch(flags=16),
    }
    with socket.create_server((primary.host, primary.port)) as listener:
        listener.settimeout(PATIENCE_S)
        for complaint, answer in bad.items():
            with wire.RawConnection.accepted(listener) as follower:
                for request in iter(follower.receive, None):
                    data = {wire.HELLO: welcome, wire.FETCH: answer}.get(request.type, b"")
                    clock_ms = struct.unpack_from("<Q", welcome, 24)[0]
                    fields = {"id": request.id, "size": len(data), "number": clock_ms}
                    follower.socket.sendall(wire.frame(request.type, data=data, **fields))
            wait_until(lambda said=complaint: said in replica.log, complaint)
    primary.start()
    cluster.settle()
