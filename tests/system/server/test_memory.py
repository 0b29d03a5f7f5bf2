"""How the arena is shared out: eviction, expiry, shifts of size, and long values in flight."""

import contextlib
import json
import time

import pytest

from harness import Kind, RkvError, Status, program, run, wait_until, wire

MIB = 1 << 20
BLOCK = 33_554_460


def begin_put(server, key, size, sent):
    """A connection that has sent only part of a long value."""
    connection = server.raw()
    connection.socket.sendall(wire.frame(wire.PUT, key, size=size, flags=wire.MORE))
    for _ in range(sent // 100_000):
        connection.socket.sendall(wire.frame(wire.PIECE, data=bytes(100_000), flags=wire.MORE))
    return connection


def test_no_put_fails_through_a_shift_from_small_values_to_blocks_and_back(serve, connect):
    server = serve(memory="96M")
    client = connect(server.url("local"))
    client.fill("small", 420_000, 200, batch=1000)
    assert server.stat("evictions") > 0
    client.fill("block", 5, BLOCK, batch=1)
    assert client.hits("block", 2, BLOCK, first=3, batch=1) == 2
    # Enough for the hand to pass the blocks that were read three times, and to fill their room.
    client.fill("again", 900_000, 200, batch=1000)
    assert client.hits("again", 50_000, 200, first=850_000, batch=1000) == 50_000
    assert server.stat("arena_used_bytes") > 0.9 * 96 * MIB and server.stat("keys") > 300_000


def test_sixty_four_blocks_at_once_all_fit_through_a_cache_of_half_their_size(serve):
    server = serve(memory="1G")
    size = BLOCK
    if server.is_sanitized():  # whose shadow memory would be several times all this
        server, size = serve(memory="64M"), BLOCK // 16
    load = ["--workload", "put", "--clients", 64, "--keys", 64, "--ops", 64, "--value-size", size]
    load += ["--no-load", "--timeout", "100s", "--json"]
    done = run(program("kvbench"), "-s", server.url("local"), *load)
    assert json.loads(done.stdout)["errors"] == 0
    assert server.stat("requests_put") == 64 and server.stat("upload_bytes") == 0


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_a_long_value_that_is_overwritten_nonstop_can_be_read(
    serve, connect, transport, durability
):
    server = serve(durability=durability, memory="16M")
    reader = connect(server.url(transport))
    reader.fill("value", 1, 2 * MIB)
    writers = [connect(server.url("local")) for _ in range(2)]
    for writer in writers:
        writer.flood("value", 1, 2 * MIB)
    puts = server.stat("requests_put")
    for _ in range(10):
        assert reader.hits("value", 1, 2 * MIB) == 1
    wait_until(lambda: server.stat("requests_put") > puts, "the writers have gone on")
    for writer in writers:
        writer.rest()


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_writers_killed_inside_long_puts_leave_the_old_value_and_no_memory(
    serve, connect, transport, durability
):
    server = serve(durability=durability, memory="64M", when_full="refuse")
    client = connect(server.url(transport))
    client.fill("value", 1, 4 * MIB)
    free = server.stat("arena_free_bytes")
    interrupted = 0
    while interrupted < 3:
        writer = connect(server.url(transport))
        writer.flood("value", 1, 4 * MIB)
        wait_until(lambda: server.stat("upload_bytes") > 0, "a put has begun")
        writer.freeze()
        interrupted += server.stat("upload_bytes") > 0
        writer.kill()
        wait_until(lambda: server.stat("upload_bytes") == 0, "the upload has ended")
        assert client.hits("value", 1, 4 * MIB) == 1
    wait_until(lambda: server.stat("arena_free_bytes") == free, "the memory is back")
    client.fill("value", 1, 4 * MIB, seed=1)
    assert client.hits("value", 1, 4 * MIB, seed=1) == 1


def test_half_a_value_is_never_seen_and_its_upload_has_a_deadline(serve, connect):
    server = serve(stall_timeout_ms=1000)
    client = connect(server.url("local"))
    client.put("key", "old")
    free = server.stat("arena_free_bytes")
    with begin_put(server, b"key", 4 * MIB, 2 * MIB) as connection:
        assert client.get("key") == b"old"
        assert connection.receive().status == Status.TIMEOUT
        assert server.stat("arena_free_bytes") == free
        connection.socket.sendall(wire.frame(wire.PIECE, flags=wire.ABORT))
        assert connection.ask(wire.frame(wire.GET, b"key", size=100)).data == b"old"


def test_a_stalled_upload_or_reader_gives_way_to_a_writer_that_needs_the_room(serve, connect):
    server = serve(memory="32M", stall_timeout_ms=3_600_000)
    client = connect(server.url("local"))
    with begin_put(server, b"stalled", 20 * MIB, MIB) as connection:
        wait_until(lambda: server.stat("upload_bytes") > 0, "the put has begun")
        client.fill("value", 1, 20 * MIB)
        assert connection.receive().status == Status.TIMEOUT
    with server.raw() as connection:
        connection.socket.sendall(wire.frame(wire.GET, b"value0", size=20 * MIB))
        wait_until(lambda: server.stat("requests_get") == 1, "the get has begun")
        client.fill("other", 1, 20 * MIB)
    assert client.hits("other", 1, 20 * MIB) == 1 and server.stat("stalled_transfers") == 2


@pytest.mark.parametrize("durability", ["none", "async"])
def test_a_key_that_is_only_read_one_sidedly_survives_eviction(
    serve, connect, one_sided, durability
):
    server = serve(memory="4M", durability=durability)
    reader, writer = connect(server.url(one_sided)), connect(server.url("local"))
    writer.fill("hot", 4, 2000)
    writer.fill("unread", 4, 2000)
    for first in range(0, 4000, 200):
        reported = server.stat("requests_use")
        while server.stat("requests_use") == reported:
            assert reader.hits("hot", 4, 2000) == 4
        writer.fill("filler", 200, 2000, first=first)
    assert reader.hits("hot", 4, 2000) == 4 and server.stat("requests_get") == 0
    if durability == "none":
        assert reader.hits("unread", 4, 2000) == 0
    else:
        assert reader.hits("unread", 4, 2000) == 4 == server.stat("disk_loads")


def test_expired_memory_comes_back_untouched(serve, connect):
    server = serve(when_full="refuse")
    client = connect(server.url("local"))
    free = server.stat("arena_free_bytes")
    for number in range(200):
        client.put(f"small{number}", bytes(number * 10), ttl_ms=50 + number)
    client.fill("long", 1, 3 * MIB)
    client.op(Kind.EXPIRE, "long0", ttl_ms=100)
    wait_until(lambda: server.stat("arena_free_bytes") == free, "the memory is back")
    assert (server.stat("keys"), server.stat("expirations")) == (0, 201)


@pytest.mark.lab
@pytest.mark.parametrize("kind", ["local", "rdma"])
@pytest.mark.parametrize("skew_s, hours", [(-5, -3), (400 * 86400, 3)])
def test_a_ttl_holds_for_a_one_sided_reader_whose_clocks_are_wrong(
    serve, connect, kind, skew_s, hours
):
    skewed = ["unshare", "--fork", "--kill-child", "--time", f"--boottime={skew_s}"]
    server = serve()
    # The server took its clock from the wall when it started; the reader's wall says otherwise.
    run("date", "--set", f"{hours:+} hours")
    try:
        reader = connect(server.url(kind), prefix=[*skewed, f"--monotonic={skew_s}"])
        reader.put("lasting", "value", ttl_ms=3_600_000)
        reader.put("brief", "value", ttl_ms=1500)
        server.freeze()  # so that nothing retires the record
        time.sleep(1.6)
        assert 3_000_000 < reader.op(Kind.GET, "lasting").ttl_ms < 3_599_000
        reader.set_timeout(300)
        with pytest.raises(RkvError, match="TIMEOUT"):
            reader.get("brief")
        server.thaw()
        reader.set_timeout(60_000)
        assert reader.get("brief") is None
    finally:
        run("date", "--set", f"{-hours:+} hours")


def test_a_server_that_refuses_moves_records_to_make_one_large_hole(serve, connect):
    server = serve(memory="16M", when_full="refuse")
    client = connect(server.url("local"))
    pairs = 0
    with contextlib.suppress(RkvError):
        while True:
            client.fill("gone", 16, 1000, first=16 * pairs)
            client.fill("kept", 8, 2000, first=8 * pairs)
            pairs += 1
    with pytest.raises(RkvError, match="FULL"):
        client.fill("long", 1, 4 * MIB)
    client.erase("gone", 16 * pairs)
    client.fill("long", 1, 4 * MIB)
    assert server.stat("moves") > 0 and server.stat("evictions") == 0
    assert client.hits("kept", 8 * pairs, 2000) == 8 * pairs
    assert client.hits("long", 1, 4 * MIB) == 1
