"""rdb_sample.py SERVER FILE: has that Redis or Valkey save the keys of the RDB fixtures."""

import random
import shutil
import sys
import tempfile
from pathlib import Path

from sources import Contents, Redis
from talk import Error, Talk

YEAR_2100_MS = 4_102_444_800_000
NOISE = random.Random(1).randbytes(300)  # which does not compress

# On each side of every width that an encoding has.
EDGES = [0, 12, 13, 127, 128, 4095, 4096] + [2**bits for bits in (15, 23, 31, 62)]
NUMBERS = [b"%d" % n for edge in EDGES for n in (edge - 1, edge, -edge, -edge - 1)]
NUMBERS += [b"%d" % (2**63 - 1), b"%d" % -(2**63), b"%d" % 2**63, b"007", b"-0", b"+1", b"1.5"]
# A listpack's entry of 16,383 bytes in all is the first whose own length takes three.
LENGTHS = [0, 1, 63, 64, 125, 126, 253, 254, 4095, 4096, 16377, 16378, 16379, 16383, 16384]

HELD: Contents = {
    **{(0, b"number " + text): (text, -1) for text in NUMBERS},
    (0, b"12345"): (b"a key that is a number", -1),
    (0, b"empty"): (b"", -1),
    (0, b"binary \0\xff\r\n"): (NOISE, -1),
    (0, b"compressed" * 20): (b"abc" * 30_000, -1),
    (0, b"expiring"): (b"soon", YEAR_2100_MS),
    (0, b"hash:numbers"): ({text: text for text in NUMBERS}, -1),
    (0, b"hash:lengths"): ({b"n" * (n % 300): b"v" * n for n in LENGTHS}, -1),
    (0, b"hash:table"): ({b"f%d" % i: b"%d" % i**3 for i in range(100)}, YEAR_2100_MS),
    (0, b"hash:long"): ({b"long": b"xy" * 40_000, b"noise": NOISE, b"": b""}, -1),
    (0, b"hash:persisted"): ({b"a": b"1", b"b": b"two"}, -1),
    (3, b"expiring"): (b"in another database", -1),
    (15, b"hash:last"): ({b"a": b"b"}, YEAR_2100_MS),
}
SETTINGS = {"hash_max_ziplist_entries": 64, "hash_max_ziplist_value": 20_000}

# Commands that a server does not know are passed over.
OTHERS = """
    rpush list a b 3
    sadd set:numbers 1 2 3
    sadd set:small a b
    zadd zset:small 1 a 2.5 b inf c
    xadd stream 1-1 a 1
    xadd stream 2-1 b 2
    xadd stream 3-1 c 3
    xdel stream 3-1
    xgroup create stream group 0
    xgroup create stream idle $
    xreadgroup group group reader count 2 streams stream >
    xnack stream group fail ids 1 1-1
    xcfgset stream idmp-duration 86400 idmp-maxsize 10
    xadd stream idmp producer first * d 4
    vadd vectors values 2 1 0.5 point
    arset array 0 text 7 2.5 a-longer-piece-of-text
    arinsert array next
    hpexpire hash:persisted 999999 fields 1 a
    hpersist hash:persisted fields 1 a
"""
LIBRARY = "#!lua name=sample\nredis.register_function('one', function() return 1 end)"


def put_all(talk: Talk, keys: Contents) -> None:
    for (database, key), (value, expiry) in keys.items():
        talk("select", database)
        if isinstance(value, dict):
            reply = talk("hset", key, *(word for field in value.items() for word in field))
        else:
            reply = talk("set", key, value)
        assert not isinstance(reply, Error), reply
        assert expiry < 0 or talk("pexpireat", key, expiry) == 1
    talk("select", 0)


def add_others(talk: Talk) -> None:
    for line in OTHERS.strip().splitlines():
        talk(*line.split())
    talk("sadd", "set:large", *(f"m{i}" for i in range(140)))
    talk("zadd", "zset:large", *(word for i in range(140) for word in (i / 2, f"m{i}")))
    talk("function", "load", LIBRARY)
    talk("set", "expired", "by now", "px", 5000)
    for key, count in (("ttls:small", 2), ("ttls:large", 70)):
        talk("hset", key, *(word for i in range(count) for word in (f"f{i}", i)))
        if isinstance(talk("hpexpireat", key, YEAR_2100_MS, "fields", 1, "f1"), Error):
            talk("del", key)


def make(binary: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        redis = Redis(Path(folder, "redis"), binary, maxmemory_policy="allkeys-lfu", **SETTINGS)
        try:
            put_all(redis.talk, HELD)
            add_others(redis.talk)
            shutil.copy(redis.save(), path)
        finally:
            redis.kill()


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]))
