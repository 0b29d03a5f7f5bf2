"""What a row of the benchmark is, and how it is judged."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Literal, TypeVar, cast

T = TypeVar("T")
VALUE_BYTES = 64
LLM_BLOCK_BYTES = 33_554_460
MIB = 1 << 20


class BenchError(Exception):
    """A row could not be measured. Missing a target is no error."""


@dataclass(frozen=True)
class Host:
    """Where a server runs."""

    address: str = ""  # of its RDMA device
    shell: tuple[str, ...] = ()  # takes a line of shell to it, as ssh does; empty for this host


@dataclass(frozen=True)
class Setting:
    """The circumstances of one row's run."""

    folder: Path  # empty, and on the disk that is measured
    quick: bool
    rdma_address: str
    software_rdma: bool
    trace: Path | None
    server_host: Host  # another one only if the row has `two_hosts`

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def runs(self, full: int = 5) -> int:
        return self.size(full, 1)


@dataclass
class Samples:
    ours: list[float]
    baseline: list[float] = field(default_factory=list)
    note: str = ""  # on the method, and so the same in every run
    others: dict[str, list[float]] = field(default_factory=dict)  # further series, by name
    observed: str = ""  # what else this run saw; it is printed and saved, but not published


def alternate(
    runs: int,
    ours: Callable[[], float],
    baseline: Callable[[], float],
    **others: Callable[[], float],
) -> Samples:
    """Runs A B, B A, A B..., so that a machine that drifts favours neither."""
    samples = Samples([], others={name: [] for name in others})
    sides = [(samples.ours, ours), (samples.baseline, baseline)]
    sides += [(samples.others[name], measure) for name, measure in others.items()]
    for _ in range(runs):
        for figures, measure in sides:
            figures.append(measure())
        sides.reverse()
    return samples


_outcomes: dict[str, object] = {}


def shared(name: str, measure: Callable[[], T]) -> T:
    """For rows that are measured together: the first does the work, and a failure fails all."""
    if name not in _outcomes:
        try:
            _outcomes[name] = measure()
        except BenchError as error:
            _outcomes[name] = error
    outcome = _outcomes[name]
    if isinstance(outcome, BenchError):
        raise outcome
    return cast(T, outcome)


@dataclass(frozen=True)
class Target:
    """A bound on ours / baseline ("ratio"), baseline / ours ("speedup") or ours ("figure")."""

    of: Literal["ratio", "speedup", "figure"]
    sense: Literal["at most", "at least", "under", "within"]
    bound: float
    or_under: str = ""  # it is also met if ours is under this one of the other series

    def score(self, samples: Samples) -> float:
        ours = median(samples.ours)
        if self.of == "figure":
            return ours
        baseline = median(samples.baseline)
        top, bottom = (ours, baseline) if self.of == "ratio" else (baseline, ours)
        return top / bottom if bottom else float("nan")

    def is_met(self, samples: Samples) -> bool:
        if self.or_under and median(samples.ours) < median(samples.others[self.or_under]):
            return True
        score = self.score(samples)
        return {
            "at most": score <= self.bound,
            "at least": score >= self.bound,
            "under": score < self.bound,
            "within": score <= self.bound and score * self.bound >= 1,
        }[self.sense]


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: str
    baseline: str
    target: Target | None
    measure: Callable[[Setting], Samples]
    needs: Literal["", "rdma", "lab", "trace"] = ""
    counted: bool = False  # its figure does not depend on time, so the machine may be busy
    two_hosts: bool = False  # its servers can run on another host


@dataclass
class Result:
    row: Row
    samples: Samples | None = None
    error: str = ""
    device: str = ""  # for a row over RDMA
    machine: str = ""
    quick: bool = False
