"""The release of each host that its back end needs."""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator

from ._cache import logger

# By the name of the package: the host's name, and its oldest release that is supported.
RELEASES = {
    "feast": ("Feast", "0.69.0"),
    "lmcache": ("LMCache", "0.5.7.post1"),
    "sglang": ("SGLang", "1.0.1"),
    "vllm": ("vLLM", "0.36.0"),
}


def _numbers(version: str) -> tuple[int, ...]:
    """Major, minor and patch. A candidate or a nightly build counts as the release it leads to."""
    match = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", version)
    return tuple(map(int, match.groups("0"))) if match else (0, 0, 0)


@contextlib.contextmanager
def importing(package: str) -> Iterator[None]:
    """Surrounds a back end's imports of its host. Its ImportError names the release needed."""
    host, needed = RELEASES[package]

    def refusal(reason: str) -> ImportError:
        message = f"rdmakv needs {host} {needed} or later, but {reason}"
        logger.error(message)  # some hosts' loaders replace the exception with one of their own
        return ImportError(message, name=package)

    try:
        installed = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        installed = ""
    # A build from a checkout without tags calls itself 0.0.0 or 0.1.dev1, whatever its age.
    if (0, 1, 0) < _numbers(installed) < _numbers(needed):
        raise refusal(f"{installed} is installed")
    try:
        yield
    except ImportError as error:
        which = f"{host} {installed}" if installed else "it"
        raise refusal(f"{which} could not be imported: {error}") from error
