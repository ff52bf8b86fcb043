"""Values to JSON and back, by declared type."""

from loom.codec.convert import decode, dumps, encode
from loom.codec.errors import CodecError
from loom.codec.log import Log
from loom.codec.values import Json, JsonObject

__all__ = ["CodecError", "Json", "JsonObject", "Log", "decode", "dumps", "encode"]
