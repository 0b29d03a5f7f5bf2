"""These tests share the fixtures of the end-to-end tests."""

import re
import runpy
from pathlib import Path

shared = runpy.run_path(str(Path(__file__).parents[1] / "e2e/conftest.py"))
folder, cleanup, serve = (shared[name] for name in ("folder", "cleanup", "serve"))

from harness.process import BUILD  # noqa: E402

# A sanitized build is no package: outside programs could not link with it.
if re.search(r"^RKV_SANITIZE:STRING=.", (BUILD / "CMakeCache.txt").read_text(), re.M):
    collect_ignore_glob = ["test_*.py"]
