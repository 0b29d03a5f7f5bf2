"""Times and counts as Python's own numbers. NumPy's wrap round, and a bool is a slip."""

import math
import operator
import sys
from datetime import timedelta
from typing import Any

from ._types import Seconds
from .errors import InvalidError


def _plain(number: Any) -> Any:
    """A NumPy scalar, or a tensor of one element, as what it holds. None for a date or the like."""
    if not hasattr(number, "item"):
        return number
    return number.item() if getattr(number.dtype, "kind", "f") in "iuf" else None


def _seconds(span: Any, name: str) -> float:
    if isinstance(span, timedelta):
        return span.total_seconds()
    numpy = sys.modules.get("numpy")
    if numpy is not None and getattr(getattr(span, "dtype", None), "kind", None) == "m":
        return float(span / numpy.timedelta64(1, "s"))
    number = _plain(span)
    if isinstance(number, bool) or not hasattr(number, "__float__"):
        raise TypeError(f"a {name} is a number of seconds or a timedelta, not {span!r}")
    return float(number)


def milliseconds(span: Seconds, name: str, limit_ms: int = 2**63) -> int:
    """Rounds up, since the library takes 0 to mean none at all."""
    seconds = span if type(span) is int or type(span) is float else _seconds(span, name)
    if not 0 < seconds * 1000 < limit_ms:
        raise InvalidError(f"a {name} is over 0 and under {limit_ms // 1000} seconds, not {span!r}")
    return math.ceil(seconds * 1000)


def byte_count(number: object, name: str) -> int:
    count = integer(number, name)
    if not 0 <= count < 2**64:
        raise InvalidError(f"{name} is a number of bytes, not {count}")
    return count


def integer(number: object, name: str) -> int:
    if type(number) is int:
        return number
    plain = _plain(number)
    if isinstance(plain, bool) or not hasattr(plain, "__index__"):
        raise TypeError(f"{name} is an integer, not {number!r}")
    return operator.index(plain)
