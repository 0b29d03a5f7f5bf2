"""What a back end says of a host that it cannot use. Each host here is an empty stand-in."""

import subprocess
import sys
from pathlib import Path

import pytest
import rdmakv
from rdmakv._hosts import RELEASES

back_ends = pytest.mark.parametrize(
    "module", ["feast", "lmcache_plugin", "lmcache_remote", "sglang", "vllm"]
)


def refusal(folder, module, version):
    """The last line of a program that imports the back end, with that release of its host."""
    package = module.partition("_")[0]
    if version:
        (folder / f"{package}.py").touch()
        about = folder / f"{package}-{version}.dist-info"
        about.mkdir()
        (about / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    result = subprocess.run(
        [sys.executable, "-S", "-c", f"import rdmakv.{module}"],
        env={"PYTHONPATH": f"{folder}:{Path(rdmakv.__file__).parents[1]}"},
        capture_output=True,
        text=True,
        check=False,
    )
    start = "ImportError: rdmakv needs {} {} or later, but ".format(*RELEASES[package])
    line = result.stderr.splitlines()[-1]
    assert line.startswith(start)
    return line.removeprefix(start)


@back_ends
def test_an_old_host_is_told_the_release_needed(folder, module):
    assert refusal(folder, module, "0.4.10.post2") == "0.4.10.post2 is installed"


@pytest.mark.parametrize("version", [None, "0.1.dev1+g12ab", "0.36.0rc1", "0.100.0"])
def test_any_other_host_is_judged_by_what_it_has(folder, version):
    assert "could not be imported: No module named 'vllm" in refusal(folder, "vllm", version)


def test_the_releases_needed_are_those_tested():
    lists = Path(__file__).parent.rglob("requirements.txt")
    pinned = {line for path in lists for line in path.read_text().splitlines()}
    assert {f"{package}=={release}" for package, (_, release) in RELEASES.items()} <= pinned
