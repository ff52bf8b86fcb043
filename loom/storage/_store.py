"""JSON values that outlast threads, under a namespace and a key."""

import builtins
import dataclasses
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, TypeVar, overload

import attrs

from loom.codec import Json, decode, dumps, encode, loads
from loom.errors import ConfigError
from loom.storage._driver import Sql, T, integer_rows
from loom.storage._errors import check_positive
from loom.storage._index import Index
from loom.storage._words import TERMS_COST, Terms, count_terms, text_of
from loom.storage._workers import Workers, off_loop_if_large

T_co = TypeVar("T_co", covariant=True)

MAX_ADDRESS_BYTES = 2000
MAX_TTL = timedelta(days=365_000)
PURGE_EVERY = 60.0

_AFTER_ANY_SEGMENT = b"\xff"  # No UTF-8 text has this byte.
_LIVE = "(expires IS NULL OR expires > {NOW})"
# Not `_LIVE`, since SQLite 3.40 gets `IS NULL` wrong in a RETURNING clause.
_TIME_LEFT = "expires - {NOW}"
_ONE = "loom_store WHERE namespace = :namespace AND key = :key"
_PUT = """
    INSERT INTO loom_store VALUES (:namespace, :key, :value, {NOW} + :ttl)
    ON CONFLICT (namespace, key) DO UPDATE SET value = excluded.value, expires = excluded.expires"""
# The subquery reads the clock once, so that the index serves.
_PURGE = "DELETE FROM loom_store WHERE expires <= (SELECT {NOW}) RETURNING 1"
_LIST = f"""
    SELECT namespace, key, value, expires, NULL FROM loom_store
    WHERE (namespace, key) >= (:namespace, :key) AND namespace < :end AND {_LIVE}
    ORDER BY namespace, key LIMIT :limit"""
_FETCH = f"""
    SELECT id, namespace, key, value, expires
    FROM ({{INTEGER_ROWS}}) AS given CROSS JOIN loom_entries JOIN loom_store USING (namespace, key)
    WHERE id = given.a AND {_LIVE}"""
_DELETE_ALL = f"""
    DELETE FROM loom_store WHERE namespace >= :namespace AND namespace < :end
    RETURNING {_TIME_LEFT}"""


@attrs.frozen
class Item(Generic[T_co]):
    """A stored value and its address, as `Store.search` returns it.

    Attributes:
        namespace: The whole namespace, which may be longer than the prefix searched for.
        key: The value's name in its namespace.
        value: JSON data, or an instance of the type that the search asked for.
        expires: When the value stops being returned, or None if it has no `ttl`.
        score: How well it matches the search's query, if there was one. Higher is better.
    """

    namespace: tuple[str, ...]
    key: str
    value: T_co
    expires: datetime | None = None
    score: float | None = attrs.field(default=None, eq=False)


class Store:
    """Values that outlast threads, such as what is known about a customer. It is `db.store`.

    A value's address is a namespace, like `("customers", "c7")`, and a key. Every method raises
    `ConfigError` for an address that is malformed or over 2,000 bytes, and can raise
    `StorageError`.
    """

    def __init__(self, workers: Workers, index: Index) -> None:
        self._index = index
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
        text: str | None = None,
    ) -> None:
        """Store a value, in place of any other at its address.

        The value is saved before it is embedded, so an embedder that fails loses nothing.

        Args:
            namespace: A tuple of strings.
            key: The value's name in the namespace.
            value: JSON data, an attrs class or a dataclass, or an instance of `type`.
            ttl: How long the value lasts. Without it, it lasts until it is deleted.
            type: The value's declared type, such as `set[date]`.
            text: What a query is matched against, in place of the key and the value. With "",
                no query finds the value, and it is never sent to the embedder.

        Raises:
            CodecError: The value cannot be stored as that type.
        """
        if ttl is not None and not (isinstance(ttl, timedelta) and timedelta(0) < ttl <= MAX_TTL):
            raise ConfigError(f"ttl is None or a timedelta above zero, not {ttl!r}.")
        if type is None:
            kind = builtins.type(value)
            type = kind if attrs.has(kind) or dataclasses.is_dataclass(kind) else Any
        if not isinstance(text, str | None):
            raise ConfigError(f"text is a string or None, not {builtins.type(text).__name__}.")
        address, stored = _address(namespace, key), dumps(encode(value, type))

        def read() -> tuple[str, Terms]:
            searched = text_of(key, loads(stored)) if text is None else text
            return searched, count_terms(searched)

        size = len(stored if text is None else text) * TERMS_COST
        searched, terms = await off_loop_if_large(read, size)

        def write(sql: Sql) -> int | None:
            sql(_PUT, {**address, "value": stored, "ttl": ttl.total_seconds() if ttl else None})
            return self._index.add_terms(sql, address, text, terms)

        entry = await self._workers.transact(key, write)
        if entry is not None and terms:
            await self._index.add_vector(entry, searched)
        if time.monotonic() > self._purge_at:
            await self.purge_expired()

    @overload
    async def get(self, namespace: Sequence[str], key: str) -> Json: ...
    @overload
    async def get(self, namespace: Sequence[str], key: str, type: type[T]) -> T | None: ...
    async def get(self, namespace: Sequence[str], key: str, type: object = Any) -> object:
        """Return a value as JSON data or as `type`, or None if there is none.

        Raises:
            CodecError: The stored value does not fit `type`.
        """
        values = _address(namespace, key)
        query = f"SELECT value FROM {_ONE} AND {_LIVE}"
        rows = await self._workers.query(key, query, values)
        if not rows:
            return None
        ((data,),) = rows
        return await off_loop_if_large(lambda: decode(loads(data), type), len(data))

    @overload
    async def search(
        self,
        prefix: Sequence[str] = (),
        *,
        query: str | None = None,
        limit: int = 100,
        after: Item[object] | None = None,
        nested: bool = True,
    ) -> list[Item[Json]]: ...
    @overload
    async def search(
        self,
        prefix: Sequence[str] = (),
        *,
        query: str | None = None,
        type: type[T],
        limit: int = 100,
        after: Item[object] | None = None,
        nested: bool = True,
    ) -> list[Item[T]]: ...
    async def search(
        self,
        prefix: Sequence[str] = (),
        *,
        query: str | None = None,
        type: object = Any,
        limit: int = 100,
        after: Item[object] | None = None,
        nested: bool = True,
    ) -> list[Item[Any]]:
        """List the items in or under a namespace: the best for a query, or all in address order.

        Args:
            prefix: The first segments of the namespaces to list. It matches whole segments only.
            query: What to look for. Without an embedder, only items that share a word with it are
                returned. With one, the nearest are returned however far they are; if it fails,
                that is logged and words alone decide. A blank query is the same as none.
            type: What to decode each value as. Without it, values are JSON data.
            limit: The most items to return.
            after: The last item of the previous page, when there is no query.
            nested: Whether to include the namespaces under `prefix`.

        Raises:
            CodecError: A stored value does not fit `type`.
        """
        check_positive("limit", limit)
        if not isinstance(query, str | None):
            raise ConfigError(f"query is a string or None, not {builtins.type(query).__name__}.")
        span = _span(prefix, nested=nested)
        if not query or query.isspace():
            rows = await self._list(span, limit, after)
        elif after is None:
            rows = await self._best(span, query, limit)
        else:
            raise ConfigError("A search with a query has no pages: raise `limit` instead.")

        def read_items() -> list[Item[Any]]:
            return [
                Item(
                    tuple(json.loads(b"[%s]" % namespace.removesuffix(b","))),
                    key.decode("utf-8", "surrogatepass"),
                    decode(loads(value), type),
                    None if expires is None else datetime.fromtimestamp(expires, UTC),
                    score,
                )
                for namespace, key, value, expires, score in rows
            ]

        return await off_loop_if_large(read_items, sum(len(row[2]) + 100 for row in rows))

    async def reindex(self, prefix: Sequence[str] = ()) -> None:
        """Index now what the next search of these namespaces would have to index first.

        That is every value stored by an older Loom, without this embedder, or while it failed.
        A text that the embedder refuses is logged and skipped. If it fails whatever the text, its
        error passes through, and what was done by then is kept.
        """
        await self._index.complete(_span(prefix))

    async def _list(
        self, span: dict[str, bytes], limit: int, after: Item[object] | None
    ) -> list[Any]:
        first = {"namespace": span["start"], "key": b""}
        if after is not None:
            last = _address(after.namespace, after.key)
            if last["namespace"] >= span["start"]:
                first = {**last, "key": last["key"] + b"\0"}
        return await self._workers.query("", _LIST, {**first, "end": span["end"], "limit": limit})

    async def _best(self, span: dict[str, bytes], query: str, limit: int) -> list[Any]:
        scores = await self._index.rank(span, query, limit, self.purge_expired)
        if not scores:
            return []
        entries = integer_rows([[entry] for entry in scores])
        rows = await self._workers.query(repr(span), _FETCH, entries)
        found = {entry: row for entry, *row in rows}
        return [(*found[entry], score) for entry, score in scores.items() if entry in found]

    async def delete(self, namespace: Sequence[str], key: str) -> bool:
        """Delete one value, and return whether it existed.

        SQLite overwrites the value, but does not rewrite the file. To be sure that no fragment
        of someone's data stays, use `delete_all`.
        """
        query = f"DELETE FROM {_ONE} RETURNING {_TIME_LEFT}"
        rows = await self._workers.query(key, query, _address(namespace, key), writes=True)
        if rows:
            await self._workers.scrub()
        return any(left is None or left > 0 for (left,) in rows)

    async def delete_all(self, namespace: Sequence[str]) -> int:
        """Erase every value in or under a namespace, and return how many there were.

        SQLite then rewrites its file, so that no trace stays of these values, nor of any that
        were replaced or deleted earlier.

        Raises:
            ConfigError: The namespace is empty, which would erase the whole store.
        """
        start = _address(namespace, "")["namespace"]
        if not start:
            raise ConfigError('delete_all needs a namespace, like ("users", "u1"), and got none.')

        def erase(sql: Sql) -> int:
            rows = sql(_DELETE_ALL, {"namespace": start, "end": start + _AFTER_ANY_SEGMENT})
            self._workers.driver.require_rewrite()
            return sum(left is None or left > 0 for (left,) in rows)

        count = await self._workers.transact("", erase)
        await self._workers.scrub()
        return count

    async def purge_expired(self) -> int:
        """Delete the expired values and count them. `put` calls this about once a minute."""
        self._purge_at = time.monotonic() + PURGE_EVERY
        if count := len(await self._workers.query("", _PURGE, {}, writes=True)):
            await self._workers.scrub()
        return count


def _span(prefix: Sequence[str], *, nested: bool = True) -> dict[str, bytes]:
    """The range of encoded namespaces that start with `prefix`, or that equal it."""
    start = _address(prefix, "")["namespace"]
    return {"start": start, "end": start + (_AFTER_ANY_SEGMENT if nested else b"\0")}


def _address(namespace: Sequence[str], key: str) -> dict[str, bytes]:
    """Encode an address. Segments are quoted, so a prefix of the bytes matches whole segments."""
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
