"""Loom's Memory inside other frameworks. Each adapter needs its extra, and loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["MemoryCapability", "MemoryMiddleware", "from_langchain", "to_langchain"]

if TYPE_CHECKING:
    from loom.integrations.langchain import MemoryMiddleware, from_langchain, to_langchain
    from loom.integrations.pydantic_ai import MemoryCapability
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        adapter = "pydantic_ai" if name == "MemoryCapability" else "langchain"
        return getattr(import_module(f"{__name__}.{adapter}"), name)
