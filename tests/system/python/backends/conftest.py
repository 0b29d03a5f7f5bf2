"""These tests need the real LMCache and SGLang, which ./dev test backends installs."""

import os

# Before either is imported: no usage reports, and no look-ups of models.
os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
