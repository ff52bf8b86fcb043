"""The old home of `estimate_tokens`. Import it from `loom.message.counting`."""

from loom.message.counting import estimate_tokens

__all__ = ["estimate_tokens"]
