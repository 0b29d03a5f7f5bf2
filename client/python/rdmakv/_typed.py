"""Values that keep their tensors' types, shapes and nesting.

docs/reference/python.md has the format."""

import ctypes
import importlib
import json
import math
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from . import _batches as batches
from . import _native as native
from . import _plans as plans
from ._dlpack import HostArray
from ._memory import as_array, check_depth, is_tensor
from ._transfer import Outcome, Plan, Transfer, cutter, listed
from ._ttls import Renewal
from ._types import Key, Seconds, Ttls
from .errors import BufferTooSmallError, InvalidError, TensorMismatchError

_MAGIC = b"RKVT"
_START = struct.Struct("<4sI")  # and the size of the JSON
_ALIGNMENT = 64
_HEADER_BYTES_MAX = 1 << 20
_PAUSE_TENSORS = 256
_SHOWN_CHARACTERS = 200
_LEAF = re.compile(r"(\w+)\[((?:\d{1,18},)*\d{1,18}|)\]", re.ASCII)
_ITEM_BYTES = {
    name: size
    for size, names in {
        1: "bool int8 uint8 float4_e2m1fn_x2 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz "
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu",
        2: "int16 uint16 float16 bfloat16",
        4: "int32 uint32 float32 complex32",
        8: "int64 uint64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}

# ---- Describing


def _type_name(array: Any) -> str:
    if is_tensor(array) or isinstance(array, HostArray):
        name = str(array.dtype).removeprefix("torch.")
    else:
        name = array.dtype.name if array.dtype.isnative else array.dtype.str
    if name not in _ITEM_BYTES:
        raise TypeError(f"a stored tensor holds numbers in native byte order, not {name}")
    return name


def _describe(value: object, arrays: list[Any], depth: int = 0) -> object:
    """Also appends its tensors to `arrays`."""
    if isinstance(value, list | tuple):
        check_depth(depth)
        return [_describe(item, arrays, depth + 1) for item in value]
    if (array := as_array(value)) is None:
        raise TypeError(f"only an array or a tensor has a type, not {type(value).__name__}")
    arrays.append(array)
    return f"{_type_name(array)}[{','.join(map(str, array.shape))}]"


def _header(description: object) -> bytes:
    text = json.dumps(description, separators=(",", ":")).encode()
    text += b" " * (-(_START.size + len(text)) % _ALIGNMENT)
    if _START.size + len(text) > _HEADER_BYTES_MAX:
        raise ValueError("the value has too many tensors; split it over several keys")
    return _START.pack(_MAGIC, len(text)) + text


def _take_apart(values: Any, count: int) -> Plan[tuple[list[bytes], list[list[Any]]]]:
    """For each key, the header and the tensors."""
    if isinstance(values, list | tuple):
        rows: Iterable[object] = cutter(values, count)(0, count)
    elif (array := as_array(values)) is None or not array.shape:
        raise TypeError("a batch takes a list of values, or a tensor with a row for each key")
    elif array.shape[0] != count:
        raise ValueError(f"there are {count} keys, but the array has {array.shape[0]} rows")
    else:
        rows = (array[row, ...] for row in range(count))
    headers: list[bytes] = []
    parts: list[list[Any]] = []
    previous, work = None, 0
    for row in rows:
        parts.append([])
        description = _describe(row, parts[-1])
        headers.append(headers[-1] if description == previous else _header(description))
        previous = description
        work += 1 + len(parts[-1])
        if work >= _PAUSE_TENSORS:
            work = 0
            yield None
    return headers, parts


# ---- Reading a description


def _stored_text(value: bytes) -> bytes | None:
    if len(value) < _START.size:
        return None
    magic, size = _START.unpack_from(value)
    whole = magic == _MAGIC and _START.size + size <= min(len(value), _HEADER_BYTES_MAX)
    return value[_START.size : _START.size + size] if whole else None


def _shown(text: bytes, other: bytes) -> str:
    """Of a long description, the part where it begins to differ from the other."""
    pairs = enumerate(zip(text, other, strict=False))
    differs = next((at for at, (one, two) in pairs if one != two), 0)
    start = max(0, differs - _SHOWN_CHARACTERS // 2)
    words = text.decode(errors="replace").rstrip()
    stop = start + _SHOWN_CHARACTERS
    shown = words[start:stop].replace('"', "")
    return f"{'...' if start else ''}{shown}{'...' if stop < len(words) else ''}"


def _no_tensor(key: Key) -> TensorMismatchError:
    return TensorMismatchError(f"{key!r} holds bytes that put_tensor() did not store")


def _mismatch(key: Key, header: bytes) -> Plan[TensorMismatchError]:
    """It reads the header again, since a value that is too long leaves none in the buffers."""
    batch = batches.get(key, None, 0, _HEADER_BYTES_MAX)
    yield batch
    if batch.statuses()[0] == InvalidError.status:  # The key itself is at fault.
        batch.check()
    value, wanted = batch.found()[0], header[_START.size :]
    if value is None or value.startswith(header):
        return TensorMismatchError(f"{key!r} did not hold {_shown(wanted, wanted)}")
    if (stored := _stored_text(value)) is None:
        return _no_tensor(key)
    return TensorMismatchError(
        f"{key!r} holds {_shown(stored, wanted)}, not {_shown(wanted, stored)}"
    )


class _Unpacker:
    """Makes new tensors from a value."""

    def __init__(self, key: Key, value: bytes, library: Any) -> None:
        self._key = key
        self._value = memoryview(value)
        self._library = library
        if (text := _stored_text(value)) is None:
            raise _no_tensor(key)
        self._text = text
        self._at = _START.size + len(text)

    def unpack(self) -> Any:
        try:
            description = json.loads(self._text)
        except (ValueError, RecursionError):
            raise _no_tensor(self._key) from None
        tensors = self._build(description, 0)
        if self._at != len(self._value):
            raise _no_tensor(self._key)
        return tensors

    def _build(self, description: object, depth: int) -> Any:
        if isinstance(description, list) and depth < native.NESTING_MAX:
            return tuple(self._build(item, depth + 1) for item in description)
        leaf = _LEAF.fullmatch(description) if isinstance(description, str) else None
        if not leaf or leaf[1] not in _ITEM_BYTES:
            raise _no_tensor(self._key)
        shape = [int(count) for count in leaf[2].split(",") if count]
        start = self._at
        self._at += math.prod(shape) * _ITEM_BYTES[leaf[1]]
        if self._at > len(self._value):
            raise _no_tensor(self._key)
        tensor, address = self._allocate(leaf[1], shape)
        if size := self._at - start:
            memory = (ctypes.c_char * size).from_address(address)
            memoryview(memory).cast("B")[:] = self._value[start : self._at]
        return tensor

    def _allocate(self, name: str, shape: list[int]) -> tuple[Any, int]:
        library = self._library
        is_torch = library.__name__ == "torch"
        try:
            dtype = getattr(library, name) if is_torch else library.dtype(name)
        except (AttributeError, TypeError):
            raise TensorMismatchError(
                f"{self._key!r} holds {name}, which {library.__name__} {library.__version__} lacks"
            ) from None
        if is_torch:
            tensor = library.empty(shape, dtype=dtype, device="cpu")
            return tensor, tensor.data_ptr()
        array = library.empty(shape, dtype)
        return array, array.ctypes.data


# ---- Plans


def get(key: Key, library: str) -> Plan[Any]:
    if library not in ("torch", "numpy"):
        raise ValueError(f'the library is "torch" or "numpy", not {library!r}')
    module = importlib.import_module(library)
    batch = native.Batch(native.OP_GET, (key,))
    yield batch
    value = batch.values()[0]
    return None if value is None else _Unpacker(key, value, module).unpack()


def put(
    keys: Iterable[Key], values: object, ttl: Ttls, if_absent: bool, sliced: bool
) -> Plan[list[int | None]]:
    names = yield from listed(keys)
    headers, parts = yield from _take_apart(values, len(names))
    joined = yield from listed(zip(headers, parts, strict=True))
    return (yield from plans.put(names, joined, ttl, if_absent, sliced))


def _fetch(
    keys: Sequence[Key],
    headers: list[bytes],
    parts: list[list[Any]],
    leading: bool,
    sliced: bool,
    renewal: Renewal | None = None,
) -> Plan[Outcome]:
    """The header comes in the same get as the tensors, so both are of one version."""
    into = yield from listed((bytearray(len(headers[i])), *parts[i]) for i in range(len(keys)))

    def matches(index: int) -> bool:
        return bool(into[index][0] == headers[index])

    ran = renewal.note if renewal else None
    transfer = Transfer(keys, batches.get_into, fills=True, accept=matches, ran=ran)
    outcome = yield from transfer.run(into, sliced)
    for index, status in enumerate(outcome.statuses):
        if leading and status == native.NOT_FOUND:
            break
        misfit = status in (InvalidError.status, BufferTooSmallError.status)
        if misfit or (status == native.OK and not matches(index)):
            raise (yield from _mismatch(keys[index], headers[index]))
        if index % _PAUSE_TENSORS == _PAUSE_TENSORS - 1:
            yield None
    return outcome


def get_into(
    keys: Iterable[Key], into: object, renew: Seconds | None, sliced: bool
) -> Plan[list[bool]]:
    renewal = Renewal(renew, chain=False)
    names = yield from listed(keys)
    headers, parts = yield from _take_apart(into, len(names))
    outcome = yield from _fetch(names, headers, parts, False, sliced, renewal)
    outcome.check()
    yield from renewal.send()
    return list((yield from listed(status == native.OK for status in outcome.statuses)))


def get_leading_into(
    keys: Iterable[Key], into: object, renew: Seconds | None, sliced: bool
) -> Plan[int]:
    renewal = Renewal(renew, chain=True)
    chain = yield from listed(keys)
    headers, parts = yield from _take_apart(into, len(chain))
    count = yield from plans.find_leading(chain, renewal, sliced)
    count = (yield from _fetch(chain[:count], headers, parts, True, sliced)).check_leading()
    yield from renewal.send()
    return count
