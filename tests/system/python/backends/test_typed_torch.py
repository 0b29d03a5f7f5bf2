"""Typed calls and DLPack, with PyTorch's tensors."""

import numpy
import pytest
import rdmakv
import torch


class Foreign:
    """An array of a library that offers only DLPack."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


def test_bfloat16_is_not_read_as_float16(client):
    stored = torch.randn(4, 8).bfloat16()
    client.put_tensor("k", stored)
    half = torch.empty(4, 8, dtype=torch.float16)
    for into in (half, Foreign(half), half.numpy()):
        with pytest.raises(rdmakv.TensorMismatchError, match=r"bfloat16\[4,8\], not float16\[4,8"):
            client.get_tensor_into("k", into)
    with pytest.raises(rdmakv.TensorMismatchError, match=r"not uint16\[4,8"):
        client.get_tensor_into("k", numpy.empty((4, 8), numpy.uint16))
    into = torch.empty_like(stored)
    assert client.get_tensor_into("k", Foreign(into))
    assert torch.equal(into, stored)


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int64", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_each_type_comes_back_as_itself(client, name):
    stored = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    for value in (stored, Foreign(stored)):
        client.put_tensor("k", value)
        got = client.get_tensor("k")
        assert (got.dtype, got.shape) == (stored.dtype, stored.shape)
        assert torch.equal(got.view(torch.uint8), stored.view(torch.uint8))


def test_slices_of_nested_layers_go_back_into_slices(client):
    def block(cache, number):
        tokens = slice(4 * number, 4 * number + 4)
        return tuple((k[:, tokens], v[:, tokens]) for k, v in cache)

    cache = torch.randn(3, 2, 5, 12, 8).bfloat16()
    assert all(client.put_tensors(["a", "b", "d"], [block(cache, n) for n in range(3)]))
    into = torch.zeros_like(cache)
    blocks = [block(into, n) for n in range(3)]
    assert client.get_leading_tensors_into(["a", "b", "c"], blocks) == 2
    assert torch.equal(into[:, :, :, :8], cache[:, :, :, :8])
    assert not into[:, :, :, 8:].any()
    assert torch.equal(client.get_tensor("d")[2][1], cache[2, 1, :, 8:])


def test_scalars_empty_tensors_and_parameters(client):
    weight = torch.nn.Parameter(torch.randn(2, 3))
    client.put_tensor("k", (torch.tensor(7), torch.empty(0, 3), weight))
    seven, empty, got = client.get_tensor("k")
    assert (seven.shape, seven.item(), empty.shape) == ((), 7, (0, 3))
    assert torch.equal(got, weight)
    client.put_tensors(["a", "b"], weight)
    other = torch.nn.Parameter(torch.zeros(2, 3))
    assert client.get_tensors_into(["a", "b"], other) == [True, True]
    assert torch.equal(other, weight)
