"""Deletion by prefix: on one server, across its restarts, and in clusters that change."""

import asyncio
import threading

import pytest
import rdmakv

from harness import PATIENCE_S, Status, free_port, wait_until, wire


def fill(client, prefix, count):
    client.put_many({b"%s%d" % (prefix, i): b"value" for i in range(count)})


def ask(prefix, number):
    return wire.frame(wire.DELETE_PREFIX, data=prefix, version=number, id=number)


@pytest.mark.parametrize("durability", ["none", "async", "sync"])
def test_only_the_keys_of_the_prefix_go(serve, connect, transport, durability):
    client = connect(serve(durability=durability).url(transport))
    fill(client, b"a/", 600)
    longest = b"\xff" * 4096
    edges = [b"a/", b"a/\xff\xff", b"b\xff", b"b\xff\x00", b"\xff\xff", longest]
    others = [b"a", b"a.", b"a0", b"b\xfe", b"c", b"\xff"]
    client.put_many(dict.fromkeys(edges + others, b""), ttl=1000)
    client.put("a/long", bytes(200_000))
    assert client.get("a/1") == b"value"
    prefixes = (b"a/", b"b\xff", longest, b"\xff\xff", b"absent")
    assert [client.delete_prefix(prefix).wait() for prefix in prefixes] == [603, 2, 1, 1, 0]
    assert client.get_many(["a/1", "a/long"]) == [None, None]
    assert sorted(client.scan_keys()) == others
    assert client.server_stats()["prefix_deleted_keys"] == 607


def test_keys_that_are_only_on_disk_go_for_good(serve, connect):
    server = serve(durability="sync", memory="4M")
    client = connect(server.url("local"))
    client.put_many({f"a/{i}": bytes(8000) for i in range(1000)} | {"b": b""})
    assert server.stat("keys") < 1000
    assert client.delete_prefix("a/").wait() == 1000
    server.kill()
    server.start()
    assert list(client.scan_keys()) == [b"b"]


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_a_key_is_not_saved_by_changes_of_its_ttl(serve, connect, durability):
    server = serve(durability=durability)
    client, renewer = connect(server.url("local")), connect(server.url("local"))
    keys = [f"a/{i}" for i in range(3000)]
    client.put_many(dict.fromkeys(keys, b""))
    begun, ended = threading.Event(), threading.Event()

    def renew():
        while not ended.is_set():
            renewer.expire_many(keys, 1000)
            begun.set()

    thread = threading.Thread(target=renew)
    thread.start()
    try:
        assert begun.wait(PATIENCE_S)
        assert client.delete_prefix("a/").wait() == len(keys)
        assert not list(client.scan_keys())
    finally:
        ended.set()
        thread.join()


def test_the_asyncio_client_awaits_several(server, client):
    for prefix in (b"a/", b"b/", b"c/"):
        fill(client, prefix, 500)

    async def main():
        async with rdmakv.AsyncClient(server.url("tcp"), timeout=PATIENCE_S) as awaited:
            deletions = [await awaited.delete_prefix(prefix) for prefix in ("a/", "b/")]
            assert await asyncio.gather(*(one.wait() for one in deletions)) == [500, 500]
            assert (await deletions[0].done(), deletions[0].deleted) == (True, 500)
            with pytest.raises(rdmakv.InvalidError, match="empty"):
                await awaited.delete_prefix("")

    asyncio.run(main())
    assert server.stat("keys") == 500


def test_it_goes_on_without_its_client(server, connect):
    with rdmakv.Client(server.url("tcp")) as client:
        fill(client, b"a/", 5000)
        client.delete_prefix("a/")
    wait_until(lambda: server.stat("prefix_deletions") == 0, "it has ended")
    assert server.stat("keys") == 0


def test_a_wait_that_runs_out_may_be_repeated(client, monkeypatch):
    fill(client, b"a/", 10)
    deletion = client.delete_prefix("a/")
    with monkeypatch.context() as patch:
        patch.setattr(client, "_delete_prefix", lambda *_: (False, 3))  # a server with far to go
        with pytest.raises(rdmakv.TimedOutError, match="goes on; keys deleted so far: 3"):
            deletion.wait(0.01)
    assert deletion.wait() == 10


def test_requests_are_served_between_its_rounds_and_there_is_a_limit(serve, connect):
    server = serve(threads=1)
    fill(connect(server.url("local")), b"a/", 50_000)

    def send_at_once(frames):
        server.freeze()
        raw.socket.sendall(b"".join(frames))
        server.thaw()
        return [raw.receive() for _ in frames]

    with server.raw() as raw:
        # The pings outlast the connection's turn, so a round runs before the last frame.
        frames = [ask(b"a/", 1), *[wire.frame(wire.PING)] * 1200, ask(b"a/", 1)]
        last = send_at_once(frames)[-1]
        assert (last.status, last.version) == (0, 0)
        assert 0 < last.number < 50_000
        fill(connect(server.url("local")), b"b/", 50_000)
        replies = send_at_once([ask(b"c/", number) for number in range(2, 1027)])
        assert replies[1022].status == 0
        assert replies[-1].status == Status.NO_RESOURCES
    server.stop()


def test_bad_prefixes_and_the_read_only_secret_are_refused(serve, connect, folder):
    for name in ("writer", "reader"):
        (folder / name).write_text(name * 8)
        (folder / name).chmod(0o600)
    server = serve(secret_file=folder / "writer", read_only_secret_file=folder / "reader")
    writer, reader = (
        connect(server.url("tcp"), secret_file=folder / name) for name in ("writer", "reader")
    )
    writer.put("key", b"")
    with pytest.raises(rdmakv.DeniedError):
        reader.delete_prefix("k")
    with server.raw() as raw:
        for prefix in (b"", b"k" * 4097):
            assert raw.ask(ask(prefix, 1)).status == Status.INVALID
            with pytest.raises(rdmakv.InvalidError):
                writer.delete_prefix(prefix)
    with pytest.raises(TypeError):
        writer.delete_prefix(None)
    assert "key" in reader


def test_a_wait_fails_while_the_server_is_down_and_then_has_it_begin_again(serve, connect):
    server = serve(durability="sync")
    client = connect(server.url("tcp"), fail_fast=True)
    fill(client, b"a/", 20_000)
    deletion = client.delete_prefix("a/")
    server.kill()
    with pytest.raises(rdmakv.UnavailableError):
        deletion.wait()
    server.start()
    patient = connect(server.url("tcp"))
    patient.put("a/", b"before any cursor")

    def is_done():
        try:
            return deletion.done()
        except rdmakv.UnavailableError:  # until the client dials again
            return False

    wait_until(is_done, "it has ended")
    assert not list(patient.scan_keys())


def test_static_shards_all_delete_or_it_fails(serve, connect):
    ports = [free_port(), free_port()]
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
    _, second = (serve(port=port, shards=addresses) for port in ports)
    client = connect(f"tcp://{addresses}")
    fill(client, b"a/", 1000)
    assert 0 < second.stat("keys") < 1000
    assert client.delete_prefix("a/").wait() == 1000
    second.kill()
    with pytest.raises(rdmakv.UnavailableError):
        client.delete_prefix("a/")


def test_it_follows_a_move_and_a_failover(make_cluster, connect):
    cluster = make_cluster(2, 1, lease_ms=500, min_copies=1)
    client = connect(cluster.url("local"))
    client.put("kept", b"")
    fill(client, b"a/", 3000)
    assert client.delete_prefix("a/").wait() == 3000

    fill(client, b"a/", 3000)
    to = cluster.status()["shards"][0]["id"]
    cluster.ctl("rebalance", "--slots", "8192-12000", "--to", to, "--no-wait")
    wait_until(lambda: client.cluster()["shards"][0]["slots"] != "0-8191", "the slots have moved")
    # The source still has its copies, and the target's writes wait for the readers' leases.
    assert client.delete_prefix("a/").wait() == 3000
    cluster.settle()
    assert list(client.scan_keys()) == [b"kept"]

    # Only the successor can delete these, since its primary had ended the work before they came.
    primary = cluster.primary(1)
    deletion = client.delete_prefix("a/")
    wait_until(lambda: client.server_stats()["prefix_deletions"] == 0, "the primaries have ended")
    fill(client, b"a/", 3000)
    primary.kill()
    wait_until(lambda: client.exists_many([f"a/{i}" for i in range(50)]), "it has a successor")
    assert deletion.wait() == 3000
    assert list(client.scan_keys()) == [b"kept"]
