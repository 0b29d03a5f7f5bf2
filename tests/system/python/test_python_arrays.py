"""NumPy's arrays and scalars as arguments: each means what it shows, or is refused."""

import ctypes
from decimal import Decimal

import pytest
import rdmakv
from rdmakv._cache import Cache

DAY = 86400


def test_an_array_needs_a_row_for_each_key(either, numpy):
    for count, shape, words in [
        (3, (4, 6), "3 keys, but the array has 4 rows"),
        (2, (4, 6), "2 keys, but the array has 4 rows"),
        (1, (4, 6), "1 keys, but the array has 4 rows"),
        (3, (0, 6), "3 keys, but the array has 0 rows"),
        (4, (6,), "6 elements do not make 4 equal rows"),
        (3, (0,), "0 elements do not make 3 equal rows"),
        (2, (), "1 elements do not make 2 equal rows"),
    ]:
        for call in (either.put_many_from, either.get_many_into):
            with pytest.raises(ValueError, match=words):
                call(list("abcd")[:count], numpy.zeros(shape, numpy.float32))
    assert not any(either.exists_many(list("abcd")))
    either.put_many_from(list("abc"), numpy.arange(6, dtype="<u2"))
    assert either.get("b") == b"\2\0\3\0"
    assert either.put_many_from([], numpy.zeros((0, 6))) == []


def test_a_time_of_any_numeric_type_keeps_its_value(either, numpy):
    for ttl, seconds in [
        (numpy.int32(50 * DAY), 50 * DAY),
        (numpy.uint32(50 * DAY), 50 * DAY),
        (numpy.array(50 * DAY, numpy.int32), 50 * DAY),
        (numpy.int16(DAY // 4), DAY // 4),
        (numpy.uint8(250), 250),
        (numpy.float16(1000), 1000),
        (numpy.longdouble(1000), 1000),
        (numpy.timedelta64(50, "D"), 50 * DAY),
        (numpy.timedelta64(10**12, "ns"), 1000),
        (Decimal(1000), 1000),
    ]:
        either.put("expire", b"")
        either.delete("increment")
        either.put("put", b"", ttl=ttl)
        either.put_many({"many": b""}, ttl=ttl)
        either.put_many_from(["from"], [b""], ttl=ttl)
        either.expire("expire", ttl)
        either.increment("increment", ttl=ttl)
        for key in ("put", "many", "from", "expire", "increment"):
            assert seconds - 100 < either.info(key).ttl < seconds + 1, (key, ttl)


def test_timeouts_and_a_caches_times_keep_their_value(server, client, connect, numpy):
    assert connect(server.url("local"), timeout=numpy.int16(70)).timeout == 70
    client.timeout = numpy.uint8(200)
    assert client.timeout == 200
    cache = Cache(server.url("local"), numpy.int8(100), ttl=numpy.int32(50 * DAY))
    client._run(cache.put([b"k"], [b""])).check()
    assert client.info("k").ttl > 49 * DAY
    for name, wrong in (("ttl", True), ("ttl", "60"), ("timeout", True), ("prefix", b"a")):
        with pytest.raises(TypeError, match=name):
            Cache(server.url("local"), **{name: wrong})
    assert Cache(server.url("local"), prefix=None).names("space/", ["k"]) == [b"space/k"]


def test_what_is_no_time_is_refused_and_leaves_the_key(either, numpy):
    either.put("k", b"value")
    for ttl in (True, False, numpy.True_, "60", numpy.str_("60"), 1j, numpy.datetime64(5, "ns")):
        with pytest.raises(TypeError, match="a ttl is a number of seconds"):
            either.expire("k", ttl)
    for ttl in (numpy.float32("nan"), numpy.inf, numpy.timedelta64("NaT"), numpy.int64(2**62)):
        with pytest.raises(rdmakv.InvalidError, match="ttl"):
            either.expire("k", ttl)
    assert either.info("k").ttl is None


def test_offsets_counts_and_versions_are_integers(either, numpy):
    version = either.put("k", bytes(range(256)))
    item = either.get_item("k", offset=numpy.uint8(200), length=numpy.int8(100))
    assert item.value == bytes(range(200, 256))
    assert either.get_item("k", if_changed=numpy.uint64(version)).value is None
    assert either.increment("n", numpy.int8(-128)) == -128
    for wrong in (True, False, numpy.True_, 0.0, numpy.float32(0), numpy.nan, ""):
        for name in ("offset", "length", "if_changed"):
            with pytest.raises(TypeError, match=f"{name} is an integer"):
                either.get_item("k", **{name: wrong})
        for call in (either.delete, lambda key, **named: either.put(key, b"", **named)):
            with pytest.raises(TypeError, match="if_version is an integer"):
                call("k", if_version=wrong)
    with pytest.raises(TypeError, match="integer"):
        either.increment("n", numpy.float64(1.5))
    assert either.delete("k", if_version=numpy.uint64(version))


def test_numpys_strings_are_keys_like_pythons(either, numpy):
    either.put_many_from(numpy.array(["é", "long"]), [numpy.bytes_(b"1"), numpy.int16(0x3232)])
    assert either.get_many(numpy.array(["é".encode(), b"long"])) == [b"1", b"22"]
    with pytest.raises(TypeError, match="a key is str or bytes"):
        either.get(numpy.int64(1))


def test_text_and_pointers_are_no_values(either, numpy):
    either.put("k", bytes(16))
    with pytest.raises(TypeError, match="encode"):
        either.put("k", [b"", numpy.str_("text")])
    words = numpy.array(["ab", "c"])
    dated = numpy.zeros(1, [("what", "O"), ("when", "M8[s]")])  # has no buffer format
    cases = [(words, "encode"), (words[::-1], "encode"), (dated, "objects")]
    cases += [((ctypes.c_wchar * 4)(), "encode"), (numpy.array([b"", b"a"], object), "objects")]
    if numpy.lib.NumpyVersion(numpy.__version__) >= "2.0.0":
        cases.append((numpy.array(["text"], "T"), "objects"))
    for array, why in cases:
        for call in (either.put, either.get_into, lambda k, rows: either.put_many_from([k], rows)):
            with pytest.raises(TypeError, match=why):
                call("k", array)
    assert either.get("k") == bytes(16)


def test_a_view_with_gaps_is_stored_and_filled_in_row_order(either, numpy):
    values = numpy.arange(12.0).reshape(3, 4)
    dates = numpy.arange(4).astype("M8[D]")
    for view in (values.T, values[::-1], numpy.broadcast_to(values[0], (2, 4)), dates[::2]):
        either.put("k", view)
        assert either.get("k") == view.tobytes()
    either.put("k", values)
    either.put_many_from(list("abc"), numpy.asfortranarray(values))
    cache = numpy.full((3, 12), -1.0)
    assert either.get_into("k", cache[:, :4]) == 96
    assert either.get_many_into(["a", "absent", "c"], cache[:, 4:8]) == [32, None, 32]
    assert either.get_into("absent", cache[:, 8:]) is None
    expected = numpy.hstack([values, values, numpy.full((3, 4), -1.0)])
    expected[1, 4:8] = -1
    assert (cache == expected).all()
    with pytest.raises(ValueError, match="not contiguous"):
        either.register(cache[:, :4])


def test_memory_that_cannot_take_a_value_is_refused(either, numpy):
    either.put("k", numpy.ones(4))
    row = numpy.zeros(4)
    windows = numpy.lib.stride_tricks.as_strided(row, (2, 2), (8, 8))
    for into in (windows, [row[1:3], row[:2]]):
        with pytest.raises(ValueError, match="overlap"):
            either.get_into("k", into)
    with pytest.raises(ValueError, match="overlap"):
        either.get_many_into(["k", "k"], [row] * 2)
    for into in (numpy.broadcast_to(row, (2, 4))[:, :2], numpy.frombuffer(bytes(32))):
        with pytest.raises(TypeError, match="read-only"):
            either.get_into("k", into)
    assert not row.any()
    assert either.get_into("k", [row[2:], row[:2]]) == 32


def test_slices_with_gaps_may_interleave_but_not_overlap(either, numpy):
    either.put_many({"a": b"a" * 16, "b": b"b" * 16})
    x = numpy.zeros((2, 8), "i2")
    for other in (x[:, :4], x[:, 3:7], x[::-1, 5:1:-1], x[1], x[:, 1::2]):
        with pytest.raises(ValueError, match="overlap"):
            either.get_many_into(["a", "b"], [x[:, :4], other])
    assert not x.any()
    for first, second in ((x[:, :4], x[:, 4:]), (x[:, ::2], x[::-1, :0:-2])):
        assert either.get_many_into(["a", "b"], [first, second]) == [16, 16]
        assert (first.tobytes(), second.tobytes()) == (b"a" * 16, b"b" * 16)


def test_only_plain_bytes_may_have_room_left_over(either, numpy):
    either.put("k", bytes(16))
    for into in (
        numpy.zeros(4),
        numpy.zeros((2, 16), numpy.uint8),
        [numpy.zeros(2), numpy.zeros(2)],
        [bytearray(8), numpy.zeros(16, numpy.uint8)],
    ):
        with pytest.raises(ValueError, match="'k' gave 16 bytes.*must be filled"):
            either.get_into("k", into)
        with pytest.raises(ValueError, match="'k' gave 16 bytes.*must be filled"):
            either.get_many_into(["absent", "k"], [bytearray(1), into])
    with pytest.raises(ValueError, match="gave 8 bytes"):
        either.get_into("k", numpy.zeros(2), offset=8, length=16)
    for into in (
        numpy.zeros(32, numpy.uint8),
        memoryview(numpy.zeros(4)),
        [numpy.zeros(1), bytearray(16), bytearray(16)],
    ):
        assert either.get_into("k", into) == 16
    assert either.get_into("k", numpy.zeros(4), length=8) == 8
