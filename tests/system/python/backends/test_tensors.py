"""PyTorch's tensors as values."""

import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32], ids=str)
def test_a_tensor_of_any_type_goes_there_and_back(client, dtype):
    source = torch.randn(4, 20_000).to(dtype).requires_grad_()
    target = torch.zeros(4, 20_000, dtype=dtype)
    client.register(target)
    client.put_many_from(list("abcd"), source)
    assert client.get_many_into(list("dcba"), target) == [source[0].nbytes] * 4
    assert torch.equal(target.float(), source.float().flip(0))
    client.put("one", source[1, 7])
    item = client.get_item("b", offset=7 * dtype.itemsize)
    assert client.get("one") == item.value[: dtype.itemsize]
    with pytest.raises(RuntimeError, match="not resizable"):
        target.untyped_storage().resize_(0)
    client.unregister(target)


def test_other_tensors_are_refused(client):
    with pytest.raises(ValueError, match="not contiguous"):
        client.put("k", torch.zeros(2, 3).T)
    with pytest.raises(ValueError, match="on meta"):
        client.get_into("k", torch.zeros(2, device="meta"))
