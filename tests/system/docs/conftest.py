"""The tests of the manual."""

from harness.process import BUILD

# A build with a sanitizer has no module for the examples in Python.
if "RKV_SANITIZE:STRING=\n" not in (BUILD / "CMakeCache.txt").read_text():
    collect_ignore = ["test_examples.py"]
