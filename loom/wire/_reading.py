"""Checked access to data that a provider, its SDK or a log file wrote."""

from binascii import b2a_base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

from typing_extensions import TypeVar

from loom.message import WireFormatError

T = TypeVar("T")

Wire: TypeAlias = dict[str, Any]
"""A JSON object in a provider's format. Its shape is the provider's to say."""

Written = TypeVar("Written", bound=Mapping[str, object], default=Wire)
"""A dict that a converter wrote. It takes the type that the caller needs, such as an SDK's."""


@runtime_checkable
class SdkObject(Protocol):
    """A pydantic model, as the official SDKs return."""

    def model_dump(self) -> Mapping[str, object]: ...


Item: TypeAlias = Mapping[str, object] | SdkObject
"""What the converters read: a dict, or the object that a provider's SDK has for it."""

_KINDS = {str: "a string", list: "a list", dict: "an object", type(None): "null"}


def kind_of(value: object) -> str:
    """Name the kind of a JSON value, for an error message."""
    return _KINDS.get(type(value), type(value).__name__)


def as_dict(item: Any) -> Wire:
    """Turn a mapping or an SDK's object into a dict. A dict is returned as it is."""
    if type(item) is dict:
        return item
    if isinstance(item, Mapping):
        return dict(item)
    if hasattr(item, "model_dump"):
        local = getattr(item, "__api_exclude__", None)  # Fields that the SDK itself never sends.
        return dict(
            item.model_dump(
                mode="json", by_alias=True, exclude_none=True, exclude=local, warnings=False
            )
        )
    raise WireFormatError(f"expected an object, not {kind_of(item)}")


def content_parts(content: object) -> list[Wire]:
    """Read a `content` field that is not a string."""
    return as_dicts(content, "content", "a string or a list")


def as_dicts(items: object, name: str, wanted: str = "a list") -> list[Wire]:
    """Turn the list in the field `name` into a list of dicts."""
    if not isinstance(items, list | tuple):
        raise WireFormatError(f"`{name}` must be {wanted}, not {kind_of(items)}")
    return [as_dict(item) for item in items]


def json_copy(value: Any) -> Any:
    """Copy `value` as plain JSON, so that messages and wire data share nothing mutable.

    An SDK's objects become dicts, and bytes become base64. Raises WireFormatError for the rest.
    """
    if type(value) is dict:
        return {k: v if type(v) is str else json_copy(v) for k, v in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [json_copy(item) for item in value]
    if isinstance(value, bytes):  # Google's SDK holds files and signatures so.
        return b2a_base64(value, newline=False).decode()
    return json_copy(as_dict(value))


def string(data: Wire, key: str) -> str:
    """Read a field that must be a string."""
    value = data.get(key)
    if isinstance(value, str):
        return value
    raise _wrong(data, key, "a string")


def optional_string(data: Wire, key: str) -> str | None:
    """Read a field that is a string, null or absent."""
    return None if data.get(key) is None else string(data, key)


def nested(data: Wire, key: str) -> Wire:
    """Read a field that must be an object."""
    value = data.get(key)
    if value is None or isinstance(value, str | list | int | float):
        raise _wrong(data, key, "an object")
    return as_dict(value)


def optional_nested(data: Wire, key: str) -> Wire:
    """Read a field that is an object. If it is null or absent, the result is empty."""
    return {} if data.get(key) is None else nested(data, key)


def token_count(data: Wire, key: str) -> int:
    """Read a field that is a whole number. If it is null or absent, the result is 0."""
    value = data.get(key) or 0
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise _wrong(data, key, "a whole number")


def _wrong(data: Wire, key: str, wanted: str) -> WireFormatError:
    cause = f"must be {wanted}, not {kind_of(data[key])}" if key in data else "is missing"
    return WireFormatError(f"`{key}` {cause}")


def read_each(items: Iterable[Item], what: str, read: Callable[[Wire], T]) -> Iterator[T]:
    """Apply `read` to each item, and say which one an error is about."""
    if isinstance(items, str | bytes | Mapping | SdkObject) or not isinstance(items, Iterable):
        raise WireFormatError(f"Expected a list of {what}s, not {kind_of(items)}.")
    for index, item in enumerate(items):
        try:
            yield read(as_dict(item))
        except WireFormatError as error:
            raise WireFormatError(f"{what} {index}: {error}.") from None
        except RecursionError:
            raise WireFormatError(f"{what} {index}: it is nested too deeply.") from None
