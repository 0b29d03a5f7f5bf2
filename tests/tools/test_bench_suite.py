"""How ./dev bench judges and orders its measurements."""

import runpy
from pathlib import Path

import pytest

model = runpy.run_path(str(Path(__file__).parents[1] / "bench/model.py"))


@pytest.mark.parametrize(
    ("of", "sense", "bound", "met"),
    [
        ("ratio", "at most", 0.25, True),
        ("ratio", "at most", 0.2, False),
        ("speedup", "at least", 4, True),
        ("speedup", "at least", 5, False),
        ("figure", "under", 2, False),
        ("figure", "under", 3, True),
    ],
)
def test_targets_judge_medians(of, sense, bound, met):
    samples = model["Samples"](ours=[1, 2, 90], baseline=[8, 0, 9])
    assert model["Target"](of, sense, bound).is_met(samples) == met


def test_neither_side_always_goes_first():
    turns = iter(range(6))
    samples = model["alternate"](3, lambda: next(turns), lambda: next(turns))
    assert (samples.ours, samples.baseline) == ([0, 3, 4], [1, 2, 5])
