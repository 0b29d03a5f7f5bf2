"""Random commands, right and wrong, whose replies do not depend on when they run."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Words = list[object]

KEYS = [b"a", b"b", b"c", b"ab", b"key:1", b"key:2", b"[x]", b"\x00\xff\r\n", b"k" * 4096]
INTEGERS: Words = [0, 1, -1, 2, 5, -3, 17, 100, -100, 2**63 - 1, -(2**63), 2**63, 2**31]
NOT_INTEGERS: Words = ["", "x", "1.5", "+1", "01", "-0", " 1", "1 ", "-"]
FLOATS = ["0.1", "-2.5", "1e3", "5.0e-3", "1e30", "inf", "-inf", "nan", "0x10", "1e99999", "-1e-30"]
PATTERNS = [
    "*",
    "a*",
    "?",
    "key:[12]",
    "key:[^1]",
    "*[a-c]",
    "[c-a]*",
    r"\[x\]",
    "k*k*k",
    "[",
    "*\\",
]
FIELDS = [b"", b"a", b"b", b"ab", b"key:1", b"[x]", b"\x00\r\n", b"f" * 200]
BIT_OFFSETS: Words = [0, 1, 7, 8, 13, 100, 524_285, 1_048_060, 1_048_064, -1, 2**32, "x", "#1"]
BIT_TYPES = ["u1", "u4", "u8", "u63", "i1", "i5", "i16", "i63", "i64", "u64", "i0", "x8", "U8"]
YEAR_2100 = 4_102_444_800
LIFETIMES = {"ex": (0, 1), "px": (0, 1000), "exat": (YEAR_2100, 1), "pxat": (YEAR_2100, 1000)}


class Commands:
    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.serial = itertools.count()

    def pick(self, choices: Sequence[Any]) -> Any:
        return self.random.choice(choices)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def some(self, make: Callable[[], T], most: int) -> list[T]:
        return [make() for _ in range(self.random.randint(1, most))]

    def key(self) -> object:
        return self.pick(KEYS)

    def integer(self) -> object:
        return self.pick(NOT_INTEGERS if self.chance(0.15) else INTEGERS)

    def database(self) -> object:
        """0, or none. test_databases.py uses the others."""
        return self.pick([0, 0, 0, 16, -1, 2**31, 2**63, *NOT_INTEGERS])

    def value(self) -> object:
        if self.chance(0.05):
            return self.random.randbytes(self.pick([65535, 65536, 65537, 131008, 140000]))
        if self.chance(0.4):
            return self.integer() if self.chance(0.7) else self.pick(FLOATS)
        return self.random.randbytes(self.random.randrange(40))

    def offset(self) -> object:
        return self.pick([0, 1, 3, 30, 65530, 131000, -1, -5, -70000, 2**29 + 1, "x"])

    def time(self, unit: str) -> object:
        """Long past, invalid, or far from now and from every other."""
        base, scale = LIFETIMES[unit]
        if self.chance(0.2):
            return self.pick([0, -1, "x", -(2**63), 2**63 - 1 if unit != "pxat" else 1000])
        seconds = 10_000 * (self.random.randrange(1, 9) + 10 * (next(self.serial) % 10_000))
        return (base + seconds) * scale + (self.pick([0, 499, 500]) if unit == "pxat" else 0)

    def options(self, words: list[str]) -> Words:
        chosen: Words = []
        for _ in range(self.pick([0, 1, 1, 1, 2, 2, 3])):
            word = self.pick(words)
            chosen += [word, self.time(word)] if word in LIFETIMES else [word]
        return chosen

    def expire(self) -> Words:
        name, unit = self.pick(
            [("expire", "ex"), ("pexpire", "px"), ("expireat", "exat"), ("pexpireat", "pxat")]
        )
        return [name, self.key(), self.time(unit), *self.options(["nx", "xx", "GT", "lt", "no"])]

    def pairs(self) -> Words:
        return [word for pair in self.some(lambda: (self.key(), self.value()), 4) for word in pair]

    def field(self) -> object:
        return self.pick(FIELDS)

    def of_hashes(self) -> Words:
        key, field, pick = self.key, self.field, self.pick
        pairs = [word for pair in self.some(lambda: (field(), self.value()), 4) for word in pair]
        # With these counts, all the fields come at once.
        scan_options = [["match", pick(PATTERNS)], [], [], ["count", pick([0, "x"])], ["type", "x"]]
        draws = pick([0, 100, 100, -(2**63), "x"])
        makers = [
            lambda: [pick(["hset", "hset", "hmset"]), key(), *pairs],
            lambda: [pick(["hset", "hsetnx"]), key(), field(), self.value()],
            lambda: [pick(["hget", "hexists", "hstrlen"]), key(), field()],
            lambda: [pick(["hmget", "hdel"]), key(), *self.some(field, 4)],
            lambda: [pick(["hgetall", "hkeys", "hvals", "hlen"]), key()],
            lambda: ["hincrby", key(), field(), self.integer()],
            lambda: ["hincrbyfloat", key(), field(), pick([*FLOATS, *NOT_INTEGERS])],
            lambda: [
                "hscan",
                key(),
                pick([0, 0, 0, "x", 2**64]),
                "count",
                999,
                *pick(scan_options),
            ],
            lambda: ["hrandfield", key(), draws, *pick([[], ["withvalues"], ["x"]])],
        ]
        words: Words = pick(makers)()
        return words

    def bit_step(self) -> Words:
        if self.chance(0.25):
            return ["overflow", self.pick(["wrap", "SAT", "sat", "fail", "fail", "x"])]
        place = [self.pick(BIT_TYPES), self.pick(BIT_OFFSETS[:9] * 3 + BIT_OFFSETS)]
        kind = self.pick(["get", "set", "incrby"])
        operand = self.integer()
        if kind == "set" and operand == -(2**63):
            operand = -(2**62)  # Redis overflows on the other, and saturates it upwards.
        return [kind, *place] if kind == "get" else [kind, *place, operand]

    def of_bits(self) -> Words:
        key, pick = self.key, self.pick
        ends = [
            pick([0, 1, 2, 9, 30, 131_007, 1_048_070, -1, -2, -11, -(2**40), "x"]) for _ in "ab"
        ]
        bounds = [*ends, pick(["bit", "BYTE", "bit", "x"]), "x"][: pick([0, 1, 2, 2, 3, 3, 3, 4])]
        steps = [word for step in self.some(self.bit_step, 3) for word in step]
        if "fail" in steps:
            # A write that fails still makes the string longer, which Redis hides from a WATCH.
            steps += ["overflow", "wrap", "incrby", "u1", 0, 1]
        makers = [
            lambda: ["setbit", key(), pick(BIT_OFFSETS), pick([0, 1, 1, 2, "x"])],
            lambda: ["getbit", key(), pick(BIT_OFFSETS)],
            lambda: ["bitcount", key(), *bounds],
            lambda: ["bitpos", key(), pick([0, 1, 0, 1, 2, "x"]), *bounds],
            lambda: ["bitop", pick(["and", "OR", "xor", "not", "x"]), key(), *self.some(key, 3)],
            lambda: [pick(["bitfield", "bitfield", "bitfield_ro"]), key(), *steps],
        ]
        words: Words = pick(makers)()
        return words

    def subsequences(self) -> list[Words]:
        texts = ["".join(self.random.choices("abc", k=self.random.randrange(30))) for _ in "ab"]
        least: Words = ["minmatchlen", self.integer()]
        options: list[Words] = [["len"], ["idx"], ["idx"], ["withmatchlen"], least]
        chosen = [word for one in self.some(lambda: self.random.choice(options), 3) for word in one]
        return [
            ["set", "a", texts[0]],
            ["del", "b"] if self.chance(0.15) else ["set", "b", texts[1]],
            ["lcs", "a", "b"],
            ["lcs", "b", "a", *chosen],
            ["object", "encoding", "a"],
        ]

    def plain(self) -> Words:
        key, pick = self.key, self.pick
        set_options = ["nx", "XX", "get", "get", "keepttl", "persist", *LIFETIMES]
        makers = [
            lambda: ["SET", key(), self.value()],
            lambda: ["set", key(), self.value(), *self.options(set_options)],
            lambda: ["set", key(), self.value(), *self.options(set_options)],
            lambda: ["setex", key(), self.time("ex"), self.value()],
            lambda: ["psetex", key(), self.time("px"), self.value()],
            lambda: [pick(["setnx", "getset", "append"]), key(), self.value()],
            lambda: ["get", key()],
            lambda: [pick(["get", "getdel", "strlen", "type", "incr", "decr", "persist"]), key()],
            lambda: ["getex", key(), *self.options(["persist", "nx", *LIFETIMES])],
            lambda: [pick(["mget", "exists", "touch", "del", "unlink"]), *self.some(key, 3)],
            lambda: [pick(["mset", "msetnx"]), *self.pairs()],
            lambda: [pick(["getrange", "substr"]), key(), self.offset(), self.offset()],
            lambda: ["setrange", key(), self.offset(), self.value()],
            lambda: [pick(["incrby", "decrby"]), key(), self.integer()],
            lambda: ["incrbyfloat", key(), pick([*FLOATS, *NOT_INTEGERS])],
            lambda: [pick(["rename", "renamenx"]), key(), key()],
            lambda: [
                "copy",
                key(),
                key(),
                *pick([[], ["replace"], ["db", self.database()], ["x"]]),
            ],
            self.expire,
            self.expire,
            *[self.of_hashes] * 9,
            *[self.of_bits] * 5,
            lambda: [pick(["ttl", "pttl", "expiretime", "pexpiretime"]), key()],
            lambda: pick([["ping"], ["ping", "x"], ["echo", self.value()], ["unwatch"]]),
            lambda: pick([["select", self.database()], ["client", "getname"], ["client", "no"]]),
            lambda: ["client", "setname", pick(["", "name", "two words"])],
        ]
        if self.chance(0.006):
            return [pick(["flushall", "flushdb"]), *pick([[], [], ["async"], ["now"]])]
        if self.chance(0.005):
            return ["nonesuch", *self.some(lambda: "word\r\n" * self.random.randrange(20), 4)]
        words: Words = pick(makers)()
        # Without its count, HRANDFIELD's reply is random.
        if self.chance(0.02) and words[0] != "hrandfield":
            return words[:-1] if len(words) > 1 and self.chance(0.5) else [*words, "more"]
        return words

    def group(self) -> list[Words]:
        """A command, or a whole transaction."""
        if self.chance(0.08):
            end = self.pick([["exec"]] * 12 + [["discard"], ["exec", "now"]])
            inner = self.some(self.plain, 8)
            if self.chance(0.1):
                inner.append(self.pick([["multi"], ["watch", self.key()]]))
            return [["multi"], *inner, end]
        if self.chance(0.02):
            return self.subsequences()
        if self.chance(0.04):
            return [["watch", *self.some(self.key, 2)]]
        if self.chance(0.03):
            # Redis counts a key that has expired until something looks at it.
            listing = self.pick([["dbsize"], ["keys", self.pick(PATTERNS)]])
            return [["exists", *KEYS], listing]
        if self.chance(0.01):
            return [self.pick([["exec"], ["discard"], ["auth", "x"], ["auth", "nobody", "x"]])]
        return [self.plain()]

    def batch(self) -> list[Words]:
        return [words for group in self.some(self.group, self.pick([1, 4, 30])) for words in group]
