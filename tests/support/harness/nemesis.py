"""Seeded faults for a cluster, several at a time."""

import random
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from .cluster import Cluster, Member, Report
from .etcd import EtcdMember
from .network import Host

Victim = Member | EtcdMember

# A fault is "WHAT WHOM". `deafen` loses what is sent to the victim, and `mute` what it sends.
# `disown` parts it from etcd alone, and `split` from the rest of its shard alone.
TO_PROCESSES = [
    *(f"{what} {whom}" for what in ("kill", "freeze") for whom in ("primary", "replica", "etcd")),
    *("kill primary", "freeze primary", "stop primary", "kill shard"),
    *("wipe primary", "wipe replica", "promote replica", "promote replica"),
    *("move slots", "cancel slots", "interrupt source", "interrupt target"),
]
TO_LINKS = [
    *(f"{what} {whom}" for what in ("part", "deafen", "mute") for whom in ("primary", "replica")),
    *("part etcd", "deafen etcd", "disown primary", "disown replica", "split primary"),
]
TO_THE_CABLE = ["part guest", "deafen guest", "mute guest", "garble guest"]

COUNTERS = {"replication_snapshots": "snapshots", "replication_log_catchups": "log catch-ups"}


@dataclass
class Fault:
    name: str
    whom: str
    delay_s: float
    # It undoes itself, and tells whether it took place: the cluster may refuse a command.
    strike: Callable[[], bool]


class Nemesis:
    """`seen` counts the faults that took place, by name, and `effects` what they led to."""

    def __init__(self, cluster: Cluster, seed: int, deck: Sequence[str], takeover_s: float) -> None:
        """`takeover_s` is about how long a primary must be gone before another one serves."""
        self.cluster, self.network = cluster, cluster.network
        self.seen: Counter[str] = Counter()
        self.effects: Counter[str] = Counter()
        self._chance = random.Random(seed)
        self._deck, self._hand = deck, list[str]()
        self._takeover_s = takeover_s
        self._status = cluster.settle()
        self._claimed: set[object] = set()
        self._counts: dict[tuple[Member, int, str], int] = {}
        self._count()
        self.effects.clear()  # the first copies are no fault's doing

    def strike(self, count: int) -> str:
        """Plays about this many overlapping faults, and returns them as text once the cluster has
        settled again."""
        self._claimed.clear()
        faults = self._deal(count)
        text = ", ".join(f"{fault.name} {fault.whom}" for fault in faults)

        def play(fault: Fault) -> bool:
            time.sleep(fault.delay_s)
            return fault.strike()

        try:
            with ThreadPoolExecutor(len(faults)) as pool:
                for fault, done in zip(faults, pool.map(play, faults), strict=True):
                    self.seen[fault.name] += done
            self.cluster.etcd.start()
            self._compare(self.cluster.settle())
            self._count()
        except Exception as failure:
            failure.add_note(f"the faults were: {text}")
            raise
        return text

    def _deal(self, count: int) -> list[Fault]:
        """From a shuffled deck, so that each has its turn. One whose victim is taken waits."""
        if len(self._hand) < count:
            self._hand += self._chance.sample(self._deck, len(self._deck))
        faults: list[Fault] = []
        for name in list(self._hand):
            if len(faults) < count and (fault := self._plan(name)):
                self._hand.remove(name)
                faults.append(fault)
        return faults

    def _compare(self, status: Report) -> None:
        for before, after in zip(self._status["shards"], status["shards"], strict=True):
            self.effects["failovers"] += primary_of(before) != primary_of(after)
        slots = ([shard["slots"] for shard in each["shards"]] for each in (self._status, status))
        self.effects["moves"] += next(slots) != next(slots)
        self._status = status

    def _count(self) -> None:
        for member in self.cluster.members:
            stats = member.stats()
            for name, effect in COUNTERS.items():
                key = (member, member.starts, name)
                self.effects[effect] += int(stats[name]) - self._counts.get(key, 0)
                self._counts[key] = int(stats[name])

    # Plans are drawn before anything happens, so that the seed alone decides them.

    def _claim(self, *things: object) -> bool:
        free = self._claimed.isdisjoint(things)
        if free:
            self._claimed.update(things)
        return free

    def _plan(self, name: str) -> Fault | None:
        what, whom = name.split()
        chance = self._chance
        delay_s = chance.uniform(0, 0.5) * self._takeover_s
        # Most outlast the leases, and some end just as a successor steps in.
        hold_s = (
            self._takeover_s * chance.choice([0.15, 0.6, 1, 1.3, 1.3]) * chance.uniform(0.8, 1.2)
        )
        shard = chance.randrange(len(self._status["shards"]))
        group = self.cluster.replica_group(shard, self._status)

        if whom in ("slots", "source", "target"):
            return self._plan_move(name, delay_s, hold_s)
        if whom == "guest":
            cut = partial(self._cut, what, self.network.hosts[1], None, hold_s)
            return Fault(name, "2", delay_s, cut)
        if whom == "shard":
            order = chance.sample(group, len(group))
            kill = partial(self._kill, order, hold_s)
            return Fault(name, str(order), delay_s, kill) if self._claim(*group) else None

        victims: dict[str, Sequence[Victim]] = {
            "primary": group[:1],
            "replica": group[1:],
            "etcd": self.cluster.etcd.members,
        }
        victim = chance.choice(victims[whom])
        strike: Callable[[], bool]
        if what == "kill":
            strike = partial(self._kill, [victim], hold_s)
        elif what == "freeze":
            strike = partial(self._freeze, victim, hold_s)
        elif what in ("stop", "wipe", "promote"):
            assert isinstance(victim, Member)
            strike = partial(getattr(self, f"_{what}"), victim, hold_s)
        else:
            others = {"disown": self.cluster.etcd.hosts, "split": [m.machine for m in group]}
            strike = partial(self._cut, what, victim.machine, others.get(what), hold_s)

        if what == "wipe":
            if not self._claim(victim, ("wipe", shard)):
                return None
            assert isinstance(victim, Member)
            self._lose_disk(victim, shard)
        elif what in ("kill", "freeze", "stop") and not self._claim(victim):
            return None
        label = victim.address if isinstance(victim, Member) else victim.name
        return Fault(name, label, delay_s, strike)

    def _plan_move(self, name: str, delay_s: float, hold_s: float) -> Fault | None:
        """Half of the longest run of slots that any shard has, so that none is ever left bare."""
        shards, chance = self._status["shards"], self._chance
        source = max(shards, key=lambda shard: int(shard["slot_count"]))
        target = chance.choice([shard for shard in shards if shard is not source])
        runs = (range(int(a), int(b) + 1) for a, b in re.findall(r"(\d+)-(\d+)", source["slots"]))
        run = max(runs, key=len)
        half = chance.choice([run[: len(run) // 2], run[len(run) // 2 :]])
        slots = f"{half[0]}-{half[-1]}"
        what, whom = name.split()
        victim = self.cluster.member(primary_of(source if whom == "source" else target))
        if not self._claim("move", *([victim] if what == "interrupt" else [])):
            return None
        pause_s = chance.uniform(0, 0.15) * self._takeover_s

        def strike() -> bool:
            if not self._command("rebalance", "--slots", slots, "--to", target["id"]):
                return False
            if what == "move":
                return True
            time.sleep(pause_s)
            move = (self.cluster.try_status() or {}).get("move")
            if what == "cancel":
                cancelled = self._command("rebalance", "--cancel")
                self.effects["moves cancelled"] += bool(move) and cancelled
                return cancelled
            self.effects["moves interrupted"] += bool(move)
            return self._kill([victim], hold_s)

        whither = f"{slots} from {source['id']} to {target['id']}"
        return Fault(name, whither, delay_s / 4, strike)

    # The faults.

    def _command(self, *words: object) -> bool:
        timeout_s = self._takeover_s
        return self.cluster.try_ctl(*words, "--no-wait", timeout_s=timeout_s).returncode == 0

    def _kill(self, victims: Sequence[Victim], hold_s: float) -> bool:
        for victim in victims:
            victim.kill()
        for victim in victims:
            time.sleep(hold_s / len(victims))
            victim.start()
        return True

    def _freeze(self, victim: Victim, hold_s: float) -> bool:
        victim.freeze()
        time.sleep(hold_s)
        victim.thaw()
        return True

    def _stop(self, victim: Member, hold_s: float) -> bool:
        victim.stop()
        time.sleep(hold_s)
        victim.start()
        return True

    def _lose_disk(self, victim: Member, shard: int) -> None:
        """Before the other faults begin, since they may leave the victim with the only copy."""
        victim.kill()
        entries = self.cluster.status()["shards"][shard]["members"]
        if any(entry["in_sync"] and entry["address"] != victim.address for entry in entries):
            victim.wipe()
            self.effects["disks lost"] += 1

    def _wipe(self, victim: Member, hold_s: float) -> bool:
        time.sleep(hold_s / 2)
        victim.start()
        return True

    def _promote(self, victim: Member, _: float) -> bool:
        return self._command("failover", victim.address)

    def _cut(self, what: str, host: Host, others: list[Host] | None, hold_s: float) -> bool:
        others = others or self.network.hosts
        these, those = (others, [host]) if what == "deafen" else ([host], others)
        percent = 5 if what == "garble" else 100
        with self.network.lossy(percent, these, those, one_way=what in ("deafen", "mute")):
            time.sleep(hold_s)
        return True


def primary_of(shard: Report) -> str:
    return str(next(entry["address"] for entry in shard["members"] if entry["role"] == "primary"))
