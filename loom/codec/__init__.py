"""Values to JSON and back, by declared type."""

from loom.codec.log import Log
from loom.codec.values import Json, JsonObject

__all__ = ["Json", "JsonObject", "Log"]
