"""Nested values, DLPack, and the calls that keep type and shape, on NumPy's arrays."""

import json
import mmap
import struct
import subprocess
import sys

import pytest
import rdmakv

from harness.process import BUILD


class Foreign:
    """An array of a library that offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def test_the_package_works_without_numpy_or_torch(server):
    program = f"""
import sys
sys.path.insert(0, {str(BUILD / "python")!r})
sys.modules.update(numpy=None, torch=None)
import rdmakv
client = rdmakv.Client({server.url("local")!r})
client.put_many({{"k": ((b"a", b"b"), [b"c"])}})
print(client.get_leading_into(["k"], into := bytearray(3)), into.decode())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 abc\n"


def test_nested_parts_are_joined_in_order(either, numpy):
    cache = numpy.arange(48, dtype=numpy.int16).reshape(2, 2, 3, 4)
    either.put("k", tuple((k[:, :2], v[:, :2]) for k, v in cache))
    assert either.get("k") == cache[..., :2].tobytes()
    into = numpy.zeros_like(cache)
    assert either.get_many_into(["k"], [[(k[:, 2:], v[:, 2:]) for k, v in into]]) == [48]
    assert (into[..., 2:] == cache[..., :2]).all() and not into[..., :2].any()
    endless = []
    endless.append(endless)
    for call in (either.put, either.put_tensor):
        with pytest.raises(ValueError, match="nested over 32 deep"):
            call("k", endless)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a[:, 1:3],
        lambda a: a[::-1, :, ::2],
        lambda a: a.transpose(2, 0, 1),
        lambda a: a[1, 2, 3, ...],
        lambda a: a[:0],
    ],
)
def test_dlpack_carries_any_view_both_ways(client, numpy, view):
    whole = numpy.arange(1, 61, dtype=numpy.float32).reshape(3, 4, 5)
    client.put("k", Foreign(view(whole)))
    assert client.get("k") == view(whole).tobytes()
    into = numpy.zeros_like(whole)
    assert client.get_into("k", Foreign(view(into))) == view(whole).nbytes
    assert (view(into) == view(whole)).all()
    assert numpy.count_nonzero(into) == view(whole).size


def test_dlpack_rows_keep_their_content_at_a_miss_and_are_let_go(either, numpy):
    either.put_many_from(["a", "c"], Foreign(numpy.array([[1, 2], [5, 6]], numpy.int32)))
    into = numpy.full((3, 4), 9, numpy.int32)
    references = sys.getrefcount(into)
    assert either.get_many_into(["a", "b", "c"], Foreign(into[:, ::2])) == [8, None, 8]
    assert into.tolist() == [[1, 9, 2, 9], [9, 9, 9, 9], [5, 9, 6, 9]]
    assert either.get_leading_into(["c", "b", "a"], Foreign(into[:, :2])) == 1
    assert into[0].tolist() == [5, 6, 2, 9]
    assert sys.getrefcount(into) == references


def test_dlpack_serves_an_array_that_refuses_to_be_a_buffer(client, numpy):
    class Refusing(mmap.mmap):
        pass

    array = Refusing(-1, 1)
    array.close()
    vars(array).update(vars(Foreign(numpy.array([1, 2], numpy.uint8))))
    client.put("k", array)
    assert client.get("k") == b"\1\2"


def test_dlpack_memory_that_cannot_take_a_value_is_refused(client, numpy):
    client.put("k", bytes(32))
    row = numpy.zeros(4)
    with pytest.raises(ValueError, match="overlap"):
        client.get_into("k", [Foreign(row[::2]), Foreign(row[:2])])
    with pytest.raises(ValueError, match="must be filled"):
        client.get_into("k", Foreign(numpy.zeros(5)))
    with pytest.raises((TypeError, BufferError), match="read-?only"):
        client.get_into("k", Foreign(numpy.frombuffer(bytes(32))))
    odd = Foreign(row)
    odd.__dlpack__ = lambda **_: "no capsule"
    with pytest.raises(TypeError, match="capsule"):
        client.put("k", odd)
    odd.__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(ValueError, match="not in host memory"):
        client.put("k", odd)


def test_tensors_come_back_with_their_type_shape_and_nesting(either, numpy):
    k, v = numpy.arange(24, dtype=numpy.float16).reshape(2, 3, 4)
    assert either.put_tensor("k", [(k.T, Foreign(v)), numpy.array(True), ()], ttl=60)
    assert either.put_tensor("k", k, if_absent=True) is None
    assert either.info("k").ttl
    (got_k, got_v), flag, nothing = either.get_tensor("k", library="numpy")
    assert (got_k.dtype, got_k.tolist(), got_v.tolist()) == (k.dtype, k.T.tolist(), v.tolist())
    assert (flag.dtype, flag.shape, flag.item(), nothing) == (bool, (), True, ())
    got_k[...] = 0
    assert either.get_tensor_into("k", ((got_k, got_v), flag, [])) is True
    assert (got_k == k.T).all()
    assert either.get_tensor("absent", library="numpy") is None
    assert either.get_tensor_into("absent", got_k) is False


def test_the_format_is_as_documented(client, numpy):
    client.put_tensor("k", (numpy.ones((1, 2), numpy.uint8), numpy.array(3, numpy.int16)))
    header = b"RKVT" + struct.pack("<I", 56) + b'["uint8[1,2]","int16[]"]'.ljust(56)
    assert client.get("k") == header + b"\1\1\3\0"


def test_any_other_type_shape_or_nesting_raises(either, numpy):
    either.put_tensor("k", numpy.ones((2, 3), numpy.float16))
    for shape, dtype in [((2, 3), "int16"), ((3, 2), "float16"), ((2,), "uint8"), ((99,), "uint8")]:
        words = rf"'k' holds float16\[2,3\], not {dtype}\[{shape[0]}"
        with pytest.raises(rdmakv.TensorMismatchError, match=words):
            either.get_tensor_into("k", numpy.zeros(shape, dtype))
    into = numpy.zeros((2, 3), numpy.float16)
    with pytest.raises(rdmakv.TensorMismatchError, match=r"not \[float16"):
        either.get_tensor_into("k", (into,))
    either.put("raw", into)
    with pytest.raises(rdmakv.TensorMismatchError, match="did not store"):
        either.get_tensor_into("raw", into)
    with pytest.raises(rdmakv.InvalidError, match="4097"):
        either.get_tensor_into("k" * 4097, into)
    for value in (b"bytes", numpy.zeros(2, ">f4"), numpy.zeros(2, "M8[s]"), numpy.array([None])):
        with pytest.raises(TypeError, match="tensor"):
            either.put_tensor("k", value)


def test_a_malformed_value_makes_no_tensor(client, numpy):
    def value(description, data):
        text = json.dumps(description).encode()
        return b"RKVT" + struct.pack("<I", len(text)) + text + data

    for wrong in [
        b"",
        b"RKVT\xff\xff\xff\xff",
        b"RKVT\1\0\0\0[",
        value("int8[2]", b"1"),
        value("int8[2]", b"123"),
        value("int8[999999999999]", b""),
        value("object[1]", bytes(8)),
        value({"int8[1]": 1}, b"1"),
    ]:
        client.put("k", wrong)
        with pytest.raises(rdmakv.TensorMismatchError, match="did not store"):
            client.get_tensor("k", library="numpy")


def test_typed_batches_take_rows_and_stop_at_a_hole(either, numpy):
    table = numpy.arange(1, 13, dtype=numpy.float32).reshape(4, 3)
    keys = ["a", "b", "c", "d"]
    assert all(either.put_tensors(keys, Foreign(table)))
    either.delete("c")
    into = numpy.zeros_like(table)
    assert either.get_tensors_into(keys, into) == [True, True, False, True]
    assert (into[[0, 1, 3]] == table[[0, 1, 3]]).all()
    either.put("d", b"no tensor")
    into[...] = 0
    assert either.get_leading_tensors_into(keys, into) == 2
    assert (into[:2] == table[:2]).all() and not into[2:].any()
    with pytest.raises(rdmakv.TensorMismatchError, match="'d'"):
        either.get_leading_tensors_into(["a", "d"], into[:2])
    with pytest.raises(ValueError, match="4 keys, but the array has 3 rows"):
        either.get_leading_tensors_into(keys, into[:3])
    assert either.put_tensors([], []) == either.get_tensors_into([], []) == []
