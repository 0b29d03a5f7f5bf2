"""PyTorch's tensors as values. ./dev test runs this on Debian's PyTorch, whose tensors are staged,
and ./dev test backends on a current one, whose memory is held."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import rdmakv
from rdmakv._cache import Cache, Lane
from rdmakv._native import OP_GET, Batch

from harness import PATIENCE_S, wait_until

LONG = 1 << 20  # floats; the allocator unmaps so much when it is freed


@pytest.fixture
def torch():
    import torch  # not at the top, where the lab would pay for it

    torch.set_num_threads(1)  # Other tests fork, which OpenMP's threads do not survive.
    return torch


def storage_of(tensor):
    if hasattr(tensor, "untyped_storage"):
        return tensor.untyped_storage()
    return tensor.storage().untyped()


def can_be_held(tensor):
    return hasattr(storage_of(tensor), "_swap_data_ptr_")


def assert_resizable(tensor):
    storage = storage_of(tensor)
    for size in (2 * storage.nbytes(), 0):
        storage.resize_(size)
        assert storage.nbytes() == size


def in_asyncio(server, body):
    async def main():
        async with rdmakv.AsyncClient(server.url("tcp"), timeout=PATIENCE_S) as client:
            await body(client)

    asyncio.run(main())


async def in_flight(server, *calls):
    """Gives their tasks, which wait until the server is thawed."""
    server.freeze()
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.sleep(0)
    assert not any(task.done() for task in tasks)
    return tasks


def test_a_tensor_of_any_type_goes_there_and_back(client, torch):
    names = "bool uint8 int64 bfloat16 float16 float32 complex64 float8_e4m3fn".split()
    for dtype in (getattr(torch, name) for name in names if hasattr(torch, name)):
        source = (torch.rand(4, 20_000) * 3).round().to(dtype)
        target = torch.zeros(4, 20_000, dtype=dtype)
        size = source.element_size()
        client.put_many_from(list("abcd"), source)
        assert client.get_many_into(list("dcba"), target) == [20_000 * size] * 4
        assert torch.equal(target.view(torch.uint8), source.view(torch.uint8).flip(0))
        client.put("one", source[1, 7])
        assert client.get("one") == client.get_item("b", offset=7 * size, length=size).value
    client.put("none", torch.zeros(0, 3))
    assert client.get_into("none", torch.zeros(0)) == 0


def test_a_tensor_needs_a_row_for_each_key(client, torch):
    for call in (client.put_many_from, client.get_many_into):
        with pytest.raises(ValueError, match="3 keys, but the array has 4 rows"):
            call(list("abc"), torch.zeros(4, 6))
    assert not any(client.exists_many(list("abc")))


def test_a_value_that_does_not_fill_its_tensors_is_no_hit(server, client, torch):
    client.put("k", [torch.ones(4, dtype=torch.float16)] * 2)
    for dtype, count in ((torch.float32, 4), (torch.uint8, 16)):
        pair = [torch.zeros(count, dtype=dtype) for _ in "kv"]
        with pytest.raises(ValueError, match="'k' gave 16 bytes, but .* take 32"):
            client.get_into("k", pair)
        with pytest.raises(ValueError, match="'k' gave 16 bytes"):
            client.get_many_into(["k"], [pair])
    with pytest.raises(ValueError, match="must be filled"):
        client.get_into("k", torch.zeros(8))
    assert client.get_into("k", torch.zeros(32, dtype=torch.uint8)) == 16

    async def body(client):
        with pytest.raises(ValueError, match="must be filled"):
            await client.get_into("k", pair)

    in_asyncio(server, body)


def test_a_view_with_gaps_is_filled_and_its_neighbours_are_left(server, client, torch):
    values = torch.arange(12.0).reshape(3, 4)
    client.put("k", values)
    client.put_many_from(list("abc"), values)
    cache = torch.full((3, 16), -1.0)
    assert client.get_into("k", cache[:, :4]) == 48
    assert client.get_many_into(["a", "absent", "c"], cache[:, 4:8]) == [16, None, 16]
    assert client.get_into("absent", cache[:, 8:12]) is None
    in_asyncio(server, lambda client: client.get_into("k", cache[:, 12:]))
    expected = torch.cat([values, values, torch.full((3, 4), -1.0), values], 1)
    expected[1, 4:8] = -1
    assert torch.equal(cache, expected)

    turned = torch.zeros(4, 3)
    client.get_into("k", turned.T)
    assert torch.equal(turned.T, values)
    room = torch.full((8,), 9, dtype=torch.uint8)
    client.put("short", b"\1\2")
    assert client.get_into("short", room[::2]) == 2
    assert room.tolist() == [1, 9, 2, 9, 9, 9, 9, 9]


def test_a_view_is_stored_and_read_as_the_values_that_it_shows(client, torch):
    grid, waves = torch.rand(3, 4), torch.randn(5, dtype=torch.complex64)
    for view in (grid.T, grid[:, 1], grid[0].expand(2, 4), waves.conj(), waves.conj().imag):
        client.put("k", view)
        plain = torch.zeros(view.shape, dtype=view.dtype)
        client.get_into("k", plain)
        assert torch.equal(plain, view)
    client.put("k", waves)
    target = torch.zeros_like(waves).conj()
    client.get_into("k", target)
    assert torch.equal(target, waves)


def test_memory_that_would_be_written_twice_is_refused(client, torch):
    client.put("k", torch.ones(8))
    row = torch.zeros(6)
    for into in (row[:4].expand(2, 4), row.unfold(0, 4, 2), [row[2:], row[:4]]):
        with pytest.raises(ValueError, match="overlap"):
            client.get_into("k", into)
    assert not row.any()


def test_tensors_without_plain_memory_are_refused(client, torch):
    freed = torch.ones(1000)
    storage_of(freed).resize_(0)
    for tensor, words in [
        (torch.zeros(2, device="meta"), "on meta"),
        (torch.eye(2).to_sparse(), "sparse"),
        (freed, "storage was freed"),
    ]:
        for call in (client.put, client.get_into):
            with pytest.raises(ValueError, match=words):
                call("k", tensor)
    with pytest.raises(ValueError, match="not contiguous"):
        client.register(torch.zeros(2, 3).T)
    assert "k" not in client


@pytest.mark.parametrize("gaps", [False, True])
def test_backward_refuses_a_tensor_that_was_read_into_since(client, torch, gaps):
    client.put_many({"a": torch.ones(4), "b": torch.full((4,), 2.0)})
    weights = torch.ones(4, requires_grad=True)
    batch = torch.zeros(8)[::2] if gaps else torch.zeros(4)
    client.get_into("a", batch)
    first = (weights * batch).sum()
    client.get_into("b", batch)
    second = (weights * batch).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward()
    client.put("copy", batch)  # which changes nothing
    second.backward()
    assert weights.grad.tolist() == [2] * 4


def test_backward_refuses_a_graph_that_was_built_during_a_get(server, client, torch):
    client.put("k", torch.ones(4))
    weights, batch = torch.ones(4, requires_grad=True), torch.zeros(4)

    async def body(client):
        (task,) = await in_flight(server, client.get_into("k", batch))
        loss = (weights * batch).sum()
        server.thaw()
        await task
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    in_asyncio(server, body)


def test_a_parameter_is_loaded_but_a_result_with_a_history_is_refused(client, torch):
    weights = torch.nn.Parameter(torch.zeros(2, 4))
    client.put("k", torch.ones(4, requires_grad=True) * 3)
    client.get_many_into(["k", "k"], weights)
    client.get_into("k", weights[1])
    result = weights * 2
    for into in (result[0], result.view(8)[::2]):
        with pytest.raises(ValueError, match="need gradients"):
            client.get_into("k", into)
    assert result.tolist() == [[6] * 4] * 2


def test_inference_mode_is_no_obstacle(client, torch):
    client.put("k", torch.ones(4))
    normal = torch.zeros(3, 4)
    with torch.inference_mode():
        frozen = torch.zeros(3, 4)
        client.get_into("k", normal[0])
        client.get_into("k", normal[1:, :2])
    client.get_into("k", frozen[0])
    client.get_into("k", frozen[1:, :2])
    assert normal.tolist() == frozen.tolist() == [[1] * 4, [1, 1, 0, 0], [1, 1, 0, 0]]


def test_storage_can_be_resized_and_freed_once_a_call_has_ended(client, torch):
    def refused(tensor):
        with pytest.raises(ValueError) as caught:
            client.get_into("k", [tensor, torch.zeros(1)])
        return caught  # with its traceback

    for call in (
        lambda tensor: client.put("k", tensor),
        lambda tensor: client.get_into("k", tensor),
        lambda tensor: client.get_many_into(["absent"] * 2, [tensor[:2], tensor[2:]]),
        lambda tensor: (client.register(tensor), client.unregister(tensor)),
        refused,
    ):
        tensor = torch.ones(4)
        _kept = call(tensor)
        assert_resizable(tensor)

    watch = weakref.ref(tensor := torch.ones(4))
    client.register(tensor)
    client.close()
    assert_resizable(tensor)
    del tensor
    assert watch() is None


def test_shared_memory_stays_shared_and_is_read_into(client, torch):
    client.put("k", torch.ones(4))
    tensor = torch.zeros(2, 4).share_memory_()
    client.get_into("k", tensor[0])
    client.register(tensor)
    with pytest.raises(rdmakv.InvalidError, match="registered already"):
        client.register(tensor[1])
    client.get_into("k", tensor[1])
    assert tensor.is_shared() and tensor.all()
    client.unregister(tensor)


def test_slices_that_overlap_are_refused(client, torch):
    client.put_many({"a": torch.ones(2, 4), "b": torch.full((2, 4), 2.0)})
    cache = torch.zeros(2, 8)
    with pytest.raises(ValueError, match="overlap"):
        client.get_many_into(["a", "b"], [cache[:, :4], cache[:, 2:6]])
    assert client.get_many_into(["a", "b"], [cache[:, :4], cache[:, 4:]]) == [32, 32]
    assert cache.tolist() == [[1] * 4 + [2] * 4] * 2


def test_a_numpy_view_from_while_it_was_held_keeps_its_memory(client, torch):
    tensor = torch.ones(LONG)
    client.register(tensor)
    view = tensor.numpy()
    if can_be_held(tensor):
        client.unregister(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        storage_of(tensor).resize_(0)
    assert view.sum() == LONG


def test_a_registered_tensor_may_move(client, torch):
    client.put("k", torch.ones(LONG))
    tensor = torch.zeros(LONG)
    client.register(tensor)
    tensor.share_memory_()
    assert client.get_into("k", tensor) and tensor.all()
    if can_be_held(tensor):
        client.unregister(tensor)
    with pytest.raises(rdmakv.InvalidError, match="registered"):
        client.unregister(tensor)


def test_a_tensor_that_moves_during_a_call_gets_and_gives_its_value(server, client, torch):
    value = torch.rand(LONG)
    client.put("k", value)

    async def body(client):
        source, target = value.clone(), torch.zeros(LONG)
        put, get = await in_flight(server, client.put("copy", source), client.get_into("k", target))
        source.share_memory_()
        target.share_memory_()
        server.thaw()
        assert await put and await get == 4 * LONG
        assert torch.equal(target, value)
        assert await client.get("copy") == await client.get("k")

    in_asyncio(server, body)


def test_calls_side_by_side_keep_their_values_apart(server, torch):
    async def body(client):
        for _ in range(2):
            rows = torch.rand(3, LONG // 2)
            await asyncio.gather(*map(client.put, "abc", rows))
            copy = torch.zeros_like(rows)
            await asyncio.gather(*map(client.get_into, "abc", copy))
            assert torch.equal(copy, rows)

    in_asyncio(server, body)


def test_a_tensor_may_move_while_another_thread_waits_for_it(server, client, connect, torch):
    client.put("k", torch.ones(LONG))
    remote, target = connect(server.url("tcp")), torch.zeros(LONG)
    batch = Batch(OP_GET, ["k"], [target])  # as get_into() does, before it waits
    server.freeze()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(remote._run, batch)
        wait_until(call.running, "the call begins")
        target.share_memory_()
        server.thaw()
        assert call.result().sizes() == [4 * LONG]
    assert target.all()


def test_storage_is_either_kept_during_a_get_or_its_loss_is_reported(server, client, torch):
    client.put("k", torch.ones(LONG))

    async def body(client):
        pool = torch.zeros(2, LONG)
        first, second = await in_flight(server, *(client.get_into("k", row) for row in pool))
        first.cancel()
        await asyncio.wait([first])
        if can_be_held(pool):
            with pytest.raises(RuntimeError, match="not resizable"):
                storage_of(pool).resize_(0)
            server.thaw()
            assert await second and pool[1].all()
            assert_resizable(pool)
        else:
            storage_of(pool).resize_(0)
            server.thaw()
            with pytest.raises(ValueError, match="storage was freed"):
                await second

    in_asyncio(server, body)


def test_a_tensor_that_is_dropped_or_given_other_storage_during_a_get(server, client, torch):
    client.put("k", torch.ones(LONG))

    async def body(client):
        into = [torch.zeros(LONG // 2) for _ in "ab"]
        (task,) = await in_flight(server, client.get_into("k", into))
        kept = into[0].set_(torch.zeros(3))
        into.clear()
        gc.collect()
        server.thaw()
        assert await task == 4 * LONG
        assert kept.tolist() == [0, 0, 0]

    in_asyncio(server, body)


def test_a_call_that_is_cancelled_or_never_starts_lets_go_of_its_tensor(server, client, torch):
    client.put("k", torch.ones(LONG))

    async def cancel(call, tensor):
        (task,) = await in_flight(server, call("k", tensor))
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as _kept:
            await task
        assert_resizable(tensor)
        server.thaw()

    async def body(client):
        await cancel(client.get_into, torch.zeros(LONG))
        await cancel(client.put, torch.ones(LONG))
        assert len(await client.get("k")) == 4 * LONG
        connecting = rdmakv.AsyncClient(server.url("tcp"))
        await cancel(connecting.get_into, torch.zeros(LONG))
        await connecting.close()
        with pytest.raises(rdmakv.InvalidError, match="closed") as _kept:
            await connecting.put("k", tensor := torch.ones(4))
        assert_resizable(tensor)

    in_asyncio(server, body)


def test_a_cache_takes_a_short_value_as_one_miss(server, client, torch):
    client.put_many({"short": torch.ones(2), "whole": torch.ones(4)})
    pages = torch.zeros(4, 2)
    lane = Lane(Cache(server.url("local")))
    found = lane.run(2, lambda: Batch(OP_GET, ["short", "whole"], list(pages.T)))
    lane.close()
    assert found == [False, True]
    assert pages.tolist() == [[0, 1]] * 4


def test_ctrl_c_while_a_tensor_is_filled_is_no_miss(server, client, torch, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    client.put("k", torch.ones(4))
    monkeypatch.setattr("rdmakv._tensors.TensorLoan._deliver", interrupt)
    lane, tensor = Lane(Cache(server.url("local"))), torch.zeros(4)
    with pytest.raises(KeyboardInterrupt) as _kept:
        lane.run(1, lambda: Batch(OP_GET, ["k"], [tensor]))
    lane.close()
    assert_resizable(tensor)


def test_times_and_counts_may_be_tensors(client, torch):
    client.put("k", b"value", ttl=torch.tensor(50 * 86400, dtype=torch.int32))
    assert client.info("k").ttl > 49 * 86400
    assert client.get_item("k", offset=torch.tensor(3)).value == b"ue"
    with pytest.raises(TypeError, match="ttl"):
        client.expire("k", torch.tensor(True))
