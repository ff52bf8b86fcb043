"""The codec's interface: whole values to JSON and back, and a value's saves as patches."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar, overload

from attrs import field, frozen

from loom.codec._errors import CodecError, within
from loom.codec._hints import shape_of
from loom.codec._json import Json, copy_data, dumps, loads, same_data
from loom.codec._patch import (
    MISFIT,
    SET,
    Patch,
    borrows,
    diff,
    diff_from_outer,
    patch_data,
    patch_value,
)
from loom.codec._records import ModelRecord, Record
from loom.codec._shapes import JSON, Drift, Items, Row, Shape, Table, Union
from loom.codec._versions import carry_unknown, diff_data, keep_unknown

T = TypeVar("T")


def encode(value: object, type: object) -> Json:
    """Return `value`, whose declared type is `type`, as JSON data.

    Raises `CodecError`, naming the path of the bad value, unless `decode` would give it back.
    """
    shape = shape_of(type)
    with within(shape.name):
        data: Json = shape.encode(value, 0)
    return data


@overload
def decode(data: Json, type: type[T]) -> T: ...
@overload
def decode(data: Json, type: object) -> Any: ...
def decode(data: Json, type: object) -> Any:
    """Return the value that `data` holds. Only `type` decides which classes are built.

    Raises `CodecError`, naming the path, if the data does not fit or has a field its class lacks.
    """
    return _decode(data, shape_of(type), None)


def _decode(data: Json, shape: Shape, drift: Drift | None) -> Any:
    try:
        return shape.decode(data, drift)
    except CodecError as error:
        error.under(shape.name)
        raise
    except RecursionError:
        raise CodecError("the stored data is nested too deep", shape.name) from None


@frozen(eq=False, repr=False)
class Stored(Generic[T]):
    """A value as storage has it, which the next patch starts from. A `Codec` makes these."""

    codec: "Codec[T]"
    """The codec that read or wrote it."""
    value: T
    """The value, which must not be changed in place: hand out `codec.copy(value)`."""
    data: Any = None
    """Its data, unknown fields included. None where encoding `value` is known to give it."""
    outdated: Any = None
    """What storage holds in place of `data` until the next save, if another version wrote it."""

    def in_storage(self) -> Any:
        """Return the data that storage holds, which must not be changed in place."""
        if self.outdated is not None:
            return self.outdated
        return encode(self.value, self.codec.type) if self.data is None else self.data


@frozen
class Codec(Generic[T]):
    """Saves the successive values of one declared type as patches, and reads them back.

    `read` accepts data from other versions of the type. A new field takes its default. A stored
    field that its class lacks is kept across saves. Both in one class look like a rename, and
    raise. `migrate` converts such data first: it gets a copy of the stored JSON object on every
    read, and the next save stores what it returned.

    The constructor and every method raise `CodecError`, which names the path of what is wrong.
    """

    type: object
    migrate: Callable[[Any], Json] | None = None
    _shape: Shape = field(init=False, eq=False, repr=False)

    @_shape.default
    def _read_type(self) -> Shape:
        return shape_of(self.type)

    @property
    def name(self) -> str:
        """The type's name, as errors show it."""
        return self._shape.name

    @property
    def is_frozen_class(self) -> bool:
        """Whether the type is a frozen attrs class, a frozen dataclass or a NamedTuple."""
        shape = self._shape
        return isinstance(shape, Record) and shape.frozen and not isinstance(shape, ModelRecord)

    def copy(self, value: T) -> T:
        """Return a valid `value` with a copy of each part that its type lets change in place."""
        copied: T = _copy_value(value, self._shape)
        return copied

    def write(
        self,
        value: T,
        previous: Stored[T] | None,
        *,
        entered: T | None = None,
        outer: Stored[Any] | None = None,
    ) -> tuple[Patch | None, Stored[T]]:
        """Return the patch that takes storage from `previous` to `value`, and what it then has.

        The patch is None if nothing changed. For the first save of a subgraph's state, give the
        value it `entered` with and the `outer` state as just written: the fields that it took
        from there are not written twice.
        """
        shape = self._shape
        if entered is not None and outer is not None:
            return self._write_entered(value, entered, outer)
        if previous is None:
            data = encode(value, self.type)
            return [SET, data], Stored(self, self.copy(value), data if self.migrate else None)
        try:
            patch = diff(previous.value, value, shape)
        except CodecError as error:
            error.under(shape.name)
            raise
        data = previous.data
        if patch and data is not None:
            carry_unknown(data, patch, shape)
            data = patch_data(data, patch)
        if previous.outdated is not None:
            patch = diff_data(previous.outdated, data, shape)
        return patch, Stored(self, self.copy(value), data)

    def _write_entered(self, value: T, entered: T, outer: Stored[Any]) -> tuple[Patch, Stored[T]]:
        shape, outer_shape = self._shape, outer.codec._shape
        if not isinstance(shape, Record) or not isinstance(outer_shape, Record):
            raise CodecError("only a class can take fields from another", shape.name)
        with within(shape.name):
            patch = diff_from_outer(entered, value, shape, outer.value, outer_shape)
        data = None
        if outer.data is not None:
            carry_unknown(None, patch, shape, outer.data)
            data = patch_data(None, patch, outer.data)
        return patch, Stored(self, self.copy(value), data)

    def read(
        self, patch: Patch, previous: Stored[T] | None = None, outer: Stored[Any] | None = None
    ) -> Stored[T]:
        """Return what storage has after `patch`, given that it had `previous` before.

        To read whole data, pass `["=", data]`. `outer` is the state around a subgraph's. No
        argument is changed, so this may run in a worker thread. The result may share parts of
        `patch`, which must not be changed afterwards.
        """
        outer = outer if borrows(patch) else None
        sources = [source for source in (previous, outer) if source]
        drift = Drift()
        value = self._patched(patch, previous, outer, drift)
        exact = not drift.unknown and all(source.data is None for source in sources)
        if value is not None and exact and not self.migrate:
            return Stored(self, value)
        data = patch_data(previous and previous.in_storage(), patch, outer and outer.in_storage())
        current = self._migrated(data)
        if value is not None and current is data:
            return Stored(self, value, data)
        return self._read_whole(data, current)

    def _patched(
        self, patch: Patch, previous: Stored[T] | None, outer: Stored[Any] | None, drift: Drift
    ) -> T | None:
        """Return the value after decoding only the patch, or None if all data must be decoded."""
        sources = [source for source in (previous, outer) if source]
        if not sources or any(source.outdated is not None for source in sources):
            return None
        try:
            before, around = previous and previous.value, outer and outer.value
            value: T = patch_value(before, patch, self._shape, drift, around)
        except MISFIT:
            return None  # `migrate` may mend it, and if not, decoding it all names the cause.
        return None if drift.outdated else value

    def _migrated(self, data: Json) -> Json:
        """Return what `migrate` makes of `data`: the same object if it changes nothing."""
        if self.migrate is None:
            return data
        try:
            migrated = self.migrate(copy_data(data))
        except Exception as error:
            raise CodecError(f"`migrate` raised {error!r}", self.name) from error
        if same_data(migrated, data):
            return data
        if migrated is None:
            raise CodecError("`migrate` returned None, not the data", self.name)
        try:
            parsed: Json = loads(dumps(migrated))
        except (RecursionError, TypeError, ValueError) as error:
            raise CodecError(f"`migrate` must return JSON data: {error}", self.name) from error
        return parsed

    def _read_whole(self, stored: Json, current: Json) -> Stored[T]:
        """Decode `current`, which is the `stored` data after `migrate`."""
        drift = Drift()
        value = _decode(current, self._shape, drift)
        if current is stored and not drift.outdated:
            return Stored(self, value, stored if drift.unknown or self.migrate else None)
        data = encode(value, self.type)
        if drift.unknown:
            keep_unknown(current, data, self._shape)
        catch_up = diff_data(stored, data, self._shape)
        if catch_up is None:
            return Stored(self, value, stored)
        # Patching shares the unchanged parts, so the next save finds them equal at a glance.
        return Stored(self, value, patch_data(stored, catch_up), outdated=stored)


def _copy_value(value: Any, shape: Shape) -> Any:
    """Return `value` with a copy of each part that can change in place. The rest is shared."""
    if isinstance(shape, Record):
        return _copy_record(value, shape)
    if isinstance(shape, Union):
        return _copy_value(value, shape.member(value))
    if isinstance(shape, Row):
        return tuple(map(_copy_value, value, shape.items))
    if isinstance(shape, Table):
        if _is_mutable(shape.item):
            return {key: _copy_value(item, shape.item) for key, item in value.items()}
        return dict(value)
    if isinstance(shape, Items):
        if _is_mutable(shape.item):
            return shape.cls([_copy_value(item, shape.item) for item in value])
        return value.copy() if isinstance(value, list | set) else value
    return copy_data(value) if shape is JSON else value


def _copy_record(value: Any, shape: Record) -> Any:
    if shape.own:
        return value
    held = shape.values(value)
    copies = {name: _copy_value(item, shape.fields[name].shape) for name, item in held.items()}
    if shape.frozen and all(copies[name] is item for name, item in held.items()):
        return value
    return shape.with_copies(value, copies)


@lru_cache(maxsize=1024)
def _is_mutable(item: Shape) -> bool:
    """Whether the items of a collection need copying.

    In a frozen class, fields declared read-only (`Mapping`, `Json`) are taken at their word.
    Otherwise every save would have to walk the whole of a long list of such classes.
    """
    seen: set[Shape] = set()

    def visit(shape: Shape, in_frozen: bool) -> bool:
        if isinstance(shape, Record):
            if shape in seen or shape.own:
                return False
            seen.add(shape)
            return not shape.frozen or any(visit(f.shape, True) for f in shape.fields.values())
        if isinstance(shape, Table):
            return not (in_frozen and shape.read_only) or visit(shape.item, in_frozen)
        if isinstance(shape, Items):
            return shape.cls in (list, set) or visit(shape.item, in_frozen)
        if isinstance(shape, Row | Union):
            parts = shape.items if isinstance(shape, Row) else shape.members
            return any(visit(part, in_frozen) for part in parts)
        return shape is JSON and not in_frozen

    return visit(item, False)
