"""DUMP and RESTORE, both ways between this server and a real Redis."""

import struct

import pytest
from rdb_sample import HELD, SETTINGS, YEAR_2100_MS, put_all
from sources import contents, differences
from talk import Error

KEYS = {name: held for name, held in HELD.items() if name[0] == 0}
KEYS[0, b"hash:indexed"] = ({b"field%d" % i: b"v%d" % i * 9 for i in range(6000)}, -1)


def seal(body, version=9):
    """Adds the footer, with Redis's CRC-64 worked out bit by bit."""
    data, crc = body + struct.pack("<H", version), 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x95AC9329AC4BC9B5 if crc & 1 else 0)
    return data + struct.pack("<Q", crc)


def move_all(giver, taker):
    for (_, key), (_, expiry) in KEYS.items():
        assert taker("restore", key, max(expiry, 0), giver("dump", key), "absttl") == "OK"


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_keys_go_there_and_back(target_for, real_redis, durability):
    target, source = target_for(durability=durability), real_redis(**SETTINGS)
    put_all(source.talk, KEYS)
    move_all(source.talk, target.talk)
    if durability == "sync":
        target.restart()
    assert not differences(contents(target.talk), KEYS)
    source.talk.pipeline([("flushall",), ("config", "set", "sanitize-dump-payload", "yes")])
    move_all(target.talk, source.talk)
    assert contents(source.talk) == KEYS


def test_a_dump_sees_the_edits_of_its_own_transaction(target, real_redis):
    source = real_redis()
    put_all(target.talk, KEYS)
    long = b"compressed" * 20
    edits = [("append", long, "tail"), ("hset", "hash:indexed", "new", 1)]
    *_, text, fields = target.talk.transaction(*edits, ("dump", long), ("dump", "hash:indexed"))
    source.talk.pipeline([("restore", "text", 0, text), ("restore", "fields", 0, fields)])
    assert contents(source.talk) == {
        (0, b"text"): (KEYS[0, long][0] + b"tail", -1),
        (0, b"fields"): (KEYS[0, b"hash:indexed"][0] | {b"new": b"1"}, -1),
    }


def test_replies_are_those_of_redis(target, real_redis):
    source = real_redis(sanitize_dump_payload="yes")
    text, fields = seal(b"\0\2hi"), seal(b"\4\1\1f\1v")
    bad = [b"", b"short", text[:-1] + b"x", seal(b"\0\2hi", 79), seal(b""), seal(b"\0\x30hi")]
    bad += [seal(b"\x63\2hi"), seal(b"\4\0"), seal(b"\4\2\1f\1v\1f\1w"), seal(b"\x10\3abc", 10)]
    options = ["idletime 5", "freq 255", "freq 1 freq 2", "idletime -1", "idletime x", "idletime"]
    options += ["freq 256", "freq -1", "freq 1 idletime 1", "idletime 1 freq 1", "ABSTTL", "other"]
    commands = [
        ("dump", "absent"),
        ("dump",),
        ("restore", "key", 0),
        ("restore", "key", -1, text),
        ("restore", "key", "soon", text),
        *(("restore", "key", 0, payload) for payload in bad),
        ("exists", "key"),
        ("restore", "key", 5_000_000, text),
        ("restore", "key", "soon", b"bad"),
        ("persist", "key"),
        *(("restore", "key", 0, text, "replace", *words.split()) for words in options),
        ("restore", "key", YEAR_2100_MS, fields, "REPLACE", "absttl"),
        ("hgetall", "key"),
        ("pexpiretime", "key"),
        ("restore", "key", 0, b"bad", "replace"),
        ("restore", "key", 0, text, "replace"),
        ("get", "key"),
        ("ttl", "key"),
        ("restore", "key", 1, text, "replace", "absttl"),
        ("restore", "key", 1, text, "absttl"),
        ("exists", "key"),
    ]
    for command in commands:
        assert target.talk(*command) == source.talk(*command), command


def test_what_cannot_be_stored_is_named_and_changes_nothing(target, real_redis):
    source = real_redis()
    source.talk("rpush", "list", "a")
    source.talk("setrange", "huge", 100 << 20, "x")
    target.talk("set", "key", "stays")
    payloads = {
        "a list": source.talk("dump", "list"),
        "too long": source.talk("dump", "huge"),
        "their own TTLs": seal(b"\x16\1\1f\1v" + struct.pack("<q", YEAR_2100_MS), 80),
    }
    for cause, payload in payloads.items():
        reply = target.talk("restore", "key", 0, payload, "replace")
        assert isinstance(reply, Error) and cause in reply.text
    assert "1 to 4096 bytes" in target.talk("restore", "", 0, seal(b"\0\1v")).text
    assert target.talk("get", "key") == b"stays"
