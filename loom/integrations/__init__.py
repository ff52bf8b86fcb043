"""Loom's Memory inside other frameworks. Each adapter needs its extra, and loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "MemoryCapability",
    "MemoryFilter",
    "MemoryMiddleware",
    "from_langchain",
    "from_pydantic_ai",
    "to_langchain",
]

_ADAPTERS = {
    "MemoryCapability": "pydantic_ai",
    "MemoryFilter": "openai_agents",
    "MemoryMiddleware": "langchain",
    "from_langchain": "langchain",
    "from_pydantic_ai": "pydantic_ai",
    "to_langchain": "langchain",
}

if TYPE_CHECKING:
    from loom.integrations.langchain import MemoryMiddleware, from_langchain, to_langchain
    from loom.integrations.openai_agents import MemoryFilter
    from loom.integrations.pydantic_ai import MemoryCapability, from_pydantic_ai
else:

    def __getattr__(name: str) -> object:
        if name not in _ADAPTERS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ADAPTERS[name]}"), name)
