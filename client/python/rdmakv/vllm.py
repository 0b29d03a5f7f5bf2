"""A secondary tier of vLLM's KV offloading. A value is one chunk of its CPU tier."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, NamedTuple

from . import _batches as batches
from . import _hosts
from . import _native as native
from ._cache import Cache, Lane, logger
from ._native import Batch
from .errors import Error, TooLargeError

with _hosts.importing("vllm"):
    from vllm.v1.kv_offload.async_lookup import AsyncLookupManager  # type: ignore[import]
    from vllm.v1.kv_offload.base import Locality, LookupResult, Medium  # type: ignore[import]
    from vllm.v1.kv_offload.file_mapper import FileMapper  # type: ignore[import]
    from vllm.v1.kv_offload.tiering import base as host  # type: ignore[import]

# A long prompt is one job of many GiB, and the timeout is for one batch.
_BATCH_BYTES = 256 << 20


def _space(spec: Any, chunk_bytes: int) -> str:
    """Engines share chunks where vLLM's own file tier would, if the layout and size agree too."""
    config = spec.config
    mapper = FileMapper.from_offloading_spec("", spec, spec.blocks_per_chunk, True)
    layout = None if config.canonical_layout else config.kv_cache_layout
    about = json.dumps([mapper.get_run_config(), mapper.rank, layout, chunk_bytes], sort_keys=True)
    return f"vllm/{config.model.name}/{hashlib.sha256(about.encode()).hexdigest()[:16]}/"


class _Lookups(AsyncLookupManager):  # type: ignore[misc]
    """vLLM's lookup thread, which asks once a step for all the keys of a request."""

    def __init__(self, tier_type: str, ask: Callable[[list[bytes]], list[bool]]) -> None:
        self._ask = ask
        super().__init__(tier_type)

    def batch_lookup(self, keys: list[bytes], req_context: object) -> list[bool]:
        return self._ask(keys)


class _Outcome(NamedTuple):
    done: list[bytes]
    failed: list[bytes]
    began: float
    ended: float


class Tier(host.SecondaryTierManager):  # type: ignore[misc]
    """vLLM calls it from its scheduler, under one lock. Only drain_jobs() and shutdown() wait."""

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        parent_ctx: Any,
        tier_type: str,
        backpressure_detector: object = None,
        access_mode: object = "readwrite",
        locality: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(offloading_spec, parent_ctx, tier_type, backpressure_detector, access_mode)
        self.locality = None if locality is None else Locality(locality)
        if self.block_size_bytes > native.VALUE_BYTES_MAX:
            raise TooLargeError(
                f"a chunk of {self.block_size_bytes} bytes is over rdmakv's limit of "
                f"{native.VALUE_BYTES_MAX}; lower block_size in kv_connector_extra_config"
            )
        self._space = _space(offloading_spec, self.block_size_bytes)
        if not self.access_mode.can_write:
            settings["renew"] = False
        self._cache = Cache(**settings)
        self._pool = parent_ctx.kv_view.cast("B")
        # A connection and a thread for each kind of work, so that none waits behind another.
        self._asker, self._reader, self._writer = (Lane(self._cache) for _ in range(3))
        self._loads = futures.ThreadPoolExecutor(1, "rdmakv-load")
        self._stores = futures.ThreadPoolExecutor(1, "rdmakv-store")
        self._lookups = _Lookups(tier_type, self._exist)
        self._jobs: list[tuple[Any, futures.Future[_Outcome]]] = []
        try:
            self._reader.client().register(self._pool)
        except Error as error:
            logger.warning("rdmakv: chunks will be copied, not read in place: %s", error)

    def _names(self, keys: list[bytes]) -> list[bytes]:
        return self._cache.names(self._space, (key.hex() for key in keys))

    def _exist(self, keys: list[bytes]) -> list[bool]:
        return self._asker.each(native.OP_EXISTS, self._names(keys))

    def _transfer(
        self, lane: Lane, make: Callable[..., Batch], keys: list[bytes], chunk_ids: list[int]
    ) -> _Outcome:
        began, size = time.monotonic(), self.block_size_bytes

        def run(part: slice) -> list[bool]:
            chunks = [self._pool[i * size : (i + 1) * size] for i in chunk_ids[part]]
            return lane.run(len(chunks), lambda: make(self._names(keys[part]), chunks))

        step = max(1, _BATCH_BYTES // size)
        flags = [flag for i in range(0, len(keys), step) for flag in run(slice(i, i + step))]
        done = [key for key, flag in zip(keys, flags, strict=True) if flag]
        failed = [key for key, flag in zip(keys, flags, strict=True) if not flag]
        return _Outcome(done, failed, began, time.monotonic())

    def _submit(
        self, job: Any, thread: futures.Executor, lane: Lane, make: Callable[..., Batch]
    ) -> None:
        # A load for which the CPU tier has no room moves nothing, and must report success.
        keys, chunk_ids = (
            (list(job.keys), list(map(int, job.chunk_ids))) if job.materialize() else ([], [])
        )
        self._jobs.append((job, thread.submit(self._transfer, lane, make, keys, chunk_ids)))

    def lookup(self, key: bytes, req_context: object) -> Any:
        found = self._lookups.lookup(key, req_context)
        if found is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def submit_load(self, job_metadata: Any) -> None:
        self._submit(job_metadata, self._loads, self._reader, batches.get_into)

    def submit_store(self, job_metadata: Any) -> None:
        self._submit(job_metadata, self._stores, self._writer, self._cache.put)

    def get_finished_jobs(self) -> Iterable[Any]:
        results, running = [], []
        for job, future in self._jobs:
            if future.done():
                results.append(self._finish(job, future.result()))
            else:
                running.append((job, future))
        self._jobs = running
        return results

    def _finish(self, job: Any, outcome: _Outcome) -> Any:
        if job.is_promotion:
            # Or the scheduler would go on asking for a chunk that was evicted after its lookup.
            self._lookups.mark_miss(outcome.failed)
        else:
            self._lookups.mark_present(outcome.done)
        return host.JobResult(
            job_id=job.job_id,
            success=not outcome.failed,
            successful_keys=outcome.done if job.is_promotion and outcome.failed else None,
            transfer_time=outcome.ended - outcome.began,
            transfer_bytes=len(outcome.done) * self.block_size_bytes,
            finished_at=outcome.ended,
        )

    def on_schedule_end(self, context: object) -> None:
        self._lookups.flush()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)
        if self._cache.renewer:
            # The GPU or the CPU tier may have held its head, which was then never looked up here.
            # On this thread, it follows the request's stores.
            keys = tuple(req_context.get_prefix_keys(None))
            self._stores.submit(self._cache.touch, self._space, (key.hex() for key in keys))

    def drain_jobs(self) -> None:
        futures.wait([future for _, future in self._jobs])

    def shutdown(self) -> None:
        self._lookups.shutdown()
        for thread in (self._loads, self._stores):
            thread.shutdown(cancel_futures=True)
        self._jobs.clear()
        self._cache.close()
        for lane in (self._asker, self._reader, self._writer):
            lane.close()
        self._pool.release()  # vLLM unmaps it next
