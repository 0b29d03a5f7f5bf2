"""The registry's tests share the fixtures of the end-to-end tests."""

import runpy
from pathlib import Path

shared = runpy.run_path(str(Path(__file__).parents[1] / "e2e/conftest.py"))
folder, cleanup, make_etcd = (shared[name] for name in ("folder", "cleanup", "make_etcd"))
