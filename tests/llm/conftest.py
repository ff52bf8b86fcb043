import pytest

VARIABLES = """OPENAI_API_KEY OPENAI_BASE_URL ANTHROPIC_API_KEY ANTHROPIC_BASE_URL GOOGLE_API_KEY
GEMINI_API_KEY GOOGLE_GEMINI_BASE_URL OLLAMA_HOST OLLAMA_API_KEY"""


@pytest.fixture(autouse=True)
def no_real_keys(monkeypatch):
    for name in VARIABLES.split():
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def waits(monkeypatch):
    """The pauses between retries, recorded in place of being waited for."""
    recorded = []

    async def sleep(seconds):
        recorded.append(seconds)

    monkeypatch.setattr("loom.llm._transport.anyio.sleep", sleep)
    return recorded
