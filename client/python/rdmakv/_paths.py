"""Paths of files that are read again for each connection."""

import os

from ._types import Path


def anchored(path: Path | None) -> Path | None:
    """One that still names the file after the process has changed its working directory."""
    return (
        os.path.join(os.getcwd(), os.fsdecode(path)) if path and not os.path.isabs(path) else path
    )
