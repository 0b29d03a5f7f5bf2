"""Buffers: which are taken, how long they are held, and that nothing is left behind."""

import contextlib
import ctypes
import gc
import os
import sys
import weakref

import pytest
import rdmakv


@pytest.fixture
def numpy():
    import numpy  # not at the top, where the lab would pay for it

    return numpy


def test_rows_go_to_and_from_one_array(client, numpy):
    keys = [f"e{i}" for i in range(1000)]
    table = numpy.random.default_rng(1).random((1000, 768), numpy.float32)
    assert all(client.put_many_from(keys, table))
    assert client.get("e7") == table[7].tobytes()
    out = numpy.zeros_like(table)
    sizes = client.get_many_into(keys, out)
    assert sizes == [3072] * 1000
    assert len(set(map(id, sizes))) == 1
    assert (out == table).all()


def test_arrays_are_taken_as_their_bytes_or_refused(client, numpy):
    times = numpy.array(["2020-01-01", "2021-01-01"], "datetime64[D]")
    client.put("times", times)
    head, tail = numpy.zeros(1, times.dtype), numpy.zeros(1, [("Odd", "i8")])
    assert client.get_into("times", [head, tail]) == 16
    assert head.tobytes() + tail.tobytes() == times.tobytes()
    with pytest.raises(TypeError, match="Python objects"):
        client.put("k", numpy.array([None, 1]))


def test_registered_memory_is_held_until_it_is_unregistered_or_the_client_closes(client, numpy):
    pool = bytearray(4096)
    client.register(pool)
    with pytest.raises(BufferError):
        pool.clear()
    with pytest.raises(rdmakv.InvalidError, match="registered already"):
        client.register(memoryview(pool)[1:])
    client.unregister(pool)
    pool.clear()

    array = numpy.zeros(4096)
    watch = weakref.ref(array)
    client.register(array)
    del array
    assert watch() is not None
    client.close()
    assert watch() is None


def test_a_failed_call_lets_go_of_its_buffer_though_its_traceback_lives(client):
    client.put("k", b"12345")
    into = bytearray(1)
    with pytest.raises(rdmakv.BufferTooSmallError) as _kept:
        client.get_into("k", into)
    into.extend(b"1234")
    assert client.get_into("k", into) == 5


def test_loans_leak_nothing(client, numpy):
    client.put("k", bytes(32))
    grid = numpy.zeros((2, 8))

    def work():
        for _ in range(1000):
            client.put("k", grid[:, :2])
            client.get_many_into(["k", "absent"], grid[:, :4])
            with contextlib.suppress(ValueError):
                client.get_into("k", [grid[0, ::2], grid[1]])
        gc.collect()
        return sys.getrefcount(grid), sys.getallocatedblocks()

    before, after = work(), work()
    assert after[0] == before[0]
    assert after[1] - before[1] < 500


def heap_bytes():
    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Info
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # mapped, and in use


def test_a_million_calls_leak_nothing(server, client):
    key, value, rows = "the key", bytes(100), bytearray(200)
    client.put(key, value)

    def work(rounds):
        for _ in range(rounds):
            for _ in range(200):
                client.get(key)
                client.get(b"absent")
            for _ in range(25):
                client.get_into(key, rows)
                client.get_many((key, "absent"))
                client.get_many_into((key, key), rows)
                client.info(key)
            client.put(key, [value])
            client.register(rows)
            client.unregister(rows)
            client.client_stats()
            next(client.scan())
            for keys, into in ((("",), rows), ((key, 1), rows), ((key, key), [rows, value])):
                try:
                    client.get_many_into(keys, into)
                except (rdmakv.InvalidError, TypeError):
                    continue
                pytest.fail("it was not refused")
        for _ in range(rounds // 20):
            rdmakv.Client(server.url("local")).get(key)

    def census():
        gc.collect()
        descriptors = [os.readlink(entry) for entry in os.scandir("/proc/self/fd")]
        exact = [*map(sys.getrefcount, (key, value, rows, client)), *sorted(descriptors)]
        return exact, sys.getallocatedblocks(), heap_bytes()

    work(100)
    exact, blocks, heap = census()
    work(2000)
    after = census()
    assert after[0] == exact
    # The rarest calls run 2,000 times, so one smallest block each would show.
    assert after[1] - blocks < 500
    assert after[2] - heap < 2000 * 16
