"""These tests need the real hosts, which ./dev test backends installs."""

import os

# Before any is imported: no usage reports, and no look-ups of models.
os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_NO_USAGE_STATS="1")
