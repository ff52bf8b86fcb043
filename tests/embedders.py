"""The real embedder that tests share."""

from functools import cache

from loom.errors import ConfigError, MissingExtraError
from loom.llm import connect_embedder
from tests.support import require

MINILM = "Xenova/all-MiniLM-L6-v2"


@cache
def _loaded():
    try:
        return connect_embedder(f"local:{MINILM}"), ""
    except (ConfigError, MissingExtraError) as error:
        return None, str(error)


def minilm():
    embedder, reason = _loaded()
    require(embedder, reason)
    return embedder
