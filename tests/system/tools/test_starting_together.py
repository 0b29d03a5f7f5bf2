"""A tool that is started along with its server waits for it, but not for one that is absent."""

import os
import re
import subprocess

from harness import PATIENCE_S, free_port, kvctl, program
from harness.process import ROOT


def paste(folder, lines):
    """Runs them in a checkout whose server is slow to start, and keeps to this test's own files."""
    programs = folder / "build/bin"
    programs.mkdir(parents=True)
    (programs / "kvserver").write_text(f'#!/bin/sh\nsleep 0.2\nexec "{program("kvserver")}"\n')
    (programs / "kvserver").chmod(0o700)
    for name in ("kvctl", "kvbench"):
        (programs / name).symlink_to(program(name))
    port = free_port()
    own = {
        "RDMAKV_PORT": str(port),
        "RDMAKV_URL": f"rkv://127.0.0.1:{port}",
        "RDMAKV_SOCKET": f"{folder}/sock",
        "RDMAKV_DATA_DIR": f"{folder}/data",
        "RDMAKV_MEMORY": "32M",
    }
    script = "\n".join(["set -e", "trap 'kill $!; wait' EXIT", *lines])
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=os.environ | own,
        capture_output=True,
        timeout=PATIENCE_S,
        check=False,
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def test_the_lines_of_the_readme_work_when_pasted(folder):
    lines = re.findall(r"^build/bin/.*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert paste(folder, lines) == b"hello"


def test_kvbench_waits_too(folder):
    assert b"ops_per_s" in paste(
        folder, ["build/bin/kvserver &", "build/bin/kvbench --keys 1 --ops 1"]
    )


def test_an_absent_server_is_reported_without_waiting_for_the_timeout(folder):
    done = kvctl(f"local://{folder}/nobody.sock", "--timeout", "1h", "ping")
    assert done.returncode == 2
    assert b"nothing listens there; start kvserver" in done.stderr
