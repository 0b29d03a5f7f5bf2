"""Pins from both clients, and in an etcd cluster."""

import pytest
import rdmakv

from harness import wait_until


def test_pins(either, server):
    either.put_many({"a": b"1", "b": b"2", "huge": bytes(9 << 20)})
    assert either.pin("a", 60) and not either.pin("absent", 60)
    assert either.pin_many(["b", "absent"], 60) == [True, False]
    assert server.stat("pinned_keys") == 2
    with pytest.raises(rdmakv.FullError, match="--pin-percent"):
        either.pin("huge", 60)
    for no_limit in (0, None, 25 * 3600):
        with pytest.raises((rdmakv.Error, TypeError, ValueError)):
            either.pin("a", no_limit)
    assert either.unpin("a") and either.unpin_many(["a", "b"]) == [False, True]


def test_pins_go_to_their_shards_and_end_when_their_slots_move(make_cluster, connect):
    cluster = make_cluster(2, 0, lease_ms=500)
    client = connect(cluster.url("tcp"))
    keys = [f"key{i}" for i in range(40)]
    client.put_many(dict.fromkeys(keys, b"value"))
    assert all(client.pin_many(keys, 600))
    stats = client.server_stats()
    assert stats["pinned_keys"] == 40 and 0 < stats["shard1.pinned_keys"] < 40
    cluster.ctl("rebalance", "--slots", "0-4000", "--to", cluster.status()["shards"][1]["id"])
    wait_until(lambda: client.server_stats()["pinned_keys"] < 40, "the pins have ended", 20)
    assert all(client.pin_many(keys, 600))
    wait_until(lambda: client.server_stats()["pinned_keys"] == 40, "each has one pin", 20)
