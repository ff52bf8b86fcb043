import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import SHARED, read_corpus, require

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def corpus():
    """Every recorded conversation, as stored: dicts with `id`, `messages` and maybe `tools`."""
    return read_corpus("support.jsonl") + read_corpus("coding.jsonl")


@pytest.fixture(scope="session")
def vocabulary():
    """Points tiktoken at the shared vocabularies, so that it downloads nothing."""
    require((SHARED / "tiktoken").is_dir(), "tiktoken's vocabularies are not in ../shared")
    os.environ["TIKTOKEN_CACHE_DIR"] = str(SHARED / "tiktoken")
