"""Chains, batches that fail midway, and long batches and scans under asyncio."""

import asyncio
import gc
import time

import pytest
import rdmakv
from rdmakv._transfer import SLICE_KEYS

from harness import PATIENCE_S

LONG = [f"key:{i}" for i in range(3 * SLICE_KEYS + 5)]


def in_asyncio(url, body, timeout=PATIENCE_S):
    async def main():
        async with rdmakv.AsyncClient(url, timeout=timeout) as client:
            await body(client)

    asyncio.run(main())


def test_a_chain_is_fetched_as_far_as_its_first_hole(either):
    either.put_many({"a": b"11", "b": b"22", "d": b"too long for a row"})
    assert either.get_leading(iter("abcd")) == [b"11", b"22"]
    assert either.get_leading(["a", "b"]) == [b"11", b"22"]
    assert either.get_leading(["c", "a"]) == either.get_leading([]) == []
    rows = bytearray(8)
    assert either.get_leading_into(list("abcd"), rows) == 2
    assert rows == b"1122\0\0\0\0"
    assert either.get_leading_into(list("cabd"), rows) == 0
    with pytest.raises(rdmakv.BufferTooSmallError):
        either.get_leading_into(list("abdc"), rows)
    with pytest.raises(ValueError, match="'a' has 2 bytes, but a row has 4"):
        either.get_leading_into(["a", "c"], rows)
    with pytest.raises(ValueError, match="2 keys but 1 buffers"):
        either.get_leading_into(["a", "c"], [rows])


def test_a_key_that_goes_during_the_call_ends_the_chain(server, client, transport):
    class Raced(rdmakv.Client):
        def _run(self, batch):
            super()._run(batch)
            client.delete("b")
            client.put("c", b"too long for a row")
            return batch

    with Raced(server.url(transport), timeout=PATIENCE_S) as raced:
        client.put_many({"a": b"1", "b": b"2", "c": b"3"})
        assert raced.get_leading(["a", "b", "c"]) == [b"1"]
        client.put_many({"a": b"1", "b": b"2", "c": b"3"})
        assert raced.get_leading_into(["a", "b", "c"], bytearray(3)) == 1


def test_a_batch_that_fails_midway_says_which_keys_it_stored(either):
    either.put("old", b"0")
    items = {"a": b"1", "old": b"1", "huge": bytes(40 << 20), b"z": b"1"}
    with pytest.raises(rdmakv.TooLargeError) as caught:
        either.put_many(items, if_absent=True)
    assert (caught.value.stored, caught.value.unknown) == (["a", b"z"], [])
    assert either.get_many(items) == [b"1", b"0", None, b"1"]
    with pytest.raises(rdmakv.InvalidError, match="ttl") as caught:
        either.put_many(items, ttl=-1)
    assert caught.value.stored == caught.value.unknown == []
    with pytest.raises(rdmakv.InvalidError) as caught:
        either.put_many_from([*LONG[:3000], "", *LONG[3000:]], bytes(len(LONG) + 1))
    assert caught.value.stored == LONG
    assert either.count_leading(LONG) == len(LONG)


def test_writes_with_no_reply_are_listed_as_unknown(server, connect):
    client = connect(server.url("tcp"))
    client.timeout = 0.1
    server.freeze()
    with pytest.raises(rdmakv.OutcomeUnknownError) as caught:
        client.put_many({"a": b"1", "b": b"2"})
    server.thaw()
    assert (caught.value.stored, caught.value.unknown) == ([], ["a", "b"])


def test_a_sliced_batch_has_one_deadline(server, client):
    async def body(asynchronous):
        server.freeze()
        with pytest.raises((rdmakv.OutcomeUnknownError, rdmakv.TimedOutError)) as caught:
            await asynchronous.put_many_from(LONG, bytes(len(LONG)))
        server.thaw()
        assert caught.value.stored == []
        assert caught.value.unknown and set(caught.value.unknown) <= set(LONG[:SLICE_KEYS])

    in_asyncio(server.url("tcp"), body, timeout=0.5)
    assert not any(client.exists_many(LONG[SLICE_KEYS:]))


def test_closing_between_slices_says_what_was_stored(server, client):
    async def body(asynchronous):
        task = asyncio.ensure_future(asynchronous.put_many_from(LONG, bytes(len(LONG))))
        while not client.exists(LONG[SLICE_KEYS]):
            await asyncio.sleep(0)
        await asynchronous.close()
        with pytest.raises(rdmakv.Error) as caught:
            await task
        stored, unknown = caught.value.stored, caught.value.unknown
        assert stored[:SLICE_KEYS] == LONG[:SLICE_KEYS] and all(client.exists_many(stored))
        assert not any(client.exists_many(set(LONG) - {*stored, *unknown}))

    in_asyncio(server.url("tcp"), body)


def test_a_sliced_batch_is_checked_whole_before_any_of_it_runs(server, numpy):
    async def body(client):
        with pytest.raises(TypeError, match="a key is"):
            await client.put_many_from([*LONG, 7], bytes(len(LONG) + 1))
        with pytest.raises(ValueError, match="equal rows"):
            await client.put_many_from(LONG, bytes(len(LONG) + 1))
        assert not any(await client.exists_many(LONG))
        buffers = [bytearray(4) for _ in LONG]
        gapped = list(numpy.zeros((len(LONG), 8), numpy.uint8)[:, ::2])
        for into in (buffers, gapped):
            assert await client.get_many_into(LONG, into) == [None] * len(LONG)
            with pytest.raises(ValueError, match="overlap") as caught:
                await client.get_many_into(LONG, [*into[:-1], into[0]])
            buffers[0].append(0)  # The traceback does not hold it.
            del caught

    in_asyncio(server.url("local"), body)


def test_a_cancelled_sliced_get_lets_go_of_its_buffer(server):
    async def body(client):
        into = bytearray(len(LONG))
        server.freeze()
        task = asyncio.ensure_future(client.get_many_into(LONG, into))
        while not client._waiting:
            await asyncio.sleep(0)
        with pytest.raises(BufferError):
            into.append(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        into.append(0)
        server.thaw()

    in_asyncio(server.url("tcp"), body)


@pytest.mark.parametrize("way", ["local", "tcp"])
def test_200000_keys_do_not_stall_the_loop(serve, numpy, way):
    keys = [f"key:{i}" for i in range(200_000)]
    table = numpy.arange(len(keys), dtype=numpy.int64)
    values = [row.tobytes() for row in table]
    items = dict(zip(keys, values, strict=True))
    into = numpy.zeros_like(table)

    async def watched(call):
        """By this thread's CPU time, which a busy machine does not stretch."""
        task = asyncio.ensure_future(call)
        longest, last = 0, time.thread_time()
        while not task.done():
            await asyncio.sleep(0)
            now = time.thread_time()
            longest, last = max(longest, now - last), now
        print(f"{call.__name__}: {1000 * longest:.1f} ms")
        assert longest < 0.04, call.__name__
        return task.result()

    async def body(client):
        assert all(await watched(client.put_many(items)))
        assert await watched(client.get_many(keys)) == values
        assert await watched(client.get_many_into(keys, into)) == [8] * len(keys)
        assert (into == table).all()
        assert await watched(client.delete_many(keys)) == [True] * len(keys)

    gc.freeze()  # A collection of what earlier tests left is no stall of the client's.
    try:
        in_asyncio(serve(memory="128M").url(way), body)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("ordered", [False, True])
def test_an_async_scan_goes_on_from_its_cursor(serve, connect, ordered):
    server = serve(durability="async")
    blocking = connect(server.url("local"))
    items = {b"k%04d" % i: b"%d" % i for i in range(1500)}
    blocking.put_many(items)

    async def body(client):
        scan = client.scan("k", ordered=ordered)
        assert scan.cursor == b""
        seen = dict([await anext(scan) for _ in range(700)])
        await scan.aclose()
        again = client.scan("k", ordered=ordered, cursor=scan.cursor)
        assert again.cursor == scan.cursor
        rest = [item async for item in again]
        assert seen | dict(rest) == items
        assert len(rest) <= 800 + 256
        assert list(blocking.scan("k", ordered=ordered, cursor=scan.cursor)) == rest
        keys = client.scan_keys("k", ordered=ordered, cursor=scan.cursor)
        assert [key async for key in keys] == [key for key, _ in rest]

    in_asyncio(server.url("tcp"), body)
