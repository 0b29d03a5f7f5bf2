"""pip installs the package from a git URL and from a wheel, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import PATIENCE_S
from harness.process import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rdmakv"
BUILDER = "scikit-build-core==1.2.1"
USE = """
import importlib.metadata, pathlib, sys, rdmakv
folder = pathlib.Path(rdmakv.__file__).parent
assert folder.is_relative_to(sys.prefix), folder
assert (folder / "py.typed").exists() and (folder / "_native.pyi").exists()
assert importlib.metadata.version("rdmakv") == rdmakv.__version__
with rdmakv.Client(sys.argv[1]) as client:
    client.increment("installs")
assert "librdmakv" not in pathlib.Path("/proc/self/maps").read_text()
"""


def test_pip_installs_a_git_url_and_a_wheel(server, client, tmp_path):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(
            ["nice", *map(str, command)],  # compilers give way to the tests that run beside them
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=5 * PATIENCE_S,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # A repository of the working tree as it is now.
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns("build", "build-*", ".*", "__pycache__", "tests")
    shutil.copytree(ROOT, source, ignore=ignored)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=")
    run(*git, "init", "-q")
    run(*git, "add", ".")
    run(*git, "-c", "commit.gpgsign=false", "commit", "-qm", "Snapshot")
    commit = run(*git, "rev-parse", "HEAD").strip()

    run(sys.executable, "-m", "venv", "from-git")
    run(sys.executable, "-m", "venv", "--without-pip", "from-wheel")
    pip = (tmp_path / "from-git/bin/python", "-m", "pip")
    builder = CACHE / BUILDER.replace("==", "-")
    if not builder.exists():
        run(*pip, "download", "--dest", "builder", BUILDER)
        CACHE.mkdir(parents=True, exist_ok=True)
        shutil.move(tmp_path / "builder", builder)
    install = ("install", "--no-index", "--find-links", builder, "--cache-dir", tmp_path / "kept")

    # pip keeps the wheel that it builds for a commit, which saves compiling a second one.
    run(*pip, *install, f"git+file://{source}@{commit}")
    (wheel,) = (tmp_path / "kept").rglob("rdmakv-*.whl")
    shutil.rmtree(source)
    run(*pip, "--python", "from-wheel/bin/python", *install, wheel)
    for environment in ("from-git", "from-wheel"):
        run(tmp_path / environment / "bin/python", "-I", "-c", USE, server.url("local"))
    assert client.get("installs") == b"2"


def test_the_guides_examples_run(server, monkeypatch):
    monkeypatch.setenv("RDMAKV_URL", server.url("local"))
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.DOTALL
    )
    assert examples
    names = {}
    for example in examples:
        exec(example, names)
