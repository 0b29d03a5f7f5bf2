"""The same random commands go to this server and to a real Redis, whose replies must match.

$RKV_SEED and $RKV_ROUNDS choose the sequence and its length."""

import os
import subprocess

import pytest
from sequences import Commands
from talk import Talk

from harness import free_port, wait_until

SEED = int(os.environ.get("RKV_SEED", "1"))
ROUNDS = int(os.environ.get("RKV_ROUNDS", "120"))
SLACK_S = 1000  # between the two servers' clocks when they run a command; lifetimes differ by more
CLOCK_UNITS = {"ttl": 1, "expiretime": 1, "pttl": 1000, "pexpiretime": 1000}


@pytest.fixture
def redis_port(folder):
    port, log = free_port(), folder / "redis.log"
    log.touch()
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--databases", "1"]
    with subprocess.Popen(["redis-server", *flags, "--logfile", log], cwd=folder) as process:
        try:
            wait_until(lambda: "eady to accept" in log.read_text(), "Redis is ready")
            yield port
        finally:
            process.kill()


def unordered(words, reply):
    """Redis promises no order of keys, or of the fields of a hash that has a long value."""
    if words[0] == "hscan":
        return [reply[0], unordered(["hgetall"], reply[1])]
    has_pairs = words[0] == "hgetall" or (words[0] == "hrandfield" and len(words) == 4)
    if has_pairs and reply and isinstance(reply[0], bytes):
        return sorted(zip(reply[::2], reply[1::2], strict=True))
    return sorted(reply) if words[0] in ("keys", "hkeys", "hvals", "hrandfield") else reply


def agree(words, ours, theirs):
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = unordered(words, ours), unordered(words, theirs)
    if words[0] in CLOCK_UNITS and isinstance(ours, int) and isinstance(theirs, int) and theirs > 0:
        unit = CLOCK_UNITS[words[0]]
        # An absolute time that a command gave must come back exactly.
        exact = "expiretime" in words[0] and theirs > 4_000_000_000 * unit
        return ours == theirs if exact else ours > 0 and abs(ours - theirs) <= SLACK_S * unit
    return type(ours) is type(theirs) and ours == theirs


def compare(batch, ours, theirs):
    queued = []
    for i, (words, our, their) in enumerate(zip(batch, ours, theirs, strict=True)):
        if words[0] == "exec" and isinstance(their, list) and isinstance(our, list):
            compare(queued, our, their)
        elif not agree(words, our, their):
            story = "\n".join(repr(earlier)[:200] for earlier in batch[max(0, i - 12) : i + 1])
            pytest.fail(f"seed {SEED}:\n{story}\nours: {our!r:.300}\nRedis: {their!r:.300}")
        if their == "QUEUED":
            queued.append(words)
        elif words[0] in ("exec", "discard"):
            queued = []


@pytest.mark.parametrize(
    ("protocol", "durability"), [(2, "none"), (3, "none"), (2, "sync"), (3, "sync"), (2, "async")]
)
def test_replies_match(serve_resp, talk, cleanup, redis_port, protocol, durability):
    on_disk = durability != "none"
    options = {"memory": "6M", "log_size": "16M"} if on_disk else {}
    server = serve_resp(durability=durability, **options)
    pairs = [(talk(server), cleanup.enter_context(Talk(redis_port))) for _ in range(2)]
    for ours, theirs in pairs:
        assert type(ours("hello", protocol)) is type(theirs("hello", protocol))
    commands = Commands(f"{SEED} {protocol} {durability}")
    for round_number in range(ROUNDS):
        ours, theirs = commands.pick(pairs)
        batch = commands.batch()
        compare(batch, ours.pipeline(batch), theirs.pipeline(batch))
        if on_disk and round_number % 20 == 10:
            # More than the arena holds, which leaves the keys only on disk.
            fillers = [f"filler{i}" for i in range(120)]
            assert {*ours.pipeline([("set", key, bytes(60000)) for key in fillers])} == {"OK"}
            assert ours("del", *fillers) == len(fillers)
    if on_disk:
        assert server.stat("disk_loads") > 0
