"""Feast's online store. A value is one entity's row of one feature view.

A row is a serialized `feast.types.BytesList`: the event's `Timestamp`, an 8-byte digest of each
feature's name in one string, then each feature's `Value`. Unlike the caches' back ends, this one
raises on failure, since a model would take a miss for a feature that has no value.
"""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import select
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from . import _batches as batches
from . import _hosts
from . import _native as native
from ._client import Client
from ._native import Batch
from .errors import CorruptError, TimedOutError

with _hosts.importing("feast"):
    from feast import metrics, utils  # type: ignore[import]
    from feast.infra import key_encoding_utils, supported_async_methods  # type: ignore[import]
    from feast.infra.online_stores import helpers, online_store  # type: ignore[import]
    from feast.protos.feast.serving import ServingService_pb2 as serving  # type: ignore[import]
    from feast.protos.feast.types.Value_pb2 import BytesList, Value  # type: ignore[import]
    from feast.repo_config import FeastConfigBaseModel  # type: ignore[import]
    from google.protobuf import message, timestamp_pb2  # type: ignore[import]
    from pydantic import PositiveFloat  # type: ignore[import]

_Timestamp = timestamp_pb2.Timestamp
_Vector = serving.GetOnlineFeaturesResponse.FeatureVector
_Write = tuple[Any, dict[str, Any], datetime, datetime | None]  # entity, values, event, created
_Read = tuple[datetime | None, dict[str, Any] | None]
_Progress = Callable[[int], object] | None

_DIGEST_BYTES = 8
_ENTITY_BYTES_MAX = 256  # a longer entity key is replaced by its hash
_ROWS_AT_ONCE = 1024  # of writes and deletions; under the library's limit on batches in flight


class RdmakvOnlineStoreConfig(FeastConfigBaseModel):  # type: ignore[misc]
    """The `online_store` section of feature_store.yaml."""

    type: Literal["rdmakv.feast.RdmakvOnlineStore"] = "rdmakv.feast.RdmakvOnlineStore"
    url: str | None = None
    timeout: PositiveFloat = 5.0
    secret_file: str | None = None
    ttl: PositiveFloat | None = None
    prefix: str = ""


class _Row(NamedTuple):
    event: Any  # a Timestamp
    digests: bytes
    values: list[bytes]

    @classmethod
    def decode(cls, key: bytes, data: bytes) -> "_Row":
        with contextlib.suppress(message.DecodeError, ValueError):
            event, digests, *values = BytesList.FromString(data).val[:]
            if len(digests) == _DIGEST_BYTES * len(values):
                return cls(_Timestamp.FromString(event), digests, values)
        raise CorruptError(f"the value of {key!r} is not a row of features")

    @classmethod
    def of(cls, features: dict[str, Any], when: datetime) -> "_Row":
        event = _Timestamp()
        event.FromDatetime(utils.make_tzaware(when))
        values = [value.SerializeToString() for value in features.values()]
        return cls(event, _digests(tuple(features)), values)

    def encode(self) -> bytes:
        parts = [self.event.SerializeToString(), self.digests, *self.values]
        return bytes(BytesList(val=parts).SerializeToString())

    def is_older_than(self, other: "_Row") -> bool:
        return bool(self.event.ToNanoseconds() < other.event.ToNanoseconds())

    def updated(self, newer: "_Row") -> "_Row":
        """The newer row, with those of this one's features that it lacks."""
        if newer.digests == self.digests:
            return newer
        values = dict(zip(_split(self.digests), self.values, strict=True))
        values.update(zip(_split(newer.digests), newer.values, strict=True))
        return _Row(newer.event, b"".join(values), list(values.values()))

    def pick(self, digests: bytes) -> Sequence[bytes | None]:
        """The values of those features, with None for each that the row lacks."""
        if digests == self.digests:
            return self.values
        return [None if i is None else self.values[i] for i in _positions(self.digests, digests)]


@functools.lru_cache(maxsize=1024)
def _digests(names: tuple[str, ...]) -> bytes:
    return b"".join(hashlib.sha256(name.encode()).digest()[:_DIGEST_BYTES] for name in names)


def _split(digests: bytes) -> list[bytes]:
    return [digests[i : i + _DIGEST_BYTES] for i in range(0, len(digests), _DIGEST_BYTES)]


@functools.lru_cache(maxsize=1024)
def _positions(stored: bytes, wanted: bytes) -> list[int | None]:
    positions = {digest: i for i, digest in enumerate(_split(stored))}
    return [positions.get(digest) for digest in _split(wanted)]


def _view_prefix(config: Any, name: str) -> str:
    """Without the closing slash."""
    return f"{config.online_store.prefix}feast/{config.project}/{quote(name, safe='')}"


def _keys(config: Any, table: Any, entities: Iterable[Any]) -> list[bytes]:
    versioned = config.registry.enable_online_feature_view_versioning
    version = helpers.compute_versioned_name(table, versioned).removeprefix(table.name)
    start = f"{_view_prefix(config, table.name)}/{version}/".encode()
    serialization = config.entity_key_serialization_version
    names = (key_encoding_utils.serialize_entity_key(entity, serialization) for entity in entities)
    return [
        start + (name if len(name) <= _ENTITY_BYTES_MAX else hashlib.sha256(name).digest())
        for name in names
    ]


def _merge(stored: _Row | None, rows: list[_Row]) -> _Row | None:
    """The row to write, or None if the stored one is newer than all."""
    result = stored
    for row in rows:
        if result is None:
            result = row
        elif not row.is_older_than(result):
            result = result.updated(row)
    return None if result is stored else result


def _run_together(client: Client, work: list[Batch]) -> None:
    """Has all in flight at once, so that they share round trips and syncs."""
    try:
        poller = select.poll()
        poller.register(client._descriptor(), select.POLLIN)
        for batch in work:
            client._submit(batch)
        left = len(work)
        while left := left - len(client._reap()):
            poller.poll()
    except BaseException:
        client.close()  # or its next user would reap these
        raise


def _write(client: Client, rows: dict[bytes, list[_Row]], settings: Any) -> None:
    """Compare and swap, so that the latest event stays however writers interleave."""
    deadline = time.monotonic() + settings.timeout
    keys = list(rows)
    while keys:
        if time.monotonic() > deadline:
            raise TimedOutError(f"other writers kept changing {len(keys)} of the rows")
        found = client._run(Batch(native.OP_GET, keys))
        puts = {}
        for key, data, version in zip(keys, found.values(), found.versions(), strict=True):
            stored = None if data is None else _Row.decode(key, data)
            if row := _merge(stored, rows[key]):
                puts[key] = batches.put(
                    (key,), (row.encode(),), settings.ttl, stored is None, if_version=version
                )
        _run_together(client, list(puts.values()))
        keys = [key for key, put in puts.items() if batches.to_version(put) is None]


def _add_vectors(response: Any, table: Any, features: list[str], rows: list[_Row | None]) -> None:
    """Adds a FeatureVector for each feature, with an entry for each row.

    No value becomes a message in Python: on the wire, a BytesList of serialized values is the
    same as a FeatureVector's `values`.
    """
    max_age = getattr(table, "ttl", None)  # an on-demand view has none
    max_age_s = int(max_age.total_seconds()) if max_age else 0
    oldest_s = int(time.time()) - max_age_s if max_age_s > 0 else float("-inf")
    present, missing, stale = serving.PRESENT, serving.NOT_FOUND, serving.OUTSIDE_MAX_AGE
    statuses = [
        missing if row is None else stale if row.event.seconds < oldest_s else present
        for row in rows
    ]
    events = _Vector(event_timestamps=[row.event if row else _Timestamp() for row in rows])
    events_wire = events.SerializeToString()
    statuses_wire = _Vector(statuses=statuses).SerializeToString()

    digests, nulls = _digests(tuple(features)), [b""] * len(features)
    picked = [row.pick(digests) if row else nulls for row in rows]
    columns = zip(*picked, strict=True) if rows else [()] * len(features)
    counts = [statuses.count(status) * len(features) for status in (present, missing, stale)]
    for column in columns:
        values, own_wire = column, statuses_wire
        if None in column:  # some rows were written without this feature
            own = [missing if v is None else s for v, s in zip(column, statuses, strict=True)]
            own_wire = _Vector(statuses=own).SerializeToString()
            values = tuple(value or b"" for value in column)
            for i, status in enumerate((present, missing, stale)):
                counts[i] += own.count(status) - statuses.count(status)
        wire = BytesList(val=values).SerializeToString() + own_wire + events_wire
        response.results.add().MergeFromString(wire)
    metrics.track_feature_statuses(table.name, *counts)


class RdmakvOnlineStore(online_store.OnlineStore):  # type: ignore[misc]
    """Threads may share one. Each call in progress has a connection to itself."""

    def __init__(self) -> None:
        super().__init__()
        self._idle: list[Client] = []

    @contextlib.contextmanager
    def _client(self, config: Any) -> Iterator[Client]:
        try:
            client = self._idle.pop()
        except IndexError:
            settings = config.online_store
            client = Client(
                settings.url, timeout=settings.timeout, secret_file=settings.secret_file, lazy=True
            )
        try:
            yield client
        finally:
            if not client.closed:
                self._idle.append(client)

    def _fetch(self, config: Any, keys: list[bytes]) -> list[_Row | None]:
        with self._client(config) as client:
            found = client.get_many(keys)
        return [
            None if data is None else _Row.decode(key, data)
            for key, data in zip(keys, found, strict=True)
        ]

    def _delete(self, config: Any, prefixes: Iterable[str]) -> None:
        with self._client(config) as client:
            for prefix in prefixes:
                keys = client.scan_keys(prefix)
                while some := list(itertools.islice(keys, _ROWS_AT_ONCE)):
                    client.delete_many(some)

    def online_write_batch(
        self, config: Any, table: Any, data: Sequence[_Write], progress: _Progress
    ) -> None:
        for start in range(0, len(data), _ROWS_AT_ONCE):
            some = data[start : start + _ROWS_AT_ONCE]
            keys = _keys(config, table, (entity for entity, *_ in some))
            rows: dict[bytes, list[_Row]] = {}
            for key, (_, features, when, _) in zip(keys, some, strict=True):
                rows.setdefault(key, []).append(_Row.of(features, when))
            with self._client(config) as client:
                _write(client, rows, config.online_store)
            if progress:
                progress(len(some))

    def online_read(
        self,
        config: Any,
        table: Any,
        entity_keys: Sequence[Any],
        requested_features: Sequence[str] | None = None,
    ) -> list[_Read]:
        names = tuple(requested_features or (feature.name for feature in table.features))
        digests = _digests(names)

        def read(row: _Row) -> _Read:
            pairs = zip(names, row.pick(digests), strict=True)
            values = {name: Value.FromString(value) for name, value in pairs if value is not None}
            return row.event.ToDatetime(timezone.utc), values

        rows = self._fetch(config, _keys(config, table, entity_keys))
        return [read(row) if row else (None, None) for row in rows]

    def _read_features_per_fv(
        self,
        config: Any,
        grouped_refs: list[tuple[Any, list[str]]],
        join_key_values: dict[str, Any],
        entity_name_to_join_key_map: dict[str, str],
        online_features_response: Any,
        full_feature_names: bool,
        include_feature_view_version_metadata: bool,
    ) -> None:
        """Feast's hook for stores that batch: the entities of all views go in one."""
        response = online_features_response
        keys: list[bytes] = []
        places = []  # for each view and each row of the request, where its key is in `keys`
        for table, _ in grouped_refs:
            entities, uses, count = utils._get_unique_entities(
                table, join_key_values, entity_name_to_join_key_map
            )
            place = {row: i for i, rows in enumerate(uses, len(keys)) for row in rows}
            places.append([place[row] for row in range(count)])
            keys += _keys(config, table, utils._get_entity_key_protos(entities))

        found = self._fetch(config, keys)
        for (table, features), indices in zip(grouped_refs, places, strict=True):
            # Given no features, this adds only the view's version.
            utils._populate_response_from_feature_data(
                [], [], (), response, False, table, 0, include_feature_view_version_metadata
            )
            start = f"{table.projection.name_to_use()}__" if full_feature_names else ""
            response.metadata.feature_names.val.extend(start + name for name in features)
            _add_vectors(response, table, features, [found[i] for i in indices])

    def _is_versioned_read_supported(self) -> bool:
        return True

    def update(
        self,
        config: Any,
        tables_to_delete: Sequence[Any],
        tables_to_keep: Sequence[Any],
        entities_to_delete: Sequence[Any],
        entities_to_keep: Sequence[Any],
        partial: bool,
    ) -> None:
        self._delete(config, (_view_prefix(config, table.name) + "/" for table in tables_to_delete))

    def teardown(self, config: Any, tables: Sequence[Any], entities: Sequence[Any]) -> None:
        self.update(config, tables, [], entities, [], False)
        # Feast keeps feature services' vectors in views that it does not list.
        self._delete(config, [_view_prefix(config, "__precomputed__")])

    # Most of a call is encoding, which would hold up the event loop, so these use its threads.

    @property
    def async_supported(self) -> Any:
        return supported_async_methods.SupportedAsyncMethods(read=True, write=True)

    async def online_write_batch_async(
        self, config: Any, table: Any, data: Sequence[_Write], progress: _Progress
    ) -> None:
        await asyncio.to_thread(self.online_write_batch, config, table, data, progress)

    async def online_read_async(
        self,
        config: Any,
        table: Any,
        entity_keys: Sequence[Any],
        requested_features: Sequence[str] | None = None,
    ) -> list[_Read]:
        return await asyncio.to_thread(
            self.online_read, config, table, entity_keys, requested_features
        )

    async def _read_features_per_fv_async(self, *arguments: Any, **keywords: Any) -> None:
        await asyncio.to_thread(self._read_features_per_fv, *arguments, **keywords)

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        for client in idle:
            client.close()
