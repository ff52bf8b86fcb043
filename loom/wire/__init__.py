"""What the providers' wire formats share. Each format is a module of this package."""

# `loom.message` exports the converters, which use its classes. Starting it first lets a program
# import the two packages in either order.
import loom.message  # noqa: F401
from loom.wire._calls import ILLEGAL_IN_ID, MAX_ID_LENGTH, read_call
from loom.wire._files import File, Spelling, media_type_of, placeholder_text, read_file, write_file
from loom.wire._native import hints_of, make_native, unknown_fields, with_unknown_fields
from loom.wire._reading import Item, Wire, json_copy
from loom.wire._turns import OPENING, as_user_text

__all__ = [
    "ILLEGAL_IN_ID",
    "MAX_ID_LENGTH",
    "OPENING",
    "File",
    "Item",
    "Spelling",
    "Wire",
    "as_user_text",
    "hints_of",
    "json_copy",
    "make_native",
    "media_type_of",
    "placeholder_text",
    "read_call",
    "read_file",
    "unknown_fields",
    "with_unknown_fields",
    "write_file",
]
