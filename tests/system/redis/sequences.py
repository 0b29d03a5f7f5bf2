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
            lambda: ["copy", key(), key(), *pick([[], ["replace"], ["db", self.integer()], ["x"]])],
            self.expire,
            self.expire,
            lambda: [pick(["ttl", "pttl", "expiretime", "pexpiretime"]), key()],
            lambda: pick([["ping"], ["ping", "x"], ["echo", self.value()], ["unwatch"]]),
            lambda: pick([["select", self.integer()], ["client", "getname"], ["client", "no"]]),
            lambda: ["client", "setname", pick(["", "name", "two words"])],
        ]
        if self.chance(0.006):
            return [pick(["flushall", "flushdb"]), *pick([[], [], ["async"], ["now"]])]
        if self.chance(0.005):
            return ["nonesuch", *self.some(lambda: "word\r\n" * self.random.randrange(20), 4)]
        words: Words = pick(makers)()
        if self.chance(0.02):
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
