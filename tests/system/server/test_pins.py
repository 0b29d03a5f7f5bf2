"""Pinned keys outlive eviction from memory and from the disk, within their time and the cap."""

import pytest

from harness import Kind, RkvError, Status, kvctl, wait_until, wire

BLOCK = 4000
HOUR_MS = 3_600_000


def pin(client, key, ms=HOUR_MS):
    return client.op(Kind.PIN, key, ttl_ms=ms).status


def pin_all(client, prefix, count):
    assert [pin(client, f"{prefix}{i}") for i in range(count)] == [Status.OK] * count


def test_pinned_keys_outlive_floods_until_they_are_unpinned(serve, connect, transport):
    server = serve(memory="8M")
    client, writer = connect(server.url(transport)), connect(server.url("local"))
    writer.fill("short", 20, BLOCK)
    writer.fill("long", 2, 300_000)
    pin_all(client, "short", 20)
    pin_all(client, "long", 2)
    writer.fill("short", 10, BLOCK)  # A second writer's put keeps the pin.
    assert (pin(client, "absent"), pin(client, "short19", 0)) == (Status.NOT_FOUND, Status.OK)
    assert pin(client, "short19", 0) == Status.NOT_FOUND
    writer.fill("flood", 10_000, BLOCK, batch=256)
    writer.fill("huge", 40, 1_000_000, batch=1)
    assert (writer.hits("short", 20, BLOCK), writer.hits("long", 2, 300_000)) == (19, 2)
    assert server.stat("pinned_keys") == 21


def test_a_pin_ends_with_its_time_or_its_key(serve, connect):
    server = serve(memory="4M")
    client = connect(server.url("local"))
    client.fill("key", 4, BLOCK)
    pin_all(client, "key", 4)
    assert pin(client, "key0", 1) == Status.OK
    client.delete("key1")
    client.op(Kind.EXPIRE, "key2", ttl_ms=1)
    wait_until(lambda: server.stat("pinned_keys") == 1, "three pins have ended", 20)
    assert server.stat("pinned_bytes") == 128 + len("key3") + BLOCK
    client.fill("flood", 3000, BLOCK, batch=256)
    assert [client.hits("key", 1, BLOCK, first=i) for i in range(4)] == [0, 0, 0, 1]
    client.flush()
    assert (server.stat("pinned_keys"), server.stat("pinned_bytes")) == (0, 0)


def test_the_cap_and_the_time_limit_hold(serve, connect):
    server = serve(memory="8M", pin_percent=10)
    client = connect(server.url("tcp"))
    client.fill("key", 3, 300_000)
    pin_all(client, "key", 2)
    with pytest.raises(RkvError, match="FULL: .*--pin-percent"):
        pin(client, "key2")
    assert pin(client, "key1") == Status.OK, "renewing takes no more room"
    client.fill("key", 1, 600_000)
    assert (server.stat("pinned_keys"), server.stat("pins_dropped")) == (1, 1)
    assert pin(client, "key2") == Status.OK
    with pytest.raises(RkvError, match="INVALID: .*24 hours"):
        pin(client, "key2", 24 * HOUR_MS + 1)
    with server.raw() as connection:
        assert connection.ask(wire.frame(wire.PIN, b"key2", number=-1)).status == Status.INVALID
        assert connection.ask(wire.frame(wire.PIN, number=1)).status == Status.INVALID


def test_a_pin_follows_a_put_that_awaits_its_sync(serve):
    with serve(durability="sync").raw() as connection:
        put = wire.frame(wire.PUT, b"key", b"value", size=5, id=1)
        connection.socket.sendall(put + wire.frame(wire.PIN, b"key", number=HOUR_MS, id=2))
        first, second = connection.receive(), connection.receive()
    assert (first.status, second.status, first.version) == (Status.OK, Status.OK, second.version)


@pytest.mark.parametrize("size", [BLOCK, 70_000])
def test_pins_load_their_keys_and_hold_against_the_budget_across_a_restart(serve, connect, size):
    server = serve(
        memory="6M", durability="async", disk_budget="12M", when_disk_full="evict", log_size="2M"
    )
    client = connect(server.url("local"))
    client.fill("prompt", 12, size, batch=4)
    client.fill("before", (8 << 20) // size, size, batch=8)
    pin_all(client, "prompt", 10)
    assert server.stat("disk_loads") > 0 and pin(client, "absent") == Status.NOT_FOUND
    server.stop()
    assert server.start().stat("pinned_keys") == 10
    wait_until(lambda: server.stats()["warm_state"] == "done", "the arena is warm", 20)
    client = connect(server.url("local"))
    client.fill("after", (24 << 20) // size, size, batch=16)
    assert client.hits("prompt", 10, size) == 10 and server.stat("requests_get") == 0
    assert client.hits("prompt", 2, size, first=10) == 0


def test_kvctl_pins_and_unpins(serve):
    server = serve()

    def status(*words):
        return kvctl(server.url("local"), *words).returncode

    assert status("mput", "a", "1", "b", "2") == 0
    for words in ([], ["--for", "0"], ["--for", "25h"]):
        assert status("pin", "a", *words) == 2
    assert (status("pin", "a", "b", "--for", "1h"), server.stat("pinned_keys")) == (0, 2)
    assert status("pin", "absent", "--for", "1h") == 1
    assert (status("unpin", "a"), status("unpin", "a"), server.stat("pinned_keys")) == (0, 1, 1)
