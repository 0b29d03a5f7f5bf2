"""Threads, processes, signals and asyncio."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import rdmakv

from harness import PATIENCE_S, Status

MIB = 1 << 20


def is_held(buffer):
    try:
        buffer.append(0)
    except BufferError:
        return True
    del buffer[-1]
    return False


def is_busy(client):
    """Whether another thread is in a call."""
    client.timeout = 0.01
    try:
        client.client_stats()
    except rdmakv.TimedOutError as error:
        return "its own client" in str(error)
    finally:
        client.timeout = PATIENCE_S
    return False


@contextlib.contextmanager
def blocked_thread(server, client):
    """Has another thread wait in a call on `client`, which it cannot do if it keeps the GIL."""
    server.freeze()
    value = bytearray(b"late")
    entered = threading.Event()

    def put():
        # From this event on, the thread keeps the GIL until it is inside the library.
        sys.setprofile(lambda _, __, function: function == client._run and entered.set())
        return client.put("blocked", value)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE_S)
    with ThreadPoolExecutor(1) as pool:
        try:
            call = pool.submit(put)
            assert entered.wait(PATIENCE_S)
            assert is_held(value)
            assert is_busy(client)
            yield
        finally:
            sys.setswitchinterval(interval)
            server.thaw()
        assert call.result()
    assert not is_held(value)


@contextlib.contextmanager
def ctrl_c():
    """Requires that the block ends by a SIGINT, sent once it has had time to begin waiting."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            timer.start()
            yield
        assert caught.value.__context__ is None, "the call had failed before the signal was seen"
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("way", ["local", "tcp"])
def test_threads_share_a_client(server, connect, way):
    client = connect(server.url(way))

    def work(number):
        for round_ in range(40):
            value = bytes([number, round_]) * (200_000 if round_ % 10 == 0 else 10)
            client.put(f"t{number}", value)
            assert client.get(f"t{number}") == value
            assert client.get_many([f"t{number}"] * 2) == [value] * 2
            client.increment("count")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert client.get("count") == b"160"


def test_waiting_for_another_threads_call_has_a_deadline_and_can_be_interrupted(server, client):
    with blocked_thread(server, client), ctrl_c():
        client.get("k")
    assert client.get("blocked") == b"late"


def test_ctrl_c_ends_a_blocked_call_and_the_client_goes_on(server, connect, transport):
    client = connect(server.url(transport), timeout=10 * PATIENCE_S)
    client.put("k", b"1")
    value = bytearray(MIB // 4)
    server.freeze()
    for call in (lambda: client.put("long", value), client.ping, lambda: next(client.scan())):
        with ctrl_c():
            call()
    with ctrl_c():
        connect(server.url("tcp"), timeout=10 * PATIENCE_S)
    assert not is_held(value)
    value[:] = b"\1" * len(value)
    server.thaw()
    assert client.put("k", b"2")
    assert client.get("k") == b"2"
    assert client.get("long") in (None, bytes(len(value)))


def test_a_signal_handler_cannot_reenter_the_client(server, client):
    server.freeze()
    before = signal.signal(signal.SIGALRM, lambda *_: client.get("k"))
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        with pytest.raises(RuntimeError, match="already in a call"):
            try:
                client.ping()
            finally:
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def run_child(method, target, *arguments):
    child = multiprocessing.get_context(method).Process(target=target, args=arguments)
    child.start()
    return child


def succeeds(child):
    child.join(PATIENCE_S)
    child.kill()
    return child.exitcode == 0


def test_a_forked_child_gets_its_own_connection(server, connect, transport):
    client = connect(server.url(transport))
    client.put("k", b"parent")
    scan = client.scan()

    def child():
        assert client.get("k") == b"parent"
        client.put("k", b"child")
        with pytest.raises(rdmakv.ForkedError):
            next(scan)
        client.close()

    assert succeeds(run_child("fork", child))
    assert client.get("k") == b"child"
    assert client.put("k", b"again")
    assert client.client_stats()["reconnects"] == 0


def test_a_fork_during_another_threads_call_leaves_the_child_a_working_client(server, client):
    with blocked_thread(server, client):
        child = run_child("fork", client.increment, "n")
    assert succeeds(child)
    assert client.get("n") == b"1"


def test_a_client_can_be_passed_to_a_spawned_process(client):
    assert succeeds(run_child("spawn", rdmakv.Client.increment, client, "n"))
    assert client.get("n") == b"1"


def in_asyncio(url, body):
    async def main():
        async with rdmakv.AsyncClient(url, timeout=PATIENCE_S) as client:
            await body(client)

    asyncio.run(main())


def test_each_coroutine_does_what_its_blocking_twin_does(server):
    async def body(client):
        version = await client.put("k", b"value", ttl=100)
        item = await client.get_item("k", length=2)
        assert (item.value, item.size, item.version) == (b"va", 5, version)
        assert await client.expire("k", None)
        assert (await client.info("k")).ttl is None
        assert await client.increment("n", 5) == 5
        assert await client.put_many({"a": b"1"}) == [(await client.info("a")).version]
        assert await client.put_many_from(["b"], b"2") == [(await client.info("b")).version]
        assert await client.put_many({"a": b"x"}, if_absent=True) == [None]
        rows = bytearray(2)
        await client.register(rows)
        assert await client.get_many_into(["b", "a"], rows) == [1, 1]
        await client.unregister(rows)
        assert rows == b"21"
        assert await client.count_leading(["a", "x", "b"]) == 1
        assert [await client.delete("a"), await client.exists("a")] == [True, False]
        assert await client.delete_many(["b", "a"]) == [True, False]
        assert {key: value async for key, value in client.scan()} == {b"k": b"value", b"n": b"5"}
        assert [key async for key in client.scan_keys("n")] == [b"n"]
        failures = await asyncio.gather(
            client.get(""), client.get("k" * 4097), client.increment("k"), return_exceptions=True
        )
        assert ["4097" in str(failure) for failure in failures] == [False, True, False]
        assert isinstance(failures[2], rdmakv.NotANumberError)
        await client.ping()
        await client.delete_all()
        assert (await client.server_stats())["keys"] == 0

    in_asyncio(server.url("tcp"), body)


def test_more_tasks_than_the_library_takes_wait_their_turn(server):
    async def body(client):
        sums = await asyncio.gather(*(client.increment("n") for _ in range(4500)))
        assert sorted(sums) == list(range(1, 4501))

    in_asyncio(server.url("local"), body)


def test_a_cancelled_get_leaves_its_buffer_alone(server, transport):
    async def body(client):
        size = 16 * MIB if transport == "local" else MIB
        await client.put("long", b"\1" * size)
        into = bytearray(size)
        await client.register(into)
        if transport == "tcp":
            server.freeze()
        task = asyncio.ensure_future(client.get_into("long", into))
        await asyncio.sleep(0)
        assert is_held(into) and not task.done()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await client.unregister(into)
        assert not is_held(into)
        into[:] = bytes(size)
        server.thaw()
        assert await client.put("k", b"1")
        assert await client.get("k") == b"1"
        assert into == bytes(size)

    in_asyncio(server.url(transport), body)


def test_closing_ends_the_calls_in_flight(server):
    async def body(client):
        server.freeze()
        value = bytearray(10)
        calls = client.put("k", value), client.delete("k"), client.increment("n")
        writes = [asyncio.ensure_future(call) for call in calls]
        reads = [asyncio.ensure_future(call) for call in (client.get("k"), client.exists("k"))]
        await asyncio.sleep(0)
        assert is_held(value)
        assert client.closed is False
        await client.close()
        assert client.closed is True
        for task in writes:
            with pytest.raises(rdmakv.OutcomeUnknownError, match="closed") as caught:
                await task
            assert caught.value.status == Status.OUTCOME_UNKNOWN
        for task in reads:
            with pytest.raises(rdmakv.AbandonedError, match="closed"):
                await task
        assert not is_held(value)
        with pytest.raises(rdmakv.InvalidError, match="closed"):
            await client.get("k")

    in_asyncio(server.url("tcp"), body)
