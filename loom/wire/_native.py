"""How a message read from a provider is written back exactly as it came.

What Loom's classes have no field for is kept in `Native.fields`, as *hints*. The hint "extra" holds
the provider's unknown fields. The others record a choice that Loom would have made differently,
such as a list where a string would do; each format lists its own. A hint never overrides what a
block says. Hints are stored with messages, so their names and meanings must not change.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from loom.message import Native
from loom.wire._reading import Wire, json_copy

Hints: TypeAlias = Mapping[str, Any]

_NO_HINTS: Hints = {}


def unknown_fields(data: Wire, known: Collection[str]) -> Wire:
    """Copy the fields of `data` that are not in `known`."""
    return {key: json_copy(value) for key, value in data.items() if key not in known}


def make_native(format: str, extra: Wire | None = None, **hints: Any) -> Native | None:
    """Bundle unknown fields and hints. A hint that is false or empty is left out.

    With nothing to keep the result is None, so an ordinary message equals one made by hand.
    """
    fields = {name: hint for name, hint in hints.items() if hint}
    if extra:
        fields["extra"] = extra
    return Native(format, fields) if fields else None


def hints_of(native: Native | None, format: str) -> Hints:
    """Return the hints in `native` if `format` wrote them, and otherwise none."""
    return native.fields if native is not None and native.format == format else _NO_HINTS


def with_unknown_fields(data: Wire, hints: Hints, key: str = "extra") -> Wire:
    """Add the unknown fields kept in `hints[key]` to `data`, in place, and return `data`."""
    if key in hints:
        for name, value in hints[key].items():
            if data.get(name) is None:
                data[name] = json_copy(value)
    return data
