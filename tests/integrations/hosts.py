"""Both real frameworks behind one interface, each with a simulated model.

The model answers a request "read N" with N calls to `read`, and "recall X" with one to `recall`.
"""

import re

from langchain.agents import create_agent
from langchain_core import messages as lc
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic_ai import Agent
from pydantic_ai import messages as pai
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits

from loom.integrations._pydantic_ai_messages import flatten, read_entry
from loom.integrations.langchain import from_langchain
from loom.message import System

INSTRUCTIONS = "You audit ledgers."


def read(page: int) -> str:
    """Read one page."""
    return (f"Page {page} has code PG-{page:04}. " + "Nothing else is of note here. " * 70)[:2000]


class Host:
    """`windows` holds what the model was sent, as Loom messages."""

    thinks = False

    def __init__(self):
        self.windows, self._calls, self._count = [], [], 0

    def plan(self, prompt):
        if found := re.search(r"read (\d+)", prompt):
            self._calls = [("read", {"page": page}) for page in range(int(found[1]))]
        elif found := re.search(r"recall (.+)", prompt):
            self._calls = [("recall", {"query": found[1]})]

    def next_call(self):
        self._count += 1
        return (f"c{self._count}", *self._calls.pop(0)) if self._calls else None


class ChatModel(BaseChatModel):
    answer: object

    @property
    def _llm_type(self):
        return "simulated"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self.answer(messages))])


class LangChain(Host):
    def __init__(self, *middleware, checkpointer=None):
        super().__init__()
        self.agent = create_agent(
            ChatModel(answer=self.answer),
            [read],
            system_prompt=INSTRUCTIONS,
            middleware=middleware,
            checkpointer=checkpointer,
        )

    def record(self, messages):
        self.windows.append(from_langchain(messages))

    def answer(self, messages):
        self.record(messages)
        if not (call := self.next_call()):
            return lc.AIMessage("Done.")
        thought = [{"type": "thinking", "thinking": call[0], "signature": "s"}]
        calls = [dict(zip(("id", "name", "args"), call, strict=True))]
        return lc.AIMessage(thought if self.thinks else "", tool_calls=calls)

    def _input(self, prompt, history, thread):
        self.plan(prompt)
        return {"messages": [*history, ("user", prompt)]}, {"configurable": {"thread_id": thread}}

    def ask(self, prompt, history=(), thread="t"):
        return self.agent.invoke(*self._input(prompt, history, thread))["messages"]

    async def ask_async(self, prompt, history=(), thread="t"):
        return (await self.agent.ainvoke(*self._input(prompt, history, thread)))["messages"]

    as_loom = staticmethod(from_langchain)

    @staticmethod
    def reloaded(history):
        return lc.messages_from_dict(lc.messages_to_dict(history))

    @staticmethod
    def edit(history, index, text):
        history[index].content = text


class PydanticAI(Host):
    def __init__(self, *capabilities):
        super().__init__()
        self.agent = Agent(
            FunctionModel(self.answer),
            tools=[read],
            instructions=INSTRUCTIONS,
            capabilities=capabilities,
        )

    def record(self, messages, instructions):
        self.windows.append((System(instructions), *self.as_loom(messages)))

    async def answer(self, messages, info):
        self.record(messages, info.instructions)
        parts = [pai.TextPart("Done.")]
        if call := self.next_call():
            thought = pai.ThinkingPart(call[0], signature="s", provider_name="anthropic")
            parts = [*[thought] * self.thinks, pai.ToolCallPart(call[1], call[2], call[0])]
        # Any usage at all stops FunctionModel from making up figures of its own.
        return pai.ModelResponse(parts, usage=RequestUsage(output_tokens=1))

    def _options(self, prompt, history):
        self.plan(prompt)
        return {"message_history": history, "usage_limits": UsageLimits(request_limit=None)}

    def ask(self, prompt, history=()):
        return self.agent.run_sync(prompt, **self._options(prompt, history)).all_messages()

    async def ask_async(self, prompt, history=()):
        return (await self.agent.run(prompt, **self._options(prompt, history))).all_messages()

    @staticmethod
    def as_loom(history):
        return tuple(read_entry(entry, "") for entry in flatten(history).entries)

    @staticmethod
    def reloaded(history):
        adapter = pai.ModelMessagesTypeAdapter
        return adapter.validate_json(adapter.dump_json(history))

    @staticmethod
    def edit(history, index, text):
        history[index].parts[0].content = text
