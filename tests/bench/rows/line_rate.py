"""Long values through the real client and server, over the model of a link."""

from dataclasses import dataclass, replace
from functools import partial

from model import MIB, Row, Samples, Setting, Target, alternate
from programs import BASELINES, Figures, figures

PAYLOAD_SHARE = 0.92  # of a link's bits, as line_rate.c has it


@dataclass(frozen=True)
class Trial:
    work: str
    gbit_per_s: int = 100
    round_trip_ns: int = 3000
    read_depth: int = 16
    messages_per_s: int = 20_000_000
    rails: int = 1  # and as many client threads, and workers
    value_bytes: int = 32 * MIB
    batch: int = 1

    def run(self) -> Figures:
        link = (self.gbit_per_s, self.round_trip_ns, self.read_depth, self.messages_per_s)
        load = (self.rails, self.rails, self.value_bytes, self.batch)
        return figures(BASELINES / "line_rate", self.work, *link, *load)

    def gb_per_s(self) -> float:
        return self.run()["bytes_per_s"] / 1e9


def beside_the_link(trial: Trial, setting: Setting) -> Samples:
    ours = [trial.gb_per_s() for _ in range(setting.runs())]
    return Samples(ours, [trial.gbit_per_s / 8 * PAYLOAD_SHARE])


def beside_one_rail(trial: Trial, setting: Setting) -> Samples:
    return alternate(setting.runs(), replace(trial, rails=2).gb_per_s, trial.gb_per_s)


def copied(trial: Trial, _: Setting) -> Samples:
    return Samples([100 * trial.run()["copied"]])


def link_row(name: str, title: str, trial: Trial, target: Target | None) -> Row:
    return Row(name, title, "GB/s", "the link", target, partial(beside_the_link, trial))


def rows_of(work: str) -> list[Row]:
    name, title, trial = f"model-{work}", f"32 MiB {work.upper()}", Trial(work)
    full = Target("ratio", "at least", 0.95)
    batch = replace(trial, value_bytes=MIB, batch=128)
    return [
        link_row(name, title, trial, full),
        link_row(f"{name}-batch", f"Batch of 128 {work.upper()}s of 1 MiB", batch, full),
        Row(
            f"{name}-rails",
            f"{title}, two rails and two client threads",
            "GB/s",
            "one of each",
            Target("ratio", "at least", 1.85),
            partial(beside_one_rail, trial),
        ),
        link_row(f"{name}-400", f"{title} at 400 Gb/s", replace(trial, gbit_per_s=400), None),
        Row(
            f"{name}-copied",
            f"Bytes of a {title} that either processor copies",
            "%",
            "",
            Target("figure", "under", 1),
            partial(copied, trial),
        ),
    ]


ROWS = [
    *rows_of("get"),
    link_row("model-get-stalled", "32 MiB GET, READ depth 1", Trial("get", read_depth=1), None),
    *rows_of("put"),
]
