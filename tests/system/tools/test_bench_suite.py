"""How ./dev bench judges, orders and publishes its measurements."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"
model = runpy.run_path(str(BENCH / "model.py"))


@pytest.mark.parametrize(
    ("of", "sense", "bound", "met"),
    [
        ("ratio", "at most", 0.25, True),
        ("ratio", "at most", 0.2, False),
        ("speedup", "at least", 4, True),
        ("speedup", "at least", 5, False),
        ("ratio", "within", 4, True),
        ("ratio", "within", 3, False),
        ("speedup", "within", 3, False),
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


def test_a_tail_may_be_under_the_other_series_instead():
    target = model["Target"]("ratio", "at most", 3, or_under="Valkey")
    assert target.is_met(model["Samples"]([40], [10], others={"Valkey": [41]}))
    assert not target.is_met(model["Samples"]([40], [10], others={"Valkey": [40]}))


def script(name, *arguments):
    command = [sys.executable, "-B", BENCH / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def results(path, name, ours, baseline=(), quick=False, **texts):
    samples = {"ours": ours, "baseline": list(baseline), **texts} if ours else None
    row = {"name": name, "samples": samples, "error": "" if ours else "it broke", "quick": quick}
    path.write_text(json.dumps({"rows": [row | {"device": "", "machine": "a machine"}]}))
    return path


@pytest.fixture
def checkout(tmp_path):
    for folder in ("docs/reference", "tests/bench"):
        (tmp_path / folder).mkdir(parents=True)
    for page in ("README.md", "docs/reference/benchmarks.md"):
        shutil.copy(BENCH.parents[1] / page, tmp_path / page)
    return tmp_path


def publish(checkout, *files):
    done = script("publish.py", "--root", checkout, *files)
    assert done.returncode == 0, done.stderr
    assert "no page has" not in done.stderr
    return (checkout / "docs/reference/benchmarks.md").read_text()


def test_later_results_replace_earlier_ones_unless_they_failed(checkout):
    first = results(checkout / "1.json", "local-get", [7, 8, 9], [16, 16, 16])
    other = results(checkout / "2.json", "local-put", [3], [333])
    page = publish(checkout, first, other)
    assert re.search(r"`local-get` .* 8 µs \(7 to 9\) .* 2. the speed .*missed", page)

    better = results(checkout / "3.json", "local-get", [0.125], [16])
    page = publish(checkout, better, results(checkout / "4.json", "local-put", None))
    assert re.search(r"`local-get` .* 128. the speed \| at least 60. the speed \|", page)
    assert re.search(r"`local-put` .* 111. the speed", page)
    assert "0.125 µs" in (checkout / "README.md").read_text()
    labels = ElementTree.parse(checkout / "docs/reference/benchmarks.svg").getroot().itertext()
    assert "128\N{MULTIPLICATION SIGN}" in labels


def test_a_rows_method_is_published_but_not_what_one_run_observed(checkout):
    texts = {"note": "the keys are shuffled", "observed": "the seventh try was slow"}
    page = publish(checkout, results(checkout / "1.json", "local-get", [1], [2], **texts))
    assert texts["note"] in page and texts["observed"] not in page


def test_quick_runs_and_other_files_are_not_published(checkout):
    before = (checkout / "docs/reference/benchmarks.md").read_text()
    quick = results(checkout / "quick.json", "local-get", [1], [2], quick=True)
    for file, cause in ((quick, "--quick"), (checkout / "README.md", "is not from ./dev bench")):
        done = script("publish.py", "--root", checkout, file)
        assert done.returncode == 1 and cause in done.stderr
    assert (checkout / "docs/reference/benchmarks.md").read_text() == before


def test_a_failing_row_loses_no_other(tmp_path, monkeypatch):
    monkeypatch.delenv("RKV_VALKEY", raising=False)
    saved = tmp_path / "results.json"
    rows = ["resp-get", "resp-set"]
    done = script("run.py", "--quick", "--dir", tmp_path, "--json", saved, *rows)
    assert done.returncode == 1
    errors = [row["error"] for row in json.loads(saved.read_text())["rows"]]
    assert ["Valkey" in error for error in errors] == [True, True]
