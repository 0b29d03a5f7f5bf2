"""Long values and long keys on a server with a disk."""

import random
import socket

import pytest

from harness import PATIENCE_S, Status, failure, free_port, kvctl, wait_until, wire

MIB = 1 << 20
BLOCK = 32 << 10
VALUE = random.Random(1).randbytes(12 * MIB + 12_345)
RANGES = [
    (0, 1),
    (BLOCK - 1, 2),
    (5 * MIB + 7, 100_000),
    (MIB, 6 * MIB),
    (len(VALUE) - 10, 100),
]


def redis(server, *words):
    """The reply to a command that gives a string."""
    words = [str(word).encode() for word in words]
    address = (server.host, server.options["resp_port"])
    with socket.create_connection(address, PATIENCE_S) as link, link.makefile("rb") as replies:
        link.sendall(b"*%d\r\n" % len(words))
        link.sendall(b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words))
        head = replies.readline()
        assert head.startswith(b"$"), head
        return replies.read(int(head[1:]))


def read(server, way, offset=None, length=None):
    if way == "redis":
        if offset is None:
            return redis(server, "GET", "long")
        return redis(server, "GETRANGE", "long", offset, offset + length - 1)
    part = [] if offset is None else ["--offset", offset, "--length", length]
    done = kvctl(server.url(way), "get", "long", *part)
    assert done.returncode == 0, done.stderr
    return done.stdout


def require_same(found, expected):
    same = found == expected  # so that pytest does not look for the difference
    assert same, f"{len(found)} bytes differ from the {len(expected)} that were stored"


@pytest.fixture
def small_server(serve):
    """Its arena is a third of the value that it holds."""
    server = serve(durability="sync", memory="64M", resp_port=free_port())
    assert kvctl(server.url("local"), "put", "long", stdin=VALUE).returncode == 0
    assert kvctl(server.url("local"), "put", "short", "value").returncode == 0
    server.stop()
    server.options["memory"] = "4M"
    server.start()
    wait_until(lambda: server.stats()["warm_state"] == "done", "the arena is warm")
    return server


@pytest.mark.parametrize("way", ["local", "tcp", "redis"])
def test_a_value_larger_than_the_arena_is_read_whole_and_in_part(small_server, way):
    for _ in range(2):
        require_same(read(small_server, way), VALUE)
        for offset, length in RANGES:
            require_same(read(small_server, way, offset, length), VALUE[offset : offset + length])
    assert kvctl(small_server.url("local"), "get", "short").stdout == b"value"


@pytest.mark.parametrize("way", ["local", "tcp", "redis"])
def test_a_small_range_of_a_cold_value_reads_little(small_server, way):
    before = small_server.stat("disk_read_bytes")
    assert read(small_server, way, 7 * MIB - 50, 100) == VALUE[7 * MIB - 50 : 7 * MIB + 50]
    assert 0 < small_server.stat("disk_read_bytes") - before <= 8 * BLOCK


def put_frames(key, value, id):
    pieces = [value[at : at + 100_000] for at in range(0, len(value), 100_000)]
    flags = [wire.MORE] * (len(pieces) - 1) + [0]
    frames = [wire.frame(wire.PUT, key, pieces[0], id=id, flags=flags[0], size=len(value))]
    for piece, flag in zip(pieces[1:], flags[1:], strict=True):
        frames.append(wire.frame(wire.PIECE, data=piece, id=id, flags=flag))
    return b"".join(frames)


@pytest.mark.parametrize("way", ["local", "tcp"])
def test_the_writes_of_a_connection_keep_their_order_behind_long_puts(serve, way):
    server = serve(durability="sync", memory="64M")
    writes = [
        (b"shortened", VALUE[: 4 * MIB]),
        (b"shortened", b"short"),
        (b"deleted", VALUE[: 2 * MIB]),
        (b"deleted", None),
        (b"twice", VALUE[: 3 * MIB]),
        (b"twice", VALUE[1:70_000]),
        (b"lengthened", b"short"),
        (b"lengthened", VALUE[2:MIB]),
        (b"last", b"short"),
    ]
    with server.raw(way) as connection:
        for id, (key, value) in enumerate(writes, 1):
            frames = put_frames(key, value, id) if value else wire.frame(wire.DELETE, key, id=id)
            connection.socket.sendall(frames)
        replies = sorted((connection.receive() for _ in writes), key=lambda reply: reply.id)
    assert [reply.status for reply in replies] == [Status.OK] * len(writes)
    versions = [reply.version for reply in replies if reply.type == wire.PUT]
    assert len(versions) == len(writes) - 1 and versions == sorted(set(versions))
    for _ in range(2):
        for key, value in dict(writes).items():
            done = kvctl(server.url("tcp"), "get", key.decode())
            assert done.returncode == (0 if value else 1)
            require_same(done.stdout, value or b"")
        server.kill()
        server.start()


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_long_keys_survive_a_restart_and_are_scanned_in_order(serve, connect, end):
    server = serve(durability="sync")
    client = connect(server.url("local"))
    # They differ only far beyond the 511 B of an LMDB key, and some begin with others.
    keys = [
        "k" * (size - 1) + last for size in (1, 400, 500, 501, 512, 1024, 4096) for last in "akz"
    ]
    keys += ["k" * 600 + f"{number * 37 % 100:02}" + "x" * 422 for number in range(100)]
    random.Random(1).shuffle(keys)
    values = {key: b"%d," % n * (1, 200, 30_000)[n % 3] for n, key in enumerate(keys)}
    for key, value in values.items():
        client.put(key, value)
    assert failure(client.put, "k" * 4097, "value") in (Status.INVALID, Status.TOO_LARGE)

    def scan(*options):
        done = kvctl(server.url("local"), "scan", "--keys-only", *options)
        assert done.returncode == 0, done.stderr
        return [word.strip('"') for word in done.stdout.decode().split()]

    for deleted in (keys[:10], keys[10:20], []):
        ordered = sorted(values)
        assert scan() == ordered
        assert scan("--after", ordered[40], "--limit", 5) == ordered[41:46]
        assert scan("--prefix", "k" * 1000) == [k for k in ordered if k.startswith("k" * 1000)]
        assert [client.get(key) for key in keys] == [values.get(key) for key in keys]
        for key in deleted:
            assert client.delete(key) and values.pop(key)
        getattr(server, end)()
        server.start()


def get_frame(key, id):
    return wire.frame(wire.GET, key, id=id, size=1 << 30)


def begin_get(connection):
    """Returns the first frame of the reply."""
    connection.socket.sendall(get_frame(b"long", 1))
    return connection.receive()


def test_a_long_put_holds_up_only_the_gets_of_its_own_key(serve):
    # Each sync takes long enough for the order of the replies to be certain.
    slow = ["env", "ASAN_OPTIONS=detect_leaks=0", "strace", "--daemonize", "--follow-forks"]
    slow += ["-o", "/dev/null", "--trace=fsync", "--inject=fsync:delay_enter=200ms:when=1+"]
    server = serve(prefix=slow, durability="async", memory="64M")
    with server.raw("tcp") as connection:
        assert connection.ask(wire.frame(wire.PUT, b"other", b"1", size=1)).status == Status.OK
        frames = put_frames(b"long", VALUE[:100_001], 1) + get_frame(b"other", 2)
        frames += put_frames(b"long", b"short", 3) + get_frame(b"long", 4)
        connection.socket.sendall(frames)
        replies = [connection.receive() for _ in range(4)]
    assert [reply.id for reply in replies] == [2, 1, 3, 4]
    assert (replies[0].data, replies[3].data) == (b"1", b"short")


def test_a_client_that_leaves_with_writes_in_line_frees_their_memory(serve):
    server = serve(durability="sync", memory="64M")
    for _ in range(20):
        with server.raw("tcp") as connection:
            values = [VALUE[: 200_000 if id % 2 else 10] for id in range(1, 100)]
            connection.socket.sendall(b"".join(put_frames(b"key", value, 1) for value in values))
    wait_until(lambda: server.stat("upload_bytes") == 0, "the uploads are gone")
    wait_until(lambda: server.stat("connections") == 1, "the connections are gone")


@pytest.fixture
def damaged_midway(small_server):
    small_server.stop()
    mark = VALUE[9 * MIB : 9 * MIB + 64]
    (path,) = (p for p in small_server.data_dir.glob("segments/*") if mark in p.read_bytes())
    path.write_bytes(path.read_bytes().replace(mark, mark[::-1]))
    return small_server.start()


@pytest.mark.parametrize("way", ["local", "tcp"])
def test_damage_in_a_later_part_fails_only_that_get(damaged_midway, way):
    with damaged_midway.raw(way) as connection:
        replies = [begin_get(connection)]
        while replies[-1].flags & wire.MORE:
            replies.append(connection.receive())
        assert connection.ask(get_frame(b"short", 2)).data == b"value"
    assert replies[-1].status == Status.CORRUPT and b'key "long"' in replies[-1].data
    sent = b"".join(reply.data for reply in replies[:-1])
    assert MIB < len(sent) <= 9 * MIB and VALUE.startswith(sent)


def test_damage_in_a_later_part_ends_a_redis_connection_with_no_wrong_byte(damaged_midway):
    sent = redis(damaged_midway, "GET", "long")
    assert MIB < len(sent) <= 9 * MIB and VALUE.startswith(sent)
    assert 'key "long"' in damaged_midway.log


def test_a_get_in_parts_can_be_cancelled(small_server):
    with small_server.raw("tcp") as connection:
        replies = [begin_get(connection)]
        connection.socket.sendall(wire.frame(wire.CANCEL, id=1))
        while replies[-1].flags & wire.MORE:
            replies.append(connection.receive())
    sent = b"".join(reply.data for reply in replies)
    assert len(sent) < len(VALUE) and VALUE.startswith(sent)
    wait_until(lambda: small_server.stat("upload_bytes") == 0, "its memory is back")


def test_a_get_in_parts_outlasts_an_overwrite_of_its_value(small_server, connect):
    with small_server.raw("tcp") as connection:
        replies = [begin_get(connection)]
        client, checkpoints = connect(small_server.url("local")), small_server.stat("checkpoints")
        client.put("long", "replaced")
        wait_until(lambda: small_server.stat("checkpoints") > checkpoints, "it is checkpointed")
        client.fill("other", 20, 500_000, batch=1)
        while replies[-1].flags & wire.MORE:
            replies.append(connection.receive())
    require_same(b"".join(reply.data for reply in replies), VALUE)


def test_a_value_that_is_read_in_many_parts_comes_into_memory(small_server):
    small_server.stop()
    small_server.options["memory"] = "32M"
    small_server.start()
    assert kvctl(small_server.url("local"), "put", "big", stdin=VALUE * 2).returncode == 0
    loads = small_server.stat("disk_loads")
    for offset in [*range(0, 12 * MIB, MIB)] * 3:
        require_same(read(small_server, "redis", offset, MIB), VALUE[offset : offset + MIB])
    assert 1 < small_server.stat("disk_loads") - loads <= 13
