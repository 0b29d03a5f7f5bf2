"""What the back ends do when things fail. Their hosts' own tests are in backends/."""

import select
import time

import pytest
import rdmakv
from rdmakv import _native as native
from rdmakv._cache import Cache
from rdmakv.lmcache_native import Connector

from harness import PATIENCE_S, free_port, wait_until


@pytest.fixture
def plug_in(cleanup):
    def plug_in(url, **settings):
        connector = Connector(url=url, **{"timeout": 10 * PATIENCE_S, **settings})
        cleanup.callback(connector.close)
        return connector

    return plug_in


def finish(connector, number):
    """Waits on the descriptor alone. Gives success, error text and booleans."""
    while True:
        assert select.select([connector.event_fd()], [], [], PATIENCE_S)[0]
        for completion in connector.drain_completions():
            assert completion[0] == number
            return completion[1:]


def test_the_native_plugin_stores_and_loads(server, plug_in, transport):
    plugin = plug_in(server.url(transport))
    keys = ["k" * 600 + "1", "k" * 600 + "2"]
    for _ in ("first", "a racing second"):
        assert finish(plugin, plugin.submit_batch_set(keys[:1], [b"value"])) == (True, "", [True])
    into = [bytearray(5), bytearray(5)]
    assert finish(plugin, plugin.submit_batch_get(keys, into)) == (True, "", [True, False])
    assert into[0] == b"value"
    assert finish(plugin, plugin.submit_batch_get(keys[:1], [bytearray(6)]))[2] == [False]
    ok, text, flags = finish(plugin, plugin.submit_batch_get(keys, into[:1]))
    assert (ok, "2 keys" in text, flags) == (False, True, [False, False])


def test_a_dead_server_means_misses_long_before_the_timeout(serve, plug_in, caplog):
    server = serve(start=False)
    plugin = plug_in(server.url("tcp"))
    for _ in ("never started", "killed"):
        assert finish(plugin, plugin.submit_batch_exists(["k"]))[::2] == (False, [False])
        server.start()
        wait_until(lambda: finish(plugin, plugin.submit_batch_set(["k"], [b""]))[0], "it is back")
        server.kill()
    assert "taken as a miss" in caplog.text


def test_a_frozen_server_costs_one_timeout(server, plug_in):
    plugin = plug_in(server.url("tcp"), timeout=0.3)

    def store():
        return finish(plugin, plugin.submit_batch_set(["k"], [b""]))

    wait_until(lambda: store()[0], "a key is stored")
    server.freeze()
    assert "300 ms" in store()[1]
    number = plugin.submit_batch_exists(["k"])
    assert plugin.drain_completions() == [(number, False, "the server does not answer", [False])]
    server.thaw()
    wait_until(lambda: store()[0], "the cache is back")


def test_a_shard_that_dies_during_a_write_costs_the_others_nothing(serve, plug_in):
    ports = [free_port(), free_port()]
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
    _, second = (serve(port=port, shards=addresses) for port in ports)
    plugin = plug_in(f"tcp://{addresses}")
    keys = ["{bar}", "{foo}"]  # one of each shard
    assert finish(plugin, plugin.submit_batch_set(keys, [b"", b""]))[0]
    second.freeze()
    number = plugin.submit_batch_set(["{foo}2"], [b""])
    second.kill()
    assert "reply was lost" in finish(plugin, number)[1]
    assert finish(plugin, plugin.submit_batch_exists(keys))[::2] == (True, [True, False])


def test_what_is_in_flight_at_a_close_is_neither_found_nor_stored(serve, connect):
    server = serve(memory="64M")
    client, cache = connect(server.url("local")), Cache(server.url("local"), 10 * PATIENCE_S)
    size = 16 << 20  # more than one step copies
    client.put("long", bytes(size))
    server.freeze()
    flying = [
        native.Batch(native.OP_GET, ["long"], [bytearray(size)]),
        cache.put([b"new"], [b"value"]),
    ]
    began = time.monotonic()
    for batch in flying:
        client._submit(batch)
    client.close()
    assert [cache.outcome(batch, began, client) for batch in flying] == [[False], [False]]
    assert not cache.paused


def test_settings_apply_and_bad_ones_raise_at_once(server, client, plug_in):
    plugin = plug_in(server.url("local"), prefix="team/", ttl=1000)
    finish(plugin, plugin.submit_batch_set(["k"], [b""]))
    assert 0 < client.info("team/lmcache-l2/k").ttl < 1100
    for settings in ({"url": "redis://localhost"}, {"url": server.url("local"), "ttl": -1}):
        with pytest.raises(rdmakv.InvalidError):
            Connector(**settings)
