"""The real frameworks behind one interface, each with a simulated model.

The model answers a request "read N" with N calls to `read`, and "recall X" with one to `recall`.
"""

import base64
import itertools
import json
import re
from types import SimpleNamespace
from uuid import uuid4

import agents
import httpx2
import openai
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core import messages as lc
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from openai.types.responses import ResponseReasoningItem
from pydantic_ai import Agent, ModelHTTPError
from pydantic_ai import messages as pai
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits

from loom.integrations import from_langchain, from_pydantic_ai, to_langchain
from loom.message import Image, System, User
from loom.wire.openai_responses import from_openai_responses, to_openai_responses

agents.set_tracing_disabled(True)  # Or the SDK would send its traces to OpenAI.

INSTRUCTIONS = "You audit ledgers."


def read(page: int) -> str:
    """Read one page."""
    return (f"Page {page} has code PG-{page:04}. " + "Nothing else is of note here. " * 70)[:2000]


def openai_error(status, body):
    response = httpx2.Response(status, json=body, request=httpx2.Request("POST", "http://model"))
    return openai.APIStatusError(f"Error code: {status} - {body}", response=response, body=body)


class Host:
    """`windows` holds what the model was sent, as Loom messages.

    `refusal` may give the status and the message of an error to answer a window with. `usage` may
    give the input tokens to report for one. `read` is what the tool of that name does.
    """

    thinks = False
    error = staticmethod(openai_error)

    def refusal(self, window):
        return None

    def usage(self, window):
        return 0

    def receive(self, window):
        """Record a window and raise any refusal. Returns the input tokens to report."""
        self.windows.append(window)
        if refusal := self.refusal(window):
            raise self.error(refusal[0], {"error": {"message": refusal[1]}})
        return self.usage(window)

    def __init__(self):
        self.windows, self._calls, self.numbers = [], [], itertools.count(1)

    def plan(self, prompt):
        prompt = prompt.text if isinstance(prompt, User) else prompt
        if found := re.search(r"read (\d+)", prompt):
            self._calls = [("read", {"page": page}) for page in range(int(found[1]))]
        elif found := re.search(r"recall (.+)", prompt):
            self._calls = [("recall", {"query": found[1]})]

    def next_call(self):
        return (f"c{next(self.numbers)}", *self._calls.pop(0)) if self._calls else None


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
    def __init__(self, *middleware, checkpointer=None, read=read):
        super().__init__()
        self.agent = create_agent(
            ChatModel(answer=self.answer),
            [read],
            system_prompt=INSTRUCTIONS,
            middleware=middleware,
            checkpointer=checkpointer,
        )

    def record(self, messages):
        return self.receive(from_langchain(messages))

    def answer(self, messages):
        tokens = self.record(messages)
        usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        usage = {"usage_metadata": usage} if tokens else {}
        if not (call := self.next_call()):
            return lc.AIMessage("Done.", **usage)
        thought = [{"type": "thinking", "thinking": call[0], "signature": "s"}]
        calls = [dict(zip(("id", "name", "args"), call, strict=True))]
        return lc.AIMessage(thought if self.thinks else "", tool_calls=calls, **usage)

    def _input(self, prompt, history, thread):
        self.plan(prompt)
        prompt = to_langchain([prompt])[0] if isinstance(prompt, User) else ("user", prompt)
        return {"messages": [*history, prompt]}, {"configurable": {"thread_id": thread}}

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
    def __init__(self, *capabilities, read=read):
        super().__init__()
        self.agent = Agent(
            FunctionModel(self.answer),
            tools=[read],
            instructions=INSTRUCTIONS,
            capabilities=capabilities,
        )

    def record(self, messages, instructions):
        return self.receive((System(instructions), *self.as_loom(messages)))

    @staticmethod
    def error(status, body):
        return ModelHTTPError(status, "simulated", body)

    async def answer(self, messages, info):
        tokens = self.record(messages, info.instructions)
        parts = [pai.TextPart("Done.")]
        if call := self.next_call():
            thought = pai.ThinkingPart(call[0], signature="s", provider_name="anthropic")
            parts = [*[thought] * self.thinks, pai.ToolCallPart(call[1], call[2], call[0])]
        # Any usage at all stops FunctionModel from making up figures of its own.
        return pai.ModelResponse(
            parts, usage=RequestUsage(input_tokens=tokens or 0, output_tokens=1)
        )

    def _options(self, prompt, history):
        self.plan(prompt)
        return {"message_history": history, "usage_limits": UsageLimits(request_limit=None)}

    def ask(self, prompt, history=()):
        return self.agent.run_sync(prompt, **self._options(prompt, history)).all_messages()

    async def ask_async(self, prompt, history=()):
        options = self._options(prompt, history)
        if isinstance(prompt, User):
            prompt = [
                pai.BinaryContent(base64.b64decode(block.data), media_type=block.media_type)
                if isinstance(block, Image)
                else block.text
                for block in prompt.content
            ]
        return (await self.agent.run(prompt, **options)).all_messages()

    as_loom = staticmethod(from_pydantic_ai)

    @staticmethod
    def reloaded(history):
        adapter = pai.ModelMessagesTypeAdapter
        return adapter.validate_json(adapter.dump_json(history))

    @staticmethod
    def edit(history, index, text):
        history[index].parts[0].content = text


class ForgetfulModel(agents.Model):
    """Answers with the items that `answer` gives. It keeps no copies of its requests."""

    def __init__(self, answer):
        self._answer = answer

    async def get_response(self, system_instructions, input, *args, **options):
        request = SimpleNamespace(system_instructions=system_instructions, input=[*input])
        return agents.ModelResponse(self._answer(request), agents.Usage(), "resp_1")

    def stream_response(self, *args, **options):
        return ScriptedModel([ModelStep.respond(self._answer)]).stream_response(*args, **options)


class OpenAIAgents(Host):
    thinker = "claude-haiku-4-5"

    def __init__(self, input_filter=None, read=read):
        super().__init__()
        tools, retry = [agents.function_tool(read)], None
        if hasattr(input_filter, "recall_tool"):
            tools.append(input_filter.recall_tool)
            retry = agents.ModelRetrySettings(max_retries=20, policy=input_filter.retry_policy)
        self.agent = agents.Agent(
            "Auditor", instructions=INSTRUCTIONS, tools=tools, model=ForgetfulModel(self.answer)
        )
        self.config = agents.RunConfig(
            call_model_input_filter=input_filter,
            model_settings=agents.ModelSettings(retry=retry),
            tracing_disabled=True,
        )
        self.requests = []

    def record(self, request):
        self.requests.append(request.input)
        self.receive((System(request.system_instructions), *self.as_loom(request.input)))

    def answer(self, request):
        self.record(request)
        if not (call := self.next_call()):
            return [assistant_message("Done.", item_id=f"msg_{uuid4().hex}")]
        thought = ResponseReasoningItem(
            type="reasoning",
            id=f"rs_{call[0]}",
            summary=[{"type": "summary_text", "text": call[0]}],
            encrypted_content="s",
            provider_data={"model": self.thinker},
        )
        return [*[thought] * self.thinks, function_call(call[1], call[2], call_id=call[0])]

    def ask(self, prompt, history=()):
        return agents.Runner.run_sync(**self._options(prompt, history)).to_input_list()

    async def ask_async(self, prompt, history=(), **options):
        result = await agents.Runner.run(**self._options(prompt, history), **options)
        return result.to_input_list()

    def _options(self, prompt, history):
        self.plan(prompt)
        items = [*history, *to_openai_responses([User(prompt) if type(prompt) is str else prompt])]
        return {
            "starting_agent": self.agent,
            "input": items,
            "run_config": self.config,
            "max_turns": None,
        }

    as_loom = staticmethod(from_openai_responses)

    @staticmethod
    def reloaded(history):
        return json.loads(json.dumps(history))

    @staticmethod
    def edit(history, index, text):
        history[index]["content"] = text
