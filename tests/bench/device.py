"""The disk itself: what files take on it, the page cache, and the baselines fio and Kvrocks."""

import json
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from model import BenchError
from programs import DEADLINE_S, Redis, daemon, flags, free_port, run

# Its default, and more: each waits for its own sync or read, so they bound the disk's queue.
KVROCKS_WORKERS = (8, 64)


def files(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (f"{parent}/{name}" for name in names)


def allocated_bytes(folder: Path) -> int:
    total = 0
    for path in files(folder):
        with suppress(FileNotFoundError):
            total += 512 * os.stat(path).st_blocks
    return total


def drop_cached(folder: Path) -> int:
    """Pages that are dirty, or that a process has mapped, stay. Returns the number of files."""
    paths = list(files(folder))
    for path in paths:
        with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return len(paths)


def written_bytes(folder: Path) -> int:
    """What the folder's device has written, the file system's journal included.

    A process's own count will not do: it has the whole of a large folio for each page it dirties.
    """
    number = folder.stat().st_dev
    counts = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}/stat")
    if not counts.exists():
        raise BenchError(f"{folder} is on no block device that counts its writes")
    os.sync()
    return 512 * int(counts.read_text().split()[6])


def fio(path: Path, way: str, block: int, depth: int, total: int, seconds: float) -> float:
    """Bytes a second of a "write" or a "randread", which ends after `total` or `seconds`."""
    options = {"name": "bench", "filename": str(path).replace(":", r"\:"), "rw": way}
    options |= {"ioengine": "io_uring", "direct": "1", "output-format": "json"}
    options |= {"bs": str(block), "iodepth": str(depth), "size": str(total)}
    options |= {"runtime": f"{round(seconds * 1000)}ms"}
    options |= {"sync": "dsync"} if way == "write" else {"randrepeat": "0"}
    output = run("fio", *(f"--{name}={value}" for name, value in options.items()))
    job = json.loads(output[output.index("{") :])["jobs"][0]
    return float(job[way.removeprefix("rand")]["bw_bytes"])


def kvrocks_program() -> str:
    program = os.environ.get("RKV_KVROCKS")
    if not program:
        raise BenchError("it needs Kvrocks: install micromamba, or set $RKV_KVROCKS to the server")
    return program


@contextmanager
def kvrocks(folder: Path, cache_mib: int, workers: int, *, synced: bool = False) -> Iterator[Redis]:
    """Over TCP on loopback, since only one of its workers would serve a Unix socket."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # for a thousand connections
    folder.mkdir(exist_ok=True)
    port = free_port()
    options = flags({"bind": "127.0.0.1", "port": port, "dir": folder, "log_dir": "stdout"})
    options += ["--workers", str(workers), "--rocksdb.compression", "no"]
    options += ["--rocksdb.block_cache_size", str(cache_mib)]
    options += ["--rocksdb.block_size", "4096"]  # by default a get would read 16 KiB
    options += ["--rocksdb.write_options.sync", "yes" if synced else "no"]
    with daemon("Ready to accept", kvrocks_program(), *options) as pid:
        yield Redis(pid, f"127.0.0.1:{port}")


def compact(peer: Redis) -> None:
    """Leaves Kvrocks with empty memtables and one sorted run, where its reads are fastest."""
    host, port = peer.endpoint.split(":")
    cli = ["redis-cli", "-h", host, "-p", port]
    run(*cli, "COMPACT")
    deadline = time.monotonic() + DEADLINE_S
    while "is_compacting:no" not in run(*cli, "INFO", "rocksdb"):
        if time.monotonic() > deadline:
            raise BenchError("Kvrocks did not finish compacting")
        time.sleep(0.1)
