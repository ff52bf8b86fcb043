"""How a format keeps what Loom's types have no field for.

`Native.fields` holds the provider's unknown fields under "extra". Its other keys are hints on
spelling, such as a list where a string would do. Neither overrides what a block says.
"""

from collections.abc import Collection, Mapping
from typing import Any

from loom.message import Native
from loom.wire._reading import Wire, json_copy

_NO_HINTS: Mapping[str, Any] = {}


def unknown_fields(data: Wire, known: Collection[str]) -> Wire:
    return {key: json_copy(value) for key, value in data.items() if key not in known}


def make_native(format: str, extra: Wire | None = None, **hints: Any) -> Native | None:
    """None in the ordinary case, so that a message equals the same one made by hand."""
    fields = {name: hint for name, hint in hints.items() if hint}
    if extra:
        fields["extra"] = extra
    return Native(format, fields) if fields else None


def hints_of(native: Native | None, format: str) -> Mapping[str, Any]:
    return native.fields if native is not None and native.format == format else _NO_HINTS


def with_unknown_fields(data: Wire, hints: Mapping[str, Any], key: str = "extra") -> Wire:
    """`data`, with the unknown fields that came with it."""
    if key in hints:
        for name, value in hints[key].items():
            if data.get(name) is None:
                data[name] = json_copy(value)
    return data
