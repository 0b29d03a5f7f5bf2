"""What ./dev demo shows once it has a device. The script checks each of its own claims."""

import pytest

from harness import run
from harness.process import BUILD, ROOT


@pytest.mark.rdma
def test_the_demo_runs_to_its_end():
    assert "Done: seven gets" in run(ROOT / "tests/support/dev/show", BUILD / "bin").stdout
