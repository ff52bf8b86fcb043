"""JSON values that outlast threads, under a namespace and a key."""

import builtins
import dataclasses
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, TypeVar, overload

import attrs

from loom.codec import Json, decode, dumps, encode
from loom.errors import ConfigError
from loom.graph.errors import check_positive
from loom.storage.driver import T
from loom.storage.workers import Workers

T_co = TypeVar("T_co", covariant=True)

MAX_ADDRESS_BYTES = 2000
MAX_TTL = timedelta(days=365_000)
PURGE_EVERY = 60.0

_LIVE = "(expires IS NULL OR expires > {NOW})"
_ONE = "loom_store WHERE namespace = :namespace AND key = :key"
_PUT = """
    INSERT INTO loom_store VALUES (:namespace, :key, :value, {NOW} + :ttl)
    ON CONFLICT (namespace, key) DO UPDATE SET value = excluded.value, expires = excluded.expires"""
# The subquery reads the clock once, so that the index serves.
_PURGE = "DELETE FROM loom_store WHERE expires <= (SELECT {NOW}) RETURNING 1"
_SEARCH = f"""
    SELECT namespace, key, value, expires FROM loom_store
    WHERE (namespace, key) >= (:namespace, :key) AND namespace < :end AND {_LIVE}
    ORDER BY namespace, key LIMIT :limit"""


@attrs.frozen
class Item(Generic[T_co]):
    namespace: tuple[str, ...]
    key: str
    value: T_co
    expires: datetime | None = None


class Store:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._purge_at = 0.0

    async def put(
        self,
        namespace: Sequence[str],
        key: str,
        value: object,
        *,
        ttl: timedelta | None = None,
        type: object = None,
    ) -> None:
        """Store JSON data, an attrs class or dataclass, or a value of the `type` given."""
        if ttl is not None and not (isinstance(ttl, timedelta) and timedelta(0) < ttl <= MAX_TTL):
            raise ConfigError(f"ttl is None or a timedelta above zero, not {ttl!r}.")
        if type is None:
            kind = builtins.type(value)
            type = kind if attrs.has(kind) or dataclasses.is_dataclass(kind) else Any
        values = {
            **_address(namespace, key),
            "value": dumps(encode(value, type)),
            "ttl": ttl.total_seconds() if ttl else None,
        }
        await self._workers.query(key, _PUT, values, write=True)
        if time.monotonic() > self._purge_at:
            await self.purge_expired()

    @overload
    async def get(self, namespace: Sequence[str], key: str) -> Json: ...
    @overload
    async def get(self, namespace: Sequence[str], key: str, type: type[T]) -> T | None: ...
    async def get(self, namespace: Sequence[str], key: str, type: object = Any) -> object:
        """The value, or None. With `type` it is checked and decoded, or `CodecError` is raised."""
        values = _address(namespace, key)
        query = f"SELECT value FROM {_ONE} AND {_LIVE}"
        rows = await self._workers.query(key, query, values)
        return decode(json.loads(rows[0][0]), type) if rows else None

    @overload
    async def search(
        self, prefix: Sequence[str] = (), *, limit: int = 100, after: Item[object] | None = None
    ) -> list[Item[Json]]: ...
    @overload
    async def search(
        self,
        prefix: Sequence[str] = (),
        *,
        type: type[T],
        limit: int = 100,
        after: Item[object] | None = None,
    ) -> list[Item[T]]: ...
    async def search(
        self,
        prefix: Sequence[str] = (),
        *,
        type: object = Any,
        limit: int = 100,
        after: Item[object] | None = None,
    ) -> list[Item[Any]]:
        """Items in or under a namespace. For the next page, pass the last one as `after`."""
        check_positive("limit", limit)
        start = _address(prefix, "")
        end = start["namespace"] + b"\xff"
        if after is not None:
            last = _address(after.namespace, after.key)
            if last["namespace"] >= start["namespace"]:
                start = {**last, "key": last["key"] + b"\0"}
        values = {**start, "end": end, "limit": limit}
        rows = await self._workers.query("", _SEARCH, values)
        parsed = json.loads(b"[%s]" % b",".join([b"[%s%s]" % (row[0], row[2]) for row in rows]))
        return [
            Item(
                tuple(namespace),
                key.decode("utf-8", "surrogatepass"),
                decode(value, type),
                None if expires is None else datetime.fromtimestamp(expires, UTC),
            )
            for (*namespace, value), (_, key, _, expires) in zip(parsed, rows, strict=True)
        ]

    async def delete(self, namespace: Sequence[str], key: str) -> bool:
        """Whether there was such a value."""
        values = _address(namespace, key)
        query = f"DELETE FROM {_ONE} RETURNING expires - {{NOW}}"
        rows = await self._workers.query(key, query, values, write=True)
        if rows:
            await self._workers.scrub()
        return any(left is None or left > 0 for (left,) in rows)

    async def purge_expired(self) -> int:
        """Delete expired values, which no read returns. `put` does this about once a minute."""

        self._purge_at = time.monotonic() + PURGE_EVERY
        if count := len(await self._workers.query("", _PURGE, {}, write=True)):
            await self._workers.scrub()
        return count


def _address(namespace: Sequence[str], key: str) -> dict[str, bytes]:
    """Each segment is quoted, so a prefix of the bytes is always a prefix of whole segments."""
    segments = isinstance(namespace, tuple | list) and all(isinstance(s, str) for s in namespace)
    if not segments or not isinstance(key, str):
        raise ConfigError('A namespace is a tuple of strings, like ("users", "u1"); a key is one.')
    address = {
        "namespace": b"".join([dumps(segment) + b"," for segment in namespace]),
        "key": key.encode("utf-8", "surrogatepass"),
    }
    if sum(map(len, address.values())) > MAX_ADDRESS_BYTES:
        raise ConfigError(f"A namespace and key have at most {MAX_ADDRESS_BYTES:,} bytes in all.")
    return address
