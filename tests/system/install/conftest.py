"""The tests of installing and packaging."""

import re

from harness.process import BUILD

# A sanitized build is no package: outside programs could not link with it.
if re.search(r"^RKV_SANITIZE:STRING=.", (BUILD / "CMakeCache.txt").read_text(), re.M):
    collect_ignore_glob = ["test_*.py"]
