"""LangChain and Pydantic AI agents on simulated models, whose threads are stored as JSON data.

`run` has the model make the given calls and then answer. `windows` holds each request's texts.
"""

from langchain.agents import create_agent
from langchain_core import messages as lc
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent
from pydantic_ai import messages as pai
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from loom.integrations import MemoryCapability, MemoryMiddleware, from_langchain
from loom.message import Assistant, System, ToolCall, ToolResult, User
from tests.released.programs import INSTRUCTIONS, PIN, tray_report


def check_tray(number: int) -> str:
    """Report on one tray."""
    return tray_report(number) * (30 if number == 99 else 1)


def checks(numbers):
    return [(f"c{number}", "check_tray", {"number": number}) for number in numbers]


class ChatModel(BaseChatModel):
    answer: object

    @property
    def _llm_type(self):
        return "simulated"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self.answer(messages))])


class LangChain:
    name = "langchain"

    def __init__(self, memory):
        self.windows, self._calls = [], []
        self._config = {"configurable": {"thread_id": "t"}}
        self._agent = create_agent(
            ChatModel(answer=self._answer),
            [check_tray],
            system_prompt=INSTRUCTIONS,
            middleware=[MemoryMiddleware(memory, read_only=["check_tray"])],
            checkpointer=InMemorySaver(),
        )

    def _answer(self, messages):
        self.windows.append(from_langchain(messages))
        if not self._calls:
            return lc.AIMessage("Done.")
        call = dict(zip(("id", "name", "args"), self._calls.pop(0), strict=True))
        return lc.AIMessage("", tool_calls=[call])

    async def run(self, prompt, calls):
        self._calls = list(calls)
        pin = lc.HumanMessage(PIN, additional_kwargs={"loom": {"pinned": True}})
        started = (await self._agent.aget_state(self._config)).values
        messages = [*([] if started else [pin]), lc.HumanMessage(prompt)]
        await self._agent.ainvoke({"messages": messages}, self._config)

    async def dump(self):
        values = (await self._agent.aget_state(self._config)).values
        return {**values, "messages": lc.messages_to_dict(values["messages"])}

    async def load(self, stored):
        values = {**stored, "messages": lc.messages_from_dict(stored["messages"])}
        await self._agent.aupdate_state(self._config, values, as_node="model")


class PydanticAI:
    name = "pydantic-ai"

    def __init__(self, memory):
        self.windows, self._calls, self._history = [], [], []
        self._agent = Agent(
            FunctionModel(self._answer),
            tools=[check_tray],
            instructions=INSTRUCTIONS,
            capabilities=[MemoryCapability(memory, read_only=["check_tray"])],
        )

    async def _answer(self, messages, info):
        parts = [part for message in messages for part in message.parts]
        self.windows.append([System(info.instructions), *map(_as_loom, parts)])
        part = pai.TextPart("Done.")
        if self._calls:
            call_id, name, args = self._calls.pop(0)
            part = pai.ToolCallPart(name, args, call_id)
        # Any usage at all stops FunctionModel from making up figures of its own.
        return pai.ModelResponse([part], usage=RequestUsage(output_tokens=1))

    async def run(self, prompt, calls):
        self._calls = list(calls)
        result = await self._agent.run(prompt, message_history=self._history)
        self._history = result.all_messages()

    async def dump(self):
        return {"messages": pai.ModelMessagesTypeAdapter.dump_python(self._history, mode="json")}

    async def load(self, stored):
        self._history = pai.ModelMessagesTypeAdapter.validate_python(stored["messages"])


def _as_loom(part):
    match part:
        case pai.ToolCallPart():
            return Assistant([ToolCall(part.tool_call_id, part.tool_name, part.args_as_dict())])
        case pai.ToolReturnPart():
            return ToolResult(part.model_response_str(), part.tool_call_id)
        case pai.TextPart():
            return Assistant(part.content)
    return User(part.content)
