"""The example that keeps a real model's prefix, each run in a process of its own."""

import os
import subprocess
import sys

import pytest

from harness import PATIENCE_S
from harness.process import BUILD, ROOT


def run_example(server):
    done = subprocess.run(
        [
            os.environ.get("RKV_MODEL_PYTHON", sys.executable),
            ROOT / "client/python/examples/prefix_cache.py",
        ],
        env={**os.environ, "PYTHONPATH": str(BUILD / "python"), "RDMAKV_URL": server.url("local")},
        capture_output=True,
        text=True,
        timeout=5 * PATIENCE_S,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(line.split(": ", 1) for line in done.stdout.splitlines())


def test_a_second_process_restores_the_prefix_and_gets_the_same_logits(serve, connect):
    server = serve(memory="64M")
    client = connect(server.url("local"))
    computed = run_example(server)
    assert computed.pop("restored") == "0 of 123 tokens"
    assert computed["next token"] == "' fox'"

    restored = run_example(server)
    assert restored.pop("restored") == "112 of 123 tokens"
    assert restored == computed

    # After a hole the rest is computed, in a matrix of another size, which may round differently.
    chain = list(client.scan_keys())
    assert len(chain) == 7
    client.delete(chain[0])
    mended = run_example(server)
    assert int(mended["restored"].split()[0]) in range(0, 112, 16)
    assert float(mended["its logit"]) == pytest.approx(float(computed["its logit"]), abs=1e-3)
    assert all(client.exists_many(chain))
