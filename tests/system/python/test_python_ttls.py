"""TTLs for a batch, and their renewal on use. Keys start with little time, so none has to pass."""

import datetime
import select

import pytest
import rdmakv
from rdmakv.lmcache_native import Connector

from harness import PATIENCE_S, wait_until

HOUR = 3600
KEYS = ["k0", "k1", "k2", "k3"]


def hours(client, keys=KEYS):
    """Left to each key, to a tenth."""
    items = [client.info(key) for key in keys]
    return [item and item.ttl and round(item.ttl / HOUR, 1) for item in items]


def test_each_key_of_a_batch_may_have_its_own_ttl(either, client, numpy):
    either.put_many(dict.fromkeys(KEYS, b""), ttl=[HOUR, None, datetime.timedelta(hours=3), HOUR])
    assert hours(client) == [1, None, 3, 1]
    either.put_many_from(KEYS, numpy.ones((4, 2)), ttl=numpy.arange(1, 5) * HOUR)
    assert hours(client) == [1, 2, 3, 4]
    either.put_tensors(KEYS, numpy.ones((4, 2)), ttl=(None, None, HOUR, None))
    assert hours(client) == [None, None, 1, None]

    assert either.expire_many([*KEYS, "absent"], 2 * HOUR) == [True] * 4 + [False]
    assert hours(client) == [2] * 4
    assert either.expire_many(KEYS[:2], [None, 5 * HOUR]) == [True, True]
    assert either.expire_many(KEYS[3:], None) == [True]
    assert hours(client) == [None, 5, 2, None]


def test_ttls_stay_with_their_keys_in_a_long_batch(either, client):
    keys = [f"k{i}" for i in range(5000)]
    either.put_many(dict.fromkeys(keys, b""), ttl=range(HOUR, 5001 * HOUR, HOUR))
    assert hours(client, keys[2047:2049] + keys[-1:]) == [2048, 2049, 5000]
    assert either.count_leading(keys, renew=20_000 * HOUR) == 5000
    assert hours(client, keys[::2499]) == [20_000] * 3


def test_one_bad_ttl_refuses_the_whole_batch(either, client):
    items = {"a": b"", "b": b""}
    with pytest.raises(ValueError, match="2 keys but 3 TTLs"):
        either.put_many(items, ttl=[1, 2, 3])
    for bad in (0, 2**53):
        with pytest.raises(rdmakv.InvalidError) as caught:
            either.put_many(items, ttl=[HOUR, bad])
        assert caught.value.stored == []
    with pytest.raises(TypeError):
        either.put_many(items, ttl="60")
    with pytest.raises(TypeError):
        either.get_many(items, renew=True)
    assert not list(client.scan_keys())


def test_each_read_of_many_keys_renews_those_that_are_due(either, client, numpy):
    rows = numpy.ones((4, 2))
    client.put_tensors(KEYS, rows)
    size = client.info("k0").size

    def after(call, *into):
        client.expire_many(KEYS, [HOUR, 6 * HOUR, HOUR, None])
        assert getattr(either, call)(KEYS, *into, renew=10 * HOUR)
        return hours(client)

    buffers = [bytearray(size) for _ in KEYS]
    for call in (["get_many"], ["get_many_into", buffers], ["get_tensors_into", rows]):
        assert after(*call) == [10, 6, 10, None], call
    for call in (
        ["count_leading"],
        ["get_leading"],
        ["get_leading_into", buffers],
        ["get_leading_tensors_into", rows],
    ):
        assert after(*call) == [10, 10, 10, None], call


def test_a_chain_is_renewed_only_as_far_as_its_first_miss(either, client):
    client.put_many({"k0": b"0", "k1": b"1", "k3": b"3"}, ttl=[8 * HOUR, HOUR, HOUR])
    assert either.get_leading(KEYS, renew=10 * HOUR) == [b"0", b"1"]
    assert hours(client)[::3] == [8, 1]
    assert 7.9 * HOUR < client.info("k1").ttl < client.info("k0").ttl


def test_reads_with_nothing_due_stay_one_sided_and_keep_versions(server, connect, one_sided):
    client = connect(server.url(one_sided))
    versions = client.put_many(dict.fromkeys(KEYS, b"v"), ttl=6 * HOUR)
    before = client.client_stats()["requests"]
    for call in (client.get_many, client.get_leading):
        assert call(KEYS, renew=10 * HOUR) == [b"v"] * 4
    assert client.count_leading(KEYS, renew=10 * HOUR) == 4
    assert client.client_stats()["requests"] == before
    assert [client.info(key).version for key in KEYS] == versions


def test_a_read_stands_if_its_renewal_fails(server, client):
    client.put("key", b"value", ttl=HOUR)
    server.freeze()
    client.timeout = 0.05
    assert client.get_many(["key"], renew=10 * HOUR) == [b"value"]


# ---- The back ends


class Plugin:
    def __init__(self, cleanup, url, **settings):
        self.connector = Connector(url=url, timeout=PATIENCE_S, **settings)
        cleanup.callback(self.connector.close)

    def run(self, name, *arguments):
        getattr(self.connector, "submit_batch_" + name)(*arguments)
        while not (completions := self.connector.drain_completions()):
            assert select.select([self.connector.event_fd()], [], [], PATIENCE_S)[0]
        return completions[0][3]

    def settle(self):
        wait_until(self.connector._cache.renewer.is_idle, "the renewals have ended")


NAMES = ["lmcache-l2/" + key for key in KEYS]


def test_a_back_end_keeps_the_head_of_a_growing_chain_longest(server, client, cleanup):
    plugin = Plugin(cleanup, server.url("local"), ttl=2 * HOUR)
    plugin.run("set", KEYS[:2], [b""] * 2)
    assert plugin.run("exists", KEYS) == [True, True, False, False]
    plugin.run("set", KEYS[2:], [b""] * 2)
    plugin.settle()
    assert hours(client, NAMES) == [5, 5, 2, 2]
    assert plugin.run("exists", KEYS[:2]) == [True, True]
    plugin.settle()
    assert server.stat("requests_expire") == 2

    for use in (
        lambda: plugin.run("get", KEYS[:2], [bytearray(), bytearray()]),
        lambda: plugin.run("set", KEYS[:2], [b""] * 2),
        lambda: plugin.connector.touch(KEYS[:2]),
    ):
        client.expire_many(NAMES, HOUR)
        use()
        plugin.settle()
        assert hours(client, NAMES) == [5, 5, 1, 1]


def test_a_back_end_does_not_wait_for_its_renewals(server, client, cleanup):
    plugin = Plugin(cleanup, server.url("local"), ttl=2 * HOUR)
    plugin.run("set", KEYS, [b""] * 4)
    server.freeze()
    assert plugin.run("exists", KEYS) == [True] * 4
    server.thaw()
    plugin.settle()
    assert hours(client, NAMES) == [5] * 4


def test_renewal_can_be_turned_off_and_ends_at_a_read_only_secret(
    serve, connect, cleanup, folder, caplog
):
    for name in ("writer", "reader"):
        (folder / name).write_text(name * 8)
        (folder / name).chmod(0o600)
    server = serve(secret_file=folder / "writer", read_only_secret_file=folder / "reader")
    url = server.url("local")
    off = Plugin(cleanup, url, ttl=HOUR, renew=False, secret_file=folder / "writer")
    assert off.run("set", KEYS, [b""] * 4) == off.run("exists", KEYS) == [True] * 4
    assert off.connector._cache.renewer is None

    reader = Plugin(cleanup, url, ttl=HOUR, secret_file=folder / "reader")
    for _ in range(2):
        assert reader.run("exists", KEYS) == [True] * 4
        reader.settle()
    assert server.stat("requests_expire") == 4
    assert "TTLs not renewed: DeniedError" in caplog.text
    with pytest.raises(rdmakv.DeniedError):
        connect(url, secret_file=folder / "reader").get_many(NAMES, renew=10 * HOUR)
    with pytest.raises(TypeError):
        Connector(url=url, renew="no")
