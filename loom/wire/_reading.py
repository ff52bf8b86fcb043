"""Checked access to data that a provider, its SDK or a log file wrote."""

from binascii import b2a_base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from loom.message import WireFormatError

T = TypeVar("T")

Wire: TypeAlias = dict[str, Any]
"""A JSON object in a provider's format. Its shape is the provider's to say."""


@runtime_checkable
class SdkObject(Protocol):
    """A pydantic model, as the official SDKs return."""

    def model_dump(self) -> Mapping[str, object]: ...


Item: TypeAlias = Mapping[str, object] | SdkObject

_KINDS = {str: "a string", list: "a list", dict: "an object", type(None): "null"}


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), type(value).__name__)


def as_dict(item: Any) -> Wire:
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
    return as_dicts(content, "content", "a string or a list")


def as_dicts(items: object, name: str, wanted: str = "a list") -> list[Wire]:
    if not isinstance(items, list | tuple):
        raise WireFormatError(f"`{name}` must be {wanted}, not {kind_of(items)}")
    return [item if type(item) is dict else as_dict(item) for item in items]


def json_copy(value: Any) -> Any:
    """A deep copy, so that messages and wire data never share anything mutable."""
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
    value = data.get(key)
    if isinstance(value, str):
        return value
    raise _wrong(data, key, "a string")


def optional_string(data: Wire, key: str) -> str | None:
    return None if data.get(key) is None else string(data, key)


def nested(data: Wire, key: str) -> Wire:
    value = data.get(key)
    if value is None or isinstance(value, str | list | int | float):
        raise _wrong(data, key, "an object")
    return as_dict(value)


def _wrong(data: Wire, key: str, wanted: str) -> WireFormatError:
    cause = f"must be {wanted}, not {kind_of(data[key])}" if key in data else "is missing"
    return WireFormatError(f"`{key}` {cause}")


def read_each(items: Iterable[Item], what: str, read: Callable[[Wire], T]) -> Iterator[T]:
    """Apply `read` to each item, and say which one an error is about."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise WireFormatError(f"Expected a list of {what}s, not {kind_of(items)}.")
    for index, item in enumerate(items):
        try:
            yield read(item if type(item) is dict else as_dict(item))
        except WireFormatError as error:
            raise WireFormatError(f"{what} {index}: {error}.") from None
        except RecursionError:
            raise WireFormatError(f"{what} {index}: it is nested too deeply.") from None
