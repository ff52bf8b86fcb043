"""Model clients."""

from loom.llm.model import Model

__all__ = ["Model"]
