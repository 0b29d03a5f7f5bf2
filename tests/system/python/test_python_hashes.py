"""Hashes, through both kinds of client."""

import pytest
import rdmakv


@pytest.mark.parametrize("count", [3, 100, 30_000])
def test_a_hash_is_read_whole_or_by_its_fields(either, count):
    fields = {b"f%d" % i: b"v" * (i % 70) for i in range(count)}
    assert either.put_hash("h", fields, ttl=1000)
    assert either.get_hash("h") == fields
    assert either.get_hashes(["none", "h"]) == [None, fields]
    assert either.get_fields("h", ["f2"]) == (b"vv",)
    assert either.get_fields("h", iter([b"f0", "none"])) == (b"", None)
    assert either.get_fields("none", ["f0"]) is None
    assert either.get_fields_many(["h", "none"], ["f1"]) == [(b"v",), None]
    assert either.put_hash("h", {"é": "ü"}, if_absent=True) is None
    assert either.put_hash("h", {"é": "ü"}, if_version=either.info("h").version)
    assert either.get_hash("h") == {"é".encode(): "ü".encode()}


def test_mistakes_are_named(either):
    either.put("string", b"v")
    either.put_hash("hash", {"a": "1"})
    for call in (either.get_hash, lambda key: either.get_fields(key, ["a"])):
        with pytest.raises(rdmakv.WrongTypeError, match="holds a string"):
            call("string")
    with pytest.raises(rdmakv.WrongTypeError, match="holds a hash"):
        either.get("hash")
    with pytest.raises(TypeError, match="not one name"):
        either.get_fields("hash", "a")
    with pytest.raises(TypeError, match="str or bytes, not int"):
        either.put_hash("hash", {"a": 1})
    with pytest.raises(rdmakv.InvalidError, match="the same name"):
        either.put_hash("hash", {"a": "1", b"a": "2"})


def test_a_scan_of_values_names_a_hash_and_goes_on(client):
    client.put_hash("hash", {"a": "1"})
    scan = client.scan()
    with pytest.raises(rdmakv.WrongTypeError) as raised:
        next(scan)
    assert (raised.value.key, list(scan), list(client.scan_keys())) == (b"hash", [], [b"hash"])
