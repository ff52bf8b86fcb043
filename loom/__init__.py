"""Memory for LLM agents. Import from the packages: `loom.memory`, `loom.graph` and so on."""

from loom.errors import LoomError

__all__ = ["LoomError"]
