"""The asyncio client, which the library's descriptor drives."""

import asyncio
import functools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar, cast

from . import _batches as batches
from . import _hashes as hashes
from . import _native as native
from . import _plans as plans
from . import _typed as typed
from ._client import Client
from ._deletion import AsyncDeletion, Progress
from ._memory import OnDeviceError
from ._native import Batch, Scan
from ._paths import anchored
from ._transfer import Deadline, Plan
from ._types import (
    ClientStats,
    Fields,
    Item,
    Key,
    Memory,
    Namespace,
    Pairs,
    Path,
    Seconds,
    Tensors,
    Ttls,
    Value,
)
from ._watch import AsyncWatcher
from .errors import CorruptError, Error, ForkedError, InvalidError, WrongTypeError

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="AsyncClient")
_BATCHES_MAX = 4096  # the library's limit; further calls wait
_PAGE_ITEMS = 256
_PAGE_BYTES = 4 << 20


_Page = list[tuple[_T | Error, bytes]]  # each item, and the cursor that follows it


def _next_page(scan: Scan[_T]) -> _Page[_T]:
    """A damaged value or a hash ends the page, with its error in its place."""
    page: _Page[_T] = []
    size = 0
    try:
        for item in scan:
            page.append((item, scan.cursor))
            size += len(item[1]) if isinstance(item, tuple) else 0
            if len(page) == _PAGE_ITEMS or size >= _PAGE_BYTES:
                break
    except (CorruptError, WrongTypeError) as error:
        if error.key is None:
            raise
        page.append((error, scan.cursor))
    return page


class AsyncScan(AsyncIterator[_T]):
    """What AsyncClient.scan() and scan_keys() give."""

    def __init__(
        self, items: AsyncGenerator[tuple[_T | Error, bytes], None], cursor: bytes
    ) -> None:
        self._items = items
        self._cursor = cursor

    @property
    def cursor(self) -> bytes:
        """From this, another scan with the same arguments goes on. It may repeat some keys."""
        return self._cursor

    async def __anext__(self) -> _T:
        item, self._cursor = await anext(self._items)
        if isinstance(item, Error):  # Raised inside the generator, it would end it.
            raise item
        return item

    async def aclose(self) -> None:
        await self._items.aclose()


class AsyncClient:
    """Client's methods as coroutines, for the tasks of one event loop.

    It connects at `async with`, or at its first call. Once a cancelled call has ended, nothing
    touches its buffers; a cancelled write may have been applied.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        timeout: Seconds = 10.0,
        secret_file: Path | None = None,
        tls_ca_file: Path | None = None,
        tls_cert_file: Path | None = None,
        tls_key_file: Path | None = None,
        tls_server_name: str | None = None,
        lazy: bool = False,
        fail_fast: bool = False,
        token_cache: bool = True,
    ) -> None:
        self._url = url
        self._make = functools.partial(
            Client,
            timeout=timeout,
            secret_file=anchored(secret_file),
            tls_ca_file=anchored(tls_ca_file),
            tls_cert_file=anchored(tls_cert_file),
            tls_key_file=anchored(tls_key_file),
            tls_server_name=tls_server_name,
            lazy=lazy,
            fail_fast=fail_fast,
            token_cache=token_cache,
        )
        self._pid = os.getpid()
        self._closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._client: Client | None = None
        self._aside: Client | None = None  # for the calls that the library can only block on
        self._descriptor = -1
        self._opening = asyncio.Lock()
        self._room = asyncio.Semaphore(_BATCHES_MAX)
        self._waiting: dict[Batch, asyncio.Future[None]] = {}

    async def __aenter__(self: _Self) -> _Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def closed(self) -> bool:
        return self._closed

    async def close(self) -> None:
        """Reads in flight raise AbandonedError, and writes OutcomeUnknownError."""
        self._closed = True
        client, aside = self._client, self._aside
        self._client = self._aside = None
        # A forked child shares the parent's epoll set, and must take nothing out of it.
        if client and self._loop and self._pid == os.getpid():
            self._loop.remove_reader(self._descriptor)
            client.close()
            self._wake(list(self._waiting))
        if aside:
            await asyncio.to_thread(aside.close)

    def _check(self) -> None:
        if self._closed:
            raise InvalidError("the client is closed")
        if self._pid != os.getpid():
            raise ForkedError("this AsyncClient belongs to the parent process; make another")
        if self._loop not in (None, asyncio.get_running_loop()):
            raise InvalidError("this AsyncClient belongs to another event loop; make another")

    async def _open(self) -> Client:
        self._check()
        if self._client is None:
            async with self._opening:
                if self._client is None:
                    client = await asyncio.to_thread(self._make, self._url)
                    self._check()
                    self._descriptor = client._descriptor()
                    self._loop = asyncio.get_running_loop()
                    self._loop.add_reader(self._descriptor, self._reap, client)
                    self._client = client
        return self._client

    def _reap(self, client: Client) -> None:
        self._wake(client._reap())

    def _wake(self, ended: list[Batch]) -> None:
        for batch in ended:
            future = self._waiting.pop(batch, None)
            if future and not future.done():
                future.set_result(None)

    def _withdraw(self, client: Client, batch: Batch) -> None:
        """The caller may free or reuse its buffers as soon as its call has ended."""
        if batch in self._waiting and self._pid == os.getpid() and client._cancel(batch):
            while batch in self._waiting:
                self._reap(client)
        self._waiting.pop(batch, None)

    async def _run(self, batch: Batch) -> Batch:
        try:
            async with self._room:
                client = await self._open()
                future = self._waiting[batch] = asyncio.get_running_loop().create_future()
                try:
                    client._submit(batch)
                    await future
                finally:
                    self._withdraw(client, batch)
        except BaseException:
            batch.discard()  # The traceback keeps the batch, which must not keep the buffers.
            raise
        return batch

    async def _in_thread(self, call: Callable[[Client], _T]) -> _T:
        client = await self._open()
        aside = self._aside
        if aside is None:
            made = await asyncio.to_thread(self._make, client.current_url(), lazy=True)
            self._check()
            aside = made if self._aside is None else self._aside  # another task's
            self._aside = aside
        return await asyncio.to_thread(call, aside)

    async def _follow(self, plan: Plan[_T]) -> _T:
        deadline = Deadline()
        try:
            step = next(plan)
            while True:
                try:
                    if step is None:
                        await asyncio.sleep(0)
                    elif not isinstance(step, Batch):
                        await asyncio.to_thread(step)
                    elif deadline.admits(step, (await self._open()).timeout):
                        await self._run(step)
                    else:
                        await asyncio.sleep(0)
                except Error as error:
                    step = plan.throw(error)
                else:
                    step = next(plan)
        except StopIteration as end:
            return cast(_T, end.value)
        finally:
            plan.close()

    def _walk(self, start: Callable[..., Scan[_T]], cursor: bytes) -> AsyncScan[_T]:
        items = self._scan_items(functools.partial(start, cursor=cursor))
        return AsyncScan(items, cursor)

    async def _scan_items(
        self, start: Callable[[Client], Scan[_T]]
    ) -> AsyncGenerator[tuple[_T | Error, bytes], None]:
        scan = await self._in_thread(start)
        while page := await asyncio.to_thread(_next_page, scan):
            for item in page:
                yield item

    # One key

    async def get(self, key: Key) -> bytes | None:
        return (await self._run(Batch(native.OP_GET, (key,)))).values()[0]

    async def get_into(
        self, key: Key, into: Value, *, offset: int = 0, length: int | None = None
    ) -> int | None:
        try:
            batch = batches.get(key, (into,), offset, length)
        except OnDeviceError:
            return (await self._follow(plans.get_staged(key, into, offset, length)))[0]
        return (await self._run(batch)).sizes()[0]

    async def get_item(
        self, key: Key, *, offset: int = 0, length: int | None = None, if_changed: int | None = None
    ) -> Item | None:
        batch = batches.get(key, None, offset, length, if_changed)
        return batches.to_item(await self._run(batch), True)

    async def info(self, key: Key) -> Item | None:
        return batches.to_item(await self._run(Batch(native.OP_EXISTS, (key,))), False)

    async def exists(self, key: Key) -> bool:
        return batches.to_flags(await self._run(Batch(native.OP_EXISTS, (key,))))[0]

    async def put(
        self,
        key: Key,
        value: Value,
        *,
        ttl: Seconds | None = None,
        if_absent: bool = False,
        if_present: bool = False,
        if_version: int | None = None,
        keep_ttl: bool = False,
    ) -> int | None:
        terms = ttl, if_absent, if_present, if_version, keep_ttl
        try:
            batch = batches.put((key,), (value,), *terms)
        except OnDeviceError:
            return (await self._follow(plans.put_staged(key, value, *terms)))[0]
        return batches.to_version(await self._run(batch))

    async def delete(self, key: Key, *, if_version: int | None = None) -> bool:
        batch = batches.change(native.OP_DELETE, key, if_version)
        return batches.to_flags(await self._run(batch))[0]

    async def expire(self, key: Key, ttl: Seconds | None, *, if_version: int | None = None) -> bool:
        batch = batches.change(native.OP_EXPIRE, key, if_version, ttl)
        return batches.to_flags(await self._run(batch))[0]

    async def increment(self, key: Key, by: int = 1, *, ttl: Seconds | None = None) -> int:
        return batches.to_counter(await self._run(batches.increment(key, by, ttl)))

    # Batches. A long one goes in slices, and other tasks run between them.

    async def get_many(
        self, keys: Iterable[Key], *, renew: Seconds | None = None
    ) -> list[bytes | None]:
        return await self._follow(plans.get(keys, renew, sliced=True))

    async def get_many_into(
        self, keys: Iterable[Key], into: "Memory | Sequence[Value]", *, renew: Seconds | None = None
    ) -> list[int | None]:
        return await self._follow(plans.get_into(keys, into, sliced=True, renew=renew))

    async def put_many(
        self, items: Pairs, *, ttl: Ttls = None, if_absent: bool = False
    ) -> list[int | None]:
        return await self._follow(plans.put_pairs(items, ttl, if_absent, sliced=True))

    async def put_many_from(
        self,
        keys: Iterable[Key],
        values: "Memory | Sequence[Value]",
        *,
        ttl: Ttls = None,
        if_absent: bool = False,
    ) -> list[int | None]:
        return await self._follow(plans.put(keys, values, ttl, if_absent, sliced=True))

    async def delete_many(self, keys: Iterable[Key]) -> list[bool]:
        return await self._follow(plans.each(native.OP_DELETE, keys, Batch.done, sliced=True))

    async def expire_many(self, keys: Iterable[Key], ttl: Ttls) -> list[bool]:
        return await self._follow(plans.expire(keys, ttl, sliced=True))

    async def exists_many(self, keys: Iterable[Key]) -> list[bool]:
        return await self._follow(plans.each(native.OP_EXISTS, keys, Batch.done, sliced=True))

    async def count_leading(self, keys: Iterable[Key], *, renew: Seconds | None = None) -> int:
        return await self._follow(plans.count_leading(keys, renew, sliced=True))

    async def get_leading(
        self, keys: Iterable[Key], *, renew: Seconds | None = None
    ) -> list[bytes]:
        return await self._follow(plans.get_leading(keys, renew, sliced=True))

    async def get_leading_into(
        self, keys: Iterable[Key], into: "Memory | Sequence[Value]", *, renew: Seconds | None = None
    ) -> int:
        return await self._follow(plans.get_leading_into(keys, into, renew, sliced=True))

    # Pins

    async def pin(self, key: Key, duration: Seconds) -> bool:
        return (await self.pin_many((key,), duration))[0]

    async def pin_many(self, keys: Iterable[Key], duration: Seconds) -> list[bool]:
        return await self._follow(plans.pin(keys, duration, sliced=True))

    async def unpin(self, key: Key) -> bool:
        return (await self.unpin_many((key,)))[0]

    async def unpin_many(self, keys: Iterable[Key]) -> list[bool]:
        return await self._follow(plans.each(native.OP_PIN, keys, Batch.done, sliced=True))

    # Tensors that keep their type, shape and nesting

    async def put_tensor(
        self, key: Key, value: Tensors, *, ttl: Seconds | None = None, if_absent: bool = False
    ) -> int | None:
        return (await self._follow(typed.put((key,), (value,), ttl, if_absent, sliced=True)))[0]

    async def get_tensor(self, key: Key, *, library: Literal["torch", "numpy"] = "torch") -> Any:
        return await self._follow(typed.get(key, library))

    async def get_tensor_into(self, key: Key, into: Tensors) -> bool:
        return (await self._follow(typed.get_into((key,), (into,), None, sliced=True)))[0]

    async def put_tensors(
        self,
        keys: Iterable[Key],
        values: Tensors,
        *,
        ttl: Ttls = None,
        if_absent: bool = False,
    ) -> list[int | None]:
        return await self._follow(typed.put(keys, values, ttl, if_absent, sliced=True))

    async def get_tensors_into(
        self, keys: Iterable[Key], into: Tensors, *, renew: Seconds | None = None
    ) -> list[bool]:
        return await self._follow(typed.get_into(keys, into, renew, sliced=True))

    async def get_leading_tensors_into(
        self, keys: Iterable[Key], into: Tensors, *, renew: Seconds | None = None
    ) -> int:
        return await self._follow(typed.get_leading_into(keys, into, renew, sliced=True))

    # Hashes. Each is read whole.

    async def get_hash(self, key: Key) -> dict[bytes, bytes] | None:
        return (await self.get_hashes((key,)))[0]

    async def get_hashes(self, keys: Iterable[Key]) -> list[dict[bytes, bytes] | None]:
        return hashes.to_dicts(await self._run(hashes.get(keys)))

    async def get_fields(self, key: Key, fields: Iterable[Key]) -> tuple[bytes | None, ...] | None:
        return (await self.get_fields_many((key,), fields))[0]

    async def get_fields_many(
        self, keys: Iterable[Key], fields: Iterable[Key]
    ) -> list[tuple[bytes | None, ...] | None]:
        names = hashes.names_of(fields)
        return hashes.to_values(await self._run(hashes.get(keys)), names)

    async def put_hash(
        self,
        key: Key,
        fields: Fields,
        *,
        ttl: Seconds | None = None,
        if_absent: bool = False,
        if_version: int | None = None,
    ) -> int | None:
        batch = hashes.put(key, fields, ttl, if_absent, if_version)
        return batches.to_version(await self._run(batch))

    # The client itself

    async def register(self, memory: Memory) -> None:
        """It holds up the loop while the pages are pinned, so do it once, at the start."""
        (await self._open()).register(memory)

    async def unregister(self, memory: Memory) -> None:
        (await self._open()).unregister(memory)

    async def client_stats(self) -> ClientStats:
        return (await self._open()).client_stats()

    async def current_url(self) -> str:
        return (await self._open()).current_url()

    # The server as a whole. These use a second connection, from a worker thread.

    def scan(
        self,
        prefix: Key = b"",
        *,
        start: Key = b"",
        stop: Key = b"",
        ordered: bool = False,
        cursor: bytes = b"",
    ) -> AsyncScan[tuple[bytes, bytes]]:
        begin = functools.partial(
            Client.scan, prefix=prefix, start=start, stop=stop, ordered=ordered
        )
        return self._walk(begin, cursor)

    def scan_keys(
        self,
        prefix: Key = b"",
        *,
        start: Key = b"",
        stop: Key = b"",
        ordered: bool = False,
        cursor: bytes = b"",
    ) -> AsyncScan[bytes]:
        begin = functools.partial(
            Client.scan_keys, prefix=prefix, start=start, stop=stop, ordered=ordered
        )
        return self._walk(begin, cursor)

    def watch(self, prefix: Key = b"") -> AsyncWatcher:
        async def start() -> native.Watch:
            client = await self._open()
            return await asyncio.to_thread(native.Watch, client, client.current_url(), prefix)

        return AsyncWatcher(start)

    async def ping(self) -> None:
        await self._in_thread(Client.ping)

    async def delete_all(self) -> None:
        await self._in_thread(Client.delete_all)

    async def delete_prefix(self, prefix: Key) -> AsyncDeletion:
        progress = Progress(prefix)

        async def ask() -> bool:
            return await self._in_thread(progress.ask)

        timeout = (await self._open()).timeout
        await ask()
        return AsyncDeletion(progress, ask, timeout)

    async def backup(self) -> str:
        return await self._in_thread(Client.backup)

    async def server_stats(self) -> dict[str, int | str]:
        return await self._in_thread(Client.server_stats)

    async def namespaces(self) -> dict[str, Namespace]:
        return await self._in_thread(Client.namespaces)

    async def create_namespace(self, name: str, memory: int) -> bool:
        return await self._in_thread(lambda aside: aside.create_namespace(name, memory))

    async def resize_namespace(self, name: str, memory: int) -> None:
        await self._in_thread(lambda aside: aside.resize_namespace(name, memory))

    async def swap_namespaces(self, first: str, second: str) -> None:
        await self._in_thread(lambda aside: aside.swap_namespaces(first, second))

    async def drop_namespace(self, name: str) -> bool:
        return await self._in_thread(lambda aside: aside.drop_namespace(name))

    async def cluster(self, command: str = "status") -> dict[str, Any]:
        return await self._in_thread(lambda aside: aside.cluster(command))
