"""The Redis port leaves alone the namespaces that are not its databases."""

import pytest
from talk import Error

from harness.namespaces import create, within


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_it_neither_sees_nor_flushes_other_namespaces(serve_resp, talk, connect, durability):
    server = serve_resp(durability=durability)
    create(server.url("local"), a="1M")
    other, redis = connect(within(server.url("local"), "a")), talk(server)
    other.fill("k", 100, 10)
    assert redis("MSET", "k1", "own", b"\xff\xff", "last") == "OK"
    assert redis("DBSIZE") == 2 and sorted(redis("KEYS", "*")) == [b"k1", b"\xff\xff"]
    mark = b"\xff\xf8rkvns\xfe"
    assert "mark the keys of namespaces" in str(redis("SET", mark, "value"))
    assert not redis("GET", mark) and redis("DEL", mark) == 0
    refused = redis.transaction(["FLUSHALL"])
    assert isinstance(refused, Error) and "cannot be part of a transaction" in str(refused)
    replies = redis.pipeline([["SET", "x", "1"], ["FLUSHALL"], ["SET", "y", "1"], ["KEYS", "*"]])
    assert replies == ["OK", "OK", "OK", [b"y"]]
    assert other.hits("k", 100, 10) == 100
