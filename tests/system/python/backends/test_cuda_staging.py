"""The staging of CUDA tensors, with stand-ins on the CPU. No GPU is used.

The stand-in for a stream does a copy as late as a real one may: when an event after it is waited
for. So a missing wait, or a slot that is reused too soon, gives wrong bytes.
"""

import asyncio
import contextlib

import pytest
import rdmakv
import torch
from rdmakv import _cuda

from harness import PATIENCE_S

ROW = 256  # floats
KEYS = [f"k{i}" for i in range(10)]


class Stream:
    def __init__(self):
        self.queue = []
        self.done = 0
        self.pinned = []

    def pending(self):
        return len(self.queue) - self.done

    def run_to(self, end):
        while self.done < end:
            target, source, inference = self.queue[self.done]
            with torch.inference_mode(inference):
                target.copy_(source)
            self.done += 1

    def record_event(self):
        return Event(self, len(self.queue))


class Event:
    def __init__(self, stream, end):
        self.query = lambda: stream.done >= end
        self.synchronize = lambda: stream.run_to(end)


class OnDevice(torch.Tensor):
    is_cuda, is_cpu, device = True, False, torch.device("cuda:0")
    stream = None

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function is not torch.Tensor.copy_:
            return super().__torch_function__(function, types, arguments, keywords)
        assert keywords == {"non_blocking": True}
        (host,) = (tensor for tensor in arguments if not isinstance(tensor, cls))
        assert host.untyped_storage().data_ptr() in [one.data_ptr() for one in cls.stream.pinned]
        cls.stream.queue.append((*map(on_host, arguments), torch.is_inference_mode_enabled()))
        return arguments[0]


def on_device(tensor):
    return tensor.as_subclass(OnDevice)


def on_host(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


@pytest.fixture(autouse=True)
def stream(monkeypatch):
    def empty(*arguments, pin_memory=False, **keywords):
        tensor = real_empty(*arguments, **keywords)
        if pin_memory:
            stream.pinned.append(tensor.fill_(0xEE))
        return tensor

    stream, real_empty = Stream(), torch.empty
    monkeypatch.setattr(OnDevice, "stream", stream)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(_cuda, "WINDOW_BYTES", 2 * 4 * ROW)
    yield stream
    assert stream.pending() == 0


@pytest.mark.parametrize("form", [on_device, lambda rows: list(on_device(rows))])
def test_the_device_copies_one_window_while_another_travels(server, stream, form):
    class Watched(rdmakv.Client):
        def _run(self, batch):
            overlapped.append(stream.pending() > 0)
            return super()._run(batch)

    table, into = torch.randn(10, ROW), torch.zeros(10, ROW)
    with Watched(server.url("tcp"), timeout=PATIENCE_S) as client:
        overlapped = []
        assert all(client.put_many_from(KEYS, form(table)))
        assert overlapped == [True, True, True, True, False]
        assert [slot.numel() for slot in stream.pinned] == [_cuda.WINDOW_BYTES] * 2
        overlapped = []
        assert client.get_many_into(iter(KEYS), form(into)) == [4 * ROW] * 10
        assert overlapped == [False, True, True, True, True]
        assert torch.equal(into, table)
        assert client.get_many(KEYS) == [row.numpy().tobytes() for row in table]


@pytest.mark.parametrize("form", [on_device, lambda rows: list(on_device(rows))])
def test_only_whole_hits_reach_the_device(client, form):
    table, into = torch.randn(10, ROW), torch.zeros(10, ROW)
    client.put_many_from(KEYS, table)
    client.delete("k2")
    client.put_many({"k5": bytes([1]) * 4, "k7": bytes([1]) * 8 * ROW})
    with pytest.raises(ValueError, match="k5"):
        client.get_many_into(KEYS, form(into))
    table[[2, 5, 7]] = 0
    assert torch.equal(into, table)
    with pytest.raises(ValueError, match="must fill"):
        client.get_into("k0", on_device(into[2]), length=8)
    assert not into[2].any()
    assert client.get_leading_into(KEYS, form(into.zero_())) == 2
    assert torch.equal(into[:2], table[:2]) and not into[2:].any()


def test_one_value_may_mix_strided_device_tensors_with_host_buffers(client):
    cache, tail = torch.randn(4, 6).bfloat16(), bytearray(3)
    value = ((on_device(cache)[:, :3], on_device(cache)[:0]), b"end")
    version = client.put("k", value)
    assert client.put("k", value, if_version=version + 1) is None
    with torch.inference_mode():
        into = torch.zeros(4, 6, dtype=torch.bfloat16)
        target = on_device(into)[:, 3:]
        assert client.get_into("k", [[target], tail]) == 27
    assert torch.equal(into[:, 3:], cache[:, :3]) and not into[:, :3].any()
    assert tail == b"end"


def test_a_tensor_of_another_type_never_reaches_the_device(client):
    stored = torch.randn(2, ROW).bfloat16()
    client.put_tensors(["a", "b"], on_device(stored))
    wrong, right = torch.zeros(2, ROW, dtype=torch.float16), torch.zeros_like(stored)
    with pytest.raises(rdmakv.TensorMismatchError, match="holds bfloat16"):
        client.get_tensors_into(["a", "b"], on_device(wrong))
    assert not wrong.any()
    assert client.get_leading_tensors_into(["a", "b"], on_device(right)) == 2
    assert torch.equal(right, stored)


def test_bad_arguments_are_refused_before_any_copy(client, stream):
    rows = on_device(torch.zeros(10, ROW))
    for into, words in [
        ([*rows[:9], rows[0]], "overlap"),
        (rows[0].expand(10, ROW), "overlap"),
        (rows[:9], "9 rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            client.get_many_into(KEYS, into)
    with pytest.raises(TypeError, match="a key is"):
        client.put_many_from([*KEYS[:9], 9], rows)
    with pytest.raises(ValueError, match="CUDA"):
        client.register(rows)
    assert not stream.queue and not any(client.exists_many(KEYS))


def test_a_staged_put_that_fails_says_what_it_stored(client):
    with pytest.raises(rdmakv.InvalidError) as caught:
        client.put_many_from([*KEYS[:4], "", *KEYS[5:]], on_device(torch.ones(10, ROW)))
    assert caught.value.stored == KEYS[:4] + KEYS[5:]


def test_asyncio_stages_too_and_a_cancelled_call_leaves_no_copy_behind(server, stream):
    table, into = torch.randn(10, ROW), torch.zeros(10, ROW)

    async def main():
        async with rdmakv.AsyncClient(server.url("tcp"), timeout=PATIENCE_S) as client:
            await client.put_many_from(KEYS, on_device(table))
            await client.get_many_into(KEYS, on_device(into))
            assert torch.equal(into, table)
            await client.put("one", on_device(table[3]))
            assert await client.get_into("one", on_device(into[0])) == 4 * ROW
            assert torch.equal(into[0], table[3])
            server.freeze()
            task = asyncio.ensure_future(client.put_many_from(KEYS, on_device(table)))
            while not client._waiting:
                await asyncio.sleep(0.001)
            assert stream.pending()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert not stream.pending()
            server.thaw()

    asyncio.run(main())
