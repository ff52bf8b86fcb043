import itertools

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from loom.integrations import MemoryCapability, MemoryFilter, MemoryMiddleware
from loom.storage import SQLite
from tests.integrations.hosts import LangChain, OpenAIAgents, PydanticAI


@pytest.fixture
def anyio_backend():
    return "asyncio"


class StoredThread:
    """One thread, stored in the way that is usual for its host.

    `restart` replaces the adapter, and so loses all that was not stored. `windows` has every
    request, and `behaviour` is given to each host: see `Host`.
    """

    def __init__(self, kind, store, memory, *, read=None, **behaviour):
        self.kind, self.store, self.memory = kind, store, memory
        self.saver, self.history, self.windows = InMemorySaver(), [], []
        self._tools = {"read": read} if read else {}
        self._shared = {**behaviour, "windows": self.windows, "numbers": itertools.count(1)}
        self.restart()

    def restart(self):
        if self.kind == "langchain":
            host = LangChain(MemoryMiddleware(self.memory), checkpointer=self.saver, **self._tools)
        elif self.kind == "pydantic-ai":
            host = PydanticAI(MemoryCapability(self.memory), **self._tools)
        else:
            namespace = ("threads", str(id(self)))
            adapter = MemoryFilter(self.memory, store=self.store, namespace=lambda _: namespace)
            host = OpenAIAgents(adapter, **self._tools)
        vars(host).update(self._shared)
        self.host = host

    async def ask(self, prompt):
        """Take a turn, and return the windows that it sent."""
        start = len(self.windows)
        history = [] if self.kind == "langchain" else self.host.reloaded(self.history)
        self.history = await self.host.ask_async(prompt, history)
        return self.windows[start:]

    async def stored(self):
        """All that has been written for the thread, as text."""
        if self.kind == "langchain":
            return repr([self.saver.blobs, self.saver.writes, self.saver.storage])
        if self.kind == "pydantic-ai":
            return repr([message.metadata for message in self.history])
        return repr([item.value for item in await self.store.search(limit=1000)])


@pytest.fixture(params=["langchain", "pydantic-ai", "openai-agents"])
async def open_thread(request, tmp_path):
    async with SQLite(tmp_path / "records.db") as db:
        yield lambda memory, **options: StoredThread(request.param, db.store, memory, **options)
