"""The blocking client."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar, cast

from . import _batches as batches
from . import _hashes as hashes
from . import _native as native
from . import _plans as plans
from . import _typed as typed
from ._deletion import Deletion, Progress
from ._memory import OnDeviceError
from ._native import Batch, Connection, Scan
from ._numbers import byte_count, milliseconds
from ._paths import anchored
from ._transfer import Deadline, Plan
from ._types import Fields, Item, Key, Memory, Namespace, Pairs, Path, Seconds, Tensors, Ttls, Value
from ._watch import Watcher
from .errors import Error

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="Client")
_TIMEOUT_MS_MAX = 2**32 - 1


class Client(Connection):
    """A connection to a server or a cluster, which is made anew whenever it is lost.

    Threads may share one, and take turns. In a forked child, or once unpickled, it makes a
    connection of its own.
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
        spin: bool = True,
        token_cache: bool = True,
    ) -> None:
        """Connects to `url`, or else $RDMAKV_URL, or else rkv://localhost.

        timeout: of each call.
        secret_file: holds the server's secret; by default $RDMAKV_SECRET_FILE.
        tls_ca_file: vouches for a tls:// server, in place of the system's authorities.
        tls_cert_file, tls_key_file: this client's certificate, for a server that asks for one.
        tls_server_name: what the server's certificate must name, in place of its host.
            The defaults of these four are $RDMAKV_TLS_CA_FILE and so on.
        lazy: connect at the first call, so that the server may be down now.
        fail_fast: a call raises instead of waiting for a connection, or for a failover.
        spin: poll briefly before sleeping.
        token_cache: over RDMA, remember where keys are.
        """
        self._url = (os.environ.get("RDMAKV_URL") or "rkv://localhost") if url is None else url
        secret_file, tls_ca_file, tls_cert_file, tls_key_file = map(
            anchored, (secret_file, tls_ca_file, tls_cert_file, tls_key_file)
        )
        self._options: dict[str, Any] = {
            "secret_file": secret_file,
            "tls_ca_file": tls_ca_file,
            "tls_cert_file": tls_cert_file,
            "tls_key_file": tls_key_file,
            "tls_server_name": tls_server_name,
            "fail_fast": fail_fast,
            "spin": spin,
            "token_cache": token_cache,
        }
        flags = (
            (native.LAZY_CONNECT if lazy else 0)
            | (native.FAIL_FAST if fail_fast else 0)
            | (0 if spin else native.NO_SPIN)
            | (0 if token_cache else native.NO_TOKEN_CACHE)
        )
        timeout_ms = milliseconds(timeout, "timeout", _TIMEOUT_MS_MAX)
        tls = (tls_ca_file, tls_cert_file, tls_key_file, tls_server_name)
        super().__init__(self._url, flags, timeout_ms, secret_file, *tls)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rdmakv.Client {self._url}{', closed' if self.closed else ''}>"

    def __reduce__(self) -> tuple[Callable[[str], "Client"], tuple[str]]:
        make = functools.partial(type(self), timeout=self.timeout, lazy=True, **self._options)
        return make, (self._url,)

    @property
    def timeout(self) -> float:
        """In seconds, for calls that start from now on."""
        return self._timeout_ms / 1000

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout_ms = milliseconds(seconds, "timeout", _TIMEOUT_MS_MAX)

    def _follow(self, plan: Plan[_T]) -> _T:
        deadline = Deadline()
        try:
            step = next(plan)
            while True:
                try:
                    if not isinstance(step, Batch):
                        if step:
                            step()
                    elif deadline.admits(step, self.timeout):
                        self._run(step)
                except Error as error:
                    step = plan.throw(error)
                else:
                    step = next(plan)
        except StopIteration as end:
            return cast(_T, end.value)
        finally:
            plan.close()

    # One key. get() is inherited, and calls no Python code.

    def get_into(
        self, key: Key, into: Value, *, offset: int = 0, length: int | None = None
    ) -> int | None:
        """Puts the value, or a range of it, in a buffer or several. Gives its size, or None."""
        try:
            batch = batches.get(key, (into,), offset, length)
        except OnDeviceError:
            return self._follow(plans.get_staged(key, into, offset, length))[0]
        return self._run(batch).sizes()[0]

    def get_item(
        self, key: Key, *, offset: int = 0, length: int | None = None, if_changed: int | None = None
    ) -> Item | None:
        """The value or a range, with version and TTL. No bytes if its version is `if_changed`."""
        return batches.to_item(self._run(batches.get(key, None, offset, length, if_changed)), True)

    def info(self, key: Key) -> Item | None:
        """Size, version and TTL, without the bytes."""
        return batches.to_item(self._run(Batch(native.OP_EXISTS, (key,))), False)

    def exists(self, key: Key) -> bool:
        return self.exists_many((key,))[0]

    def __contains__(self, key: Key) -> bool:
        return self.exists(key)

    def put(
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
        """Gives the new version, which is never 0, or None if a condition was not met."""
        terms = ttl, if_absent, if_present, if_version, keep_ttl
        try:
            batch = batches.put((key,), (value,), *terms)
        except OnDeviceError:
            return self._follow(plans.put_staged(key, value, *terms))[0]
        return batches.to_version(self._run(batch))

    def delete(self, key: Key, *, if_version: int | None = None) -> bool:
        """False if there was no such key, or it had another version."""
        return batches.to_flags(self._run(batches.change(native.OP_DELETE, key, if_version)))[0]

    def expire(self, key: Key, ttl: Seconds | None, *, if_version: int | None = None) -> bool:
        """Gives a key a new TTL, or with None takes its TTL away. False as for delete()."""
        batch = batches.change(native.OP_EXPIRE, key, if_version, ttl)
        return batches.to_flags(self._run(batch))[0]

    def increment(self, key: Key, by: int = 1, *, ttl: Seconds | None = None) -> int:
        """Adds to a decimal counter, and gives the sum. `ttl` is for a key that this creates."""
        return batches.to_counter(self._run(batches.increment(key, by, ttl)))

    # Batches. A failure of any key raises, and the other keys' writes stand.
    # `ttl` is one for all keys, or a list with one for each. `renew` is a TTL, which each hit gets
    # anew if it has less than half of that left.

    def get_many(self, keys: Iterable[Key], *, renew: Seconds | None = None) -> list[bytes | None]:
        if renew is None:
            return self._run(Batch(native.OP_GET, keys)).values()
        return self._follow(plans.get(keys, renew, sliced=False))

    def get_many_into(
        self, keys: Iterable[Key], into: "Memory | Sequence[Value]", *, renew: Seconds | None = None
    ) -> list[int | None]:
        """Fills one array, a row for each key, or a list of buffers. Gives each size, or None."""
        if renew is None and isinstance(keys, list | tuple):  # The plan may need them again.
            try:
                return self._run(batches.get_into(keys, into)).sizes()
            except OnDeviceError:
                pass
        return self._follow(plans.get_into(keys, into, sliced=False, renew=renew))

    def put_many(
        self, items: Pairs, *, ttl: Ttls = None, if_absent: bool = False
    ) -> list[int | None]:
        """Takes a mapping or pairs. Gives each new version, or None where `if_absent` failed."""
        return self._follow(plans.put_pairs(items, ttl, if_absent, sliced=False))

    def put_many_from(
        self,
        keys: Iterable[Key],
        values: "Memory | Sequence[Value]",
        *,
        ttl: Ttls = None,
        if_absent: bool = False,
    ) -> list[int | None]:
        """put_many() from one array, a row for each key, or from a list of buffers."""
        return self._follow(plans.put(keys, values, ttl, if_absent, sliced=False))

    def delete_many(self, keys: Iterable[Key]) -> list[bool]:
        return batches.to_flags(self._run(Batch(native.OP_DELETE, keys)))

    def expire_many(self, keys: Iterable[Key], ttl: Ttls) -> list[bool]:
        """Gives keys new TTLs, or with None takes them away. False for a key that is absent."""
        return self._follow(plans.expire(keys, ttl, sliced=False))

    def exists_many(self, keys: Iterable[Key]) -> list[bool]:
        return batches.to_flags(self._run(Batch(native.OP_EXISTS, keys)))

    def count_leading(self, keys: Iterable[Key], *, renew: Seconds | None = None) -> int:
        """How many keys exist before the first that does not."""
        if renew is None:
            return batches.to_leading(self._run(Batch(native.OP_EXISTS, keys)))
        return self._follow(plans.count_leading(keys, renew, sliced=False))

    def get_leading(self, keys: Iterable[Key], *, renew: Seconds | None = None) -> list[bytes]:
        """The values of the keys before the first miss."""
        return self._follow(plans.get_leading(keys, renew, sliced=False))

    def get_leading_into(
        self, keys: Iterable[Key], into: "Memory | Sequence[Value]", *, renew: Seconds | None = None
    ) -> int:
        """get_many_into() as far as the first miss. Gives how many were filled."""
        return self._follow(plans.get_leading_into(keys, into, renew, sliced=False))

    # Hashes. Each result is None if there is no such key.

    def get_hash(self, key: Key) -> dict[bytes, bytes] | None:
        return self.get_hashes((key,))[0]

    def get_hashes(self, keys: Iterable[Key]) -> list[dict[bytes, bytes] | None]:
        return hashes.to_dicts(self._run(hashes.get(keys)))

    def get_fields(self, key: Key, fields: Iterable[Key]) -> tuple[bytes | None, ...] | None:
        """The value of each field, or None for one that the hash lacks."""
        return self._get_fields(key, hashes.names_of(fields))

    def get_fields_many(
        self, keys: Iterable[Key], fields: Iterable[Key]
    ) -> list[tuple[bytes | None, ...] | None]:
        """get_fields() of each key. It reads each hash whole."""
        names = hashes.names_of(fields)
        return hashes.to_values(self._run(hashes.get(keys)), names)

    def put_hash(
        self,
        key: Key,
        fields: Fields,
        *,
        ttl: Seconds | None = None,
        if_absent: bool = False,
        if_version: int | None = None,
    ) -> int | None:
        """Replaces the key by a hash of these fields. Gives what put() does."""
        return batches.to_version(self._run(hashes.put(key, fields, ttl, if_absent, if_version)))

    # Pins

    def pin(self, key: Key, duration: Seconds) -> bool:
        """Keeps a key from eviction for up to 24 hours. False if there is no such key."""
        return self.pin_many((key,), duration)[0]

    def pin_many(self, keys: Iterable[Key], duration: Seconds) -> list[bool]:
        """Raises FullError at the server's cap, and the keys that did fit stay pinned."""
        return self._follow(plans.pin(keys, duration, sliced=False))

    def unpin(self, key: Key) -> bool:
        """False if it had no pin."""
        return self.unpin_many((key,))[0]

    def unpin_many(self, keys: Iterable[Key]) -> list[bool]:
        return batches.to_flags(self._run(Batch(native.OP_PIN, keys)))

    # Tensors that keep their type, shape and nesting

    def put_tensor(
        self, key: Key, value: Tensors, *, ttl: Seconds | None = None, if_absent: bool = False
    ) -> int | None:
        """Stores a tensor, or nested tuples of them. Gives what put() does."""
        return self._follow(typed.put((key,), (value,), ttl, if_absent, sliced=False))[0]

    def get_tensor(self, key: Key, *, library: Literal["torch", "numpy"] = "torch") -> Any:
        """New tensors on the CPU, in tuples as they were nested; or None."""
        return self._follow(typed.get(key, library))

    def get_tensor_into(self, key: Key, into: Tensors) -> bool:
        """False for a miss. Raises TensorMismatchError unless `into` is like what was stored."""
        return self._follow(typed.get_into((key,), (into,), None, sliced=False))[0]

    def put_tensors(
        self,
        keys: Iterable[Key],
        values: Tensors,
        *,
        ttl: Ttls = None,
        if_absent: bool = False,
    ) -> list[int | None]:
        """put_tensor() for each item of a list, or each row of a tensor."""
        return self._follow(typed.put(keys, values, ttl, if_absent, sliced=False))

    def get_tensors_into(
        self, keys: Iterable[Key], into: Tensors, *, renew: Seconds | None = None
    ) -> list[bool]:
        """get_tensor_into() for each item of a list, or each row of a tensor."""
        return self._follow(typed.get_into(keys, into, renew, sliced=False))

    def get_leading_tensors_into(
        self, keys: Iterable[Key], into: Tensors, *, renew: Seconds | None = None
    ) -> int:
        """get_tensors_into() as far as the first miss. Gives how many were filled."""
        return self._follow(typed.get_leading_into(keys, into, renew, sliced=False))

    # The server as a whole

    def scan(
        self,
        prefix: Key = b"",
        *,
        start: Key = b"",
        stop: Key = b"",
        ordered: bool = False,
        cursor: bytes = b"",
    ) -> Scan[tuple[bytes, bytes]]:
        """Keys and values, from `start` to before `stop`. `ordered` needs a server with a disk."""
        return self._scan(0 if ordered else native.SCAN_ANY_ORDER, prefix, start, stop, cursor)

    def scan_keys(
        self,
        prefix: Key = b"",
        *,
        start: Key = b"",
        stop: Key = b"",
        ordered: bool = False,
        cursor: bytes = b"",
    ) -> Scan[bytes]:
        """scan() without the values."""
        flags = native.SCAN_KEYS_ONLY | (0 if ordered else native.SCAN_ANY_ORDER)
        return self._scan(flags, prefix, start, stop, cursor)

    def watch(self, prefix: Key = b"") -> Watcher:
        """The changes of keys from now on. It has connections of its own, so close it too."""
        return Watcher(native.Watch(self, self.current_url(), prefix))

    def delete_prefix(self, prefix: Key) -> Deletion:
        """Has the servers begin to delete the keys that begin so. Its wait() gives how many went.

        A key that is put before wait() has returned may be deleted too.
        """
        progress = Progress(prefix)
        progress.ask(self)
        return Deletion(progress, self)

    def server_stats(self) -> dict[str, int | str]:
        lines = (line.partition(" ") for line in self._server_stats().splitlines())
        return {
            name: int(text) if text.isdecimal() and not name.endswith("boot_id") else text
            for name, _, text in lines
        }

    def namespaces(self) -> dict[str, Namespace]:
        """By name, with "default" first."""
        return {fields[0]: Namespace(*fields) for fields in self._list_namespaces()}

    def create_namespace(self, name: str, memory: int) -> bool:
        """Promises it `memory` bytes on each shard. False, with no change, if it exists."""
        return self._change_namespace("create", name, "", byte_count(memory, "memory"))

    def resize_namespace(self, name: str, memory: int) -> None:
        self._change_namespace("resize", name, "", byte_count(memory, "memory"))

    def swap_namespaces(self, first: str, second: str) -> None:
        """Exchanges the two names at one moment, for every client."""
        self._change_namespace("swap", first, second, 0)

    def drop_namespace(self, name: str) -> bool:
        """Returns at once; its keys are deleted in the background. False if there is none."""
        return self._change_namespace("drop", name, "", 0)

    def cluster(self, command: str = "status") -> dict[str, Any]:
        """Gives an etcd cluster a command of `kvctl cluster`, without waiting for it to settle.

        If the answer has "again", only a first step was taken: repeat the command.
        """
        return dict(json.loads(self._cluster(command)))
