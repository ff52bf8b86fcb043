"""Loom's Memory inside other frameworks. Each adapter needs its extra, and loads on first use."""

from typing import TYPE_CHECKING

from loom.lazy import lazy_exports

if TYPE_CHECKING:
    from loom.integrations.langchain import MemoryMiddleware, from_langchain, to_langchain
    from loom.integrations.pydantic_ai import MemoryCapability
else:
    __getattr__ = lazy_exports(
        __name__,
        langchain="MemoryMiddleware from_langchain to_langchain",
        pydantic_ai="MemoryCapability",
    )

__all__ = ["MemoryCapability", "MemoryMiddleware", "from_langchain", "to_langchain"]
