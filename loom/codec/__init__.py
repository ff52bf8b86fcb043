"""Values to JSON and back by their declared type, and patches between two versions of a value."""

from loom.codec._codec import Codec, Stored, decode, encode
from loom.codec._errors import CodecError
from loom.codec._json import Json, JsonObject, dumps, loads
from loom.codec._log import Lineage, Log
from loom.codec._patch import Patch, apply_patch

__all__ = [
    "Codec",
    "CodecError",
    "Json",
    "JsonObject",
    "Lineage",
    "Log",
    "Patch",
    "Stored",
    "apply_patch",
    "decode",
    "dumps",
    "encode",
    "loads",
]
