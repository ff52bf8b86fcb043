import asyncio
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core import messages as lc
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    Tool,
    ToolReturn,
)
from pydantic_ai import messages as pai
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as AnyModel

from loom.integrations import MemoryCapability, MemoryFilter, MemoryMiddleware
from loom.memory import Memory, Summarizer, SummarizerConfig, trigger_summary_on_token_count
from loom.message import (
    ApproximateCounter,
    Assistant,
    BudgetError,
    Thinking,
    count_tokens,
)
from loom.testing import SimulatedEmbedder
from tests.integrations.hosts import (
    INSTRUCTIONS,
    ChatModel,
    LangChain,
    OpenAIAgents,
    PydanticAI,
    read,
)
from tests.integrations.windows import BUDGET, TASK, assert_promises, cuts, texts


@pytest.fixture(params=["langchain", "pydantic-ai", "openai-agents"])
def make(request):
    def build(budget=BUDGET, summarizer=None):
        memory = Memory(budget, summarizer=summarizer)
        if request.param == "langchain":
            return LangChain(MemoryMiddleware(memory))
        if request.param == "pydantic-ai":
            return PydanticAI(MemoryCapability(memory))
        return OpenAIAgents(MemoryFilter(memory))

    return build


async def test_fifty_rounds_keep_the_task_and_the_stored_history(make):
    host = make()
    history = host.as_loom(await host.ask_async(TASK))
    assert len(host.windows) == 51 and 0 < cuts(host.windows) <= 17
    assert_promises(host.windows, TASK)
    assert len(history) == 102
    assert texts(history[2::2]) == [read(page) for page in range(50)]
    assert "PG-0030" in "".join(texts(host.windows[-1]))


def test_langchains_own_summarizer_loses_that_task():
    summarizer = ChatModel(answer=lambda messages: lc.AIMessage(messages[-1].text))
    host = LangChain(SummarizationMiddleware(summarizer, trigger=("tokens", 16_000)))
    host.ask(TASK)
    assert "ACC-7731" not in "".join(texts(host.windows[-1]))


class Summaries:
    def __init__(self):
        self.loops = []

    async def invoke(self, messages, *, tools=()):
        self.loops.append(asyncio.get_running_loop())
        await anyio.sleep(0.001)
        return Assistant("Nothing was amiss.")


@pytest.mark.parametrize("summarizing", [False, True])
def test_the_sync_entry_point_works(make, summarizing):
    model = Summaries()
    config = SummarizerConfig(triggers=[trigger_summary_on_token_count(3500)])
    host = make(summarizer=Summarizer(model, config) if summarizing else None)
    with asyncio.Runner():  # run_sync leaves the thread's loop open; this closes it.
        host.ask(TASK)
    assert_promises(host.windows, TASK)
    assert ("Nothing was amiss." in "".join(texts(host.windows[-1]))) is summarizing
    assert len(set(model.loops)) == summarizing


async def test_langchains_invoke_works_inside_a_running_loop():
    host = LangChain(MemoryMiddleware(Memory(BUDGET)))
    host.ask("read 9")
    assert_promises(host.windows, "read 9")


async def test_the_compaction_lasts_between_turns(make):
    host = make()
    history = await host.ask_async("read 12")
    for turn in range(3):
        history = await host.ask_async(f"Thanks, {turn}.", host.reloaded(history))
    assert cuts(host.windows[:13]) > 0 == cuts(host.windows[12:])


async def test_pydantic_ai_keeps_one_compaction_a_run_for_other_processes():
    first, second = (PydanticAI(MemoryCapability(Memory(BUDGET))) for _ in range(2))
    history = await first.ask_async("read 30")
    assert sum("loom_memory" in (message.metadata or {}) for message in history) == 1
    await second.ask_async("Thanks.", first.reloaded(history))
    assert cuts([first.windows[-1], *second.windows]) == 0


async def test_pydantic_ai_keeps_the_compaction_when_it_merges_requests():
    """A run with structured output ends on a request, which the next prompt is merged into."""
    history, sent = await PydanticAI().ask_async("read 12"), []

    def answer(messages, info):
        sent.append(PydanticAI.as_loom(messages))
        return pai.ModelResponse([pai.ToolCallPart("final_result", {"response": 1})])

    history.append(pai.ModelRequest([pai.UserPromptPart("One more thing.")]))
    for turn in range(4):
        capability = MemoryCapability(Memory(BUDGET))
        agent = Agent(FunctionModel(answer), output_type=int, capabilities=[capability])
        result = await agent.run(f"Count, {turn}.", message_history=PydanticAI.reloaded(history))
        history = result.all_messages()
    assert cuts(sent) == 0
    assert sum("loom_memory" in (message.metadata or {}) for message in history) == 1


def test_langchain_workers_share_the_compaction_through_the_checkpointer():
    saver = InMemorySaver()
    workers = [LangChain(MemoryMiddleware(Memory(BUDGET)), checkpointer=saver) for _ in range(2)]
    for turn in range(4):
        worker, other = workers[turn % 2], workers[1 - turn % 2]
        worker.windows.clear()
        history = worker.ask("read 12")
        other.ask("Thanks.")
        assert cuts([worker.windows[-1], other.windows[-1]]) == 0
    assert len(history) == 4 * 26 + 3 * 2


@pytest.mark.parametrize(
    "damage", [{"version": 99}, {"view": 7}, {"view": {"layout": {"cut": 999}}}]
)
async def test_a_damaged_record_is_redone(damage, caplog):
    first, second = (PydanticAI(MemoryCapability(Memory(BUDGET))) for _ in range(2))
    history = await first.ask_async("read 12")
    next(m for m in history if m.metadata).metadata["loom_memory"].update(damage)
    await second.ask_async("Thanks.", history)
    assert_promises(second.windows, "Thanks.")
    assert "will be redone" in caplog.text


@pytest.mark.parametrize("in_place", [True, False])
async def test_what_was_edited_out_does_not_linger(make, in_place):
    host = make()
    history = await host.ask_async("My PIN is PIN-4471.")
    history = await host.ask_async("read 12", history)
    assert "PIN-4471" in "".join(texts(host.windows[-1]))
    history = history if in_place else host.reloaded(history)
    host.edit(history, 0, "My PIN is hidden.")
    await host.ask_async("Thanks.", history)
    assert "PIN-4471" not in "".join(texts(host.windows[-1]))
    assert_promises(host.windows[-1:], "Thanks.")


async def test_going_back_shows_nothing_of_the_abandoned_branch(make):
    host = make()
    start = await host.ask_async("read 12")
    end_of_start = host.windows[-1]
    await host.ask_async("read 12", await host.ask_async("Order ORD-9 too.", start))
    await host.ask_async("Thanks.", start)
    assert cuts([end_of_start, host.windows[-1]]) == 0
    assert "ORD-9" not in "".join(texts(host.windows[-1]))


async def test_threads_that_look_alike_stay_apart(make):
    host = make()
    shared = await host.ask_async("Hello.")
    ann = await host.ask_async("read 12", await host.ask_async("I am ANN-1.", shared))
    bob = await host.ask_async("read 12", await host.ask_async("I am BOB-2.", shared))
    for history, own, other in ((ann, "ANN-1", "BOB-2"), (bob, "BOB-2", "ANN-1")):
        await host.ask_async("recall I am", history)
        sent = "".join(texts(host.windows[-1]))
        assert own in sent and other not in sent


def test_one_middleware_serves_many_os_threads():
    middleware = MemoryMiddleware(Memory(BUDGET))
    hosts = {f"USER-{n}, read 12": LangChain(middleware) for n in range(4)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda task: hosts[task].ask(task), hosts))
    for task, host in hosts.items():
        assert_promises(host.windows, task)


async def test_the_model_can_recall_what_has_left(make):
    host = make()
    history = await host.ask_async("read 12")
    assert read(0) not in texts(host.windows[-1])
    await host.ask_async("recall m2", history)
    assert read(0) in host.windows[-1][-1].text


async def test_a_result_too_large_is_clipped_only_in_the_window(make):
    host = make(budget=600)
    history = await host.ask_async("read 2")
    assert_promises(host.windows, "read 2", budget=600)
    assert "clipped" in host.windows[-1][-1].text
    assert host.as_loom(history)[-2].text == read(1)


async def test_a_request_too_large_raises(make):
    with pytest.raises(BudgetError, match="request"):
        await make().ask_async("word " * 9000)


async def test_claudes_thinking_is_sent_only_after_the_prefix_it_was_written_on(make):
    host = make()
    host.thinks = True
    await host.ask_async("read 20")
    sent = 0
    for window in host.windows:
        for place, message in enumerate(window):
            for block in message.content:
                if isinstance(block, Thinking):
                    sent += 1
                    assert texts(window[:place]) == texts(host.windows[int(block.text[1:]) - 1])
    assert sent and cuts(host.windows)


async def test_a_window_that_fits_is_pydantic_ais_own_history():
    seen = []
    for capabilities in ([], [MemoryCapability(Memory(50_000), recall=False)]):

        def answer(messages, info):
            parts = [part for message in messages for part in message.parts]
            seen.append([(part.part_kind, getattr(part, "content", None)) for part in parts])
            calls = [pai.ToolCallPart("read", "{", "a"), pai.ToolCallPart("read", {"page": 1}, "b")]
            return pai.ModelResponse(calls if len(messages) == 1 else [pai.TextPart("Done.")])

        agent = Agent(
            FunctionModel(answer), tools=[read], system_prompt="Hi.", capabilities=capabilities
        )
        await agent.run(["Look.", BinaryContent(b"png", media_type="image/png")])
    assert seen[:2] == seen[2:]


async def test_pydantic_ai_streams_and_keeps_its_records_of_changed_tools():
    host = PydanticAI(MemoryCapability(Memory(BUDGET)))
    history = await PydanticAI().ask_async("read 12")
    change = pai.ToolAvailabilityDeltaPart(tools_added=["read"])
    history[2].parts = [*history[2].parts, change]
    sent = []

    class Watch(AbstractCapability):
        async def prepare_model_request(self, ctx, request_context):
            sent.extend(part for message in request_context.messages for part in message.parts)
            return request_context

    options = {"model": AnyModel(call_tools=[]), "capabilities": [Watch()]}
    async with host.agent.run_stream("Thanks.", message_history=history, **options) as result:
        await result.get_output()
        assert b"loom_memory" in result.new_messages_json()
    assert change in sent and len(sent) < 15
    assert result.all_messages_json().count(b"loom_memory") == 1


def look(page: int) -> ToolReturn:
    return ToolReturn("Attached.", content=read(page))


async def test_what_a_tool_attaches_is_not_the_request():
    host = PydanticAI(MemoryCapability(Memory(BUDGET)))
    with host.agent.override(tools=[Tool(look, name="read")]):
        history = await host.ask_async(TASK)
    assert_promises(host.windows, TASK)
    assert texts(host.windows[-1])[-1] == read(49) and len(host.as_loom(history)) == 152


@pytest.mark.parametrize("second", [None, "Now the other account."])
async def test_the_request_outlasts_approvals_in_other_processes(second):
    host, history, answers = PydanticAI(), [], None
    host.plan("read 12")
    for turn in range(13):
        agent = Agent(
            FunctionModel(host.answer),
            instructions=INSTRUCTIONS,
            tools=[Tool(look, name="read", requires_approval=True)],
            output_type=[str, DeferredToolRequests],
            capabilities=[MemoryCapability(Memory(BUDGET))],
        )
        prompt = {0: TASK, 2: second}.get(turn)
        ran = await agent.run(prompt, message_history=history, deferred_tool_results=answers)
        history = host.reloaded(ran.all_messages())
        answers = DeferredToolResults(approvals={f"c{turn + 1}": True})
    assert_promises(host.windows[2:], second or TASK)
    assert cuts(host.windows)


async def test_what_the_user_enqueues_while_a_tool_runs_is_the_request():
    async def steered(ctx: RunContext, page: int) -> ToolReturn:
        if page == 1:
            ctx.enqueue("Skip the appendix.")
            await anyio.sleep(0.02)
        return look(page)

    host = PydanticAI(MemoryCapability(Memory(BUDGET)))
    with host.agent.override(tools=[Tool(steered, name="read")]):
        await host.ask_async("read 20")
    assert_promises(host.windows[2:], "Skip the appendix.")


BUDGETED = {"type": "enabled", "budget_tokens": 1024}


def assert_budget_only_where_allowed(windows, budgets):
    allowed = [
        all(type(m.content[0]) is Thinking for m in window if type(m) is Assistant)
        for window in windows[:-1]
    ]
    assert budgets == [*allowed, True] and False in allowed


@pytest.mark.parametrize("setting", [{"anthropic_thinking": BUDGETED}, {"thinking": "low"}])
async def test_pydantic_ai_pauses_a_thinking_budget_that_claude_would_reject(setting):
    host, budgets = PydanticAI(MemoryCapability(Memory(BUDGET))), []
    host.thinks = True

    class Watch(AbstractCapability):
        async def prepare_model_request(self, ctx, request):
            budgets.append(setting.items() <= {**setting, **(request.model_settings or {})}.items())
            return request

    model = FunctionModel(host.answer, model_name="claude-haiku-4-5", settings=setting)
    history = []
    for prompt in ("read 20", "Thanks."):
        options = host._options(prompt, history)
        ran = await host.agent.run(prompt, model=model, capabilities=[Watch()], **options)
        history = ran.all_messages()
    assert_budget_only_where_allowed(host.windows, budgets)


@pytest.mark.parametrize("nested", [False, True])
def test_langchain_pauses_a_thinking_budget_that_claude_would_reject(nested):
    host, budgets = LangChain(), []
    host.thinks = True

    class Claude(ChatModel):
        thinking: dict

        def _generate(self, messages, **options):
            budgets.append(self.thinking.get("inner", self.thinking) == BUDGETED)
            return super()._generate(messages)

    model = Claude(answer=host.answer, thinking={"inner": BUDGETED} if nested else BUDGETED)
    host.agent = create_agent(model, [read], middleware=[MemoryMiddleware(Memory(BUDGET))])
    host.ask("Thanks.", host.ask("read 20"))
    assert_budget_only_where_allowed(host.windows, budgets)


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [
        ("langchain", "from_langchain", "langchain"),
        ("pydantic_ai", "MemoryCapability", "pydantic-ai"),
        ("agents", "MemoryFilter", "openai-agents"),
    ],
)
def test_a_missing_extra_is_named(module, name, extra):
    code = f"import sys; sys.modules[{module!r}] = None; from loom.integrations import {name}"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"needs Loom's `{extra}` extra" in ran.stderr


OVERFLOW = (400, "prompt is too long")


def long_chat():
    return [m for n in range(10) for m in (f"Part {n}. " + "Some words. " * 90, "Noted.")]


def test_langchains_invoke_retries_an_overflow():
    host = LangChain(MemoryMiddleware(Memory(BUDGET)))
    host.refusal = lambda window: len("".join(texts(window))) > 9000 and OVERFLOW
    history = host.ask("Now?", [*zip(itertools.cycle(["user", "ai"]), long_chat(), strict=False)])
    host.ask("And now?", history)
    assert [bool(host.refusal(window)) for window in host.windows] == [True, False, False]


def test_langchains_invoke_can_recall():
    host = LangChain(MemoryMiddleware(Memory(BUDGET)))
    host.ask("recall m2", host.ask("read 12"))
    assert read(0) in host.windows[-1][-1].text


async def test_pydantic_ai_retries_a_streamed_overflow_and_stores_what_worked():
    history, sizes = [], []
    for words, reply in zip(*[iter(long_chat())] * 2, strict=True):
        history.append(pai.ModelRequest([pai.UserPromptPart(words)]))
        history.append(pai.ModelResponse([pai.TextPart(reply)]))

    async def stream(messages, info):
        assert info.instructions == INSTRUCTIONS
        sizes.append(len("".join(texts(PydanticAI.as_loom(messages)))))
        if sizes[-1] > 9000:
            raise PydanticAI.error(OVERFLOW[0], {"error": {"message": OVERFLOW[1]}})
        yield "Now."

    for prompt in ("Now?", "And now?"):
        agent = PydanticAI(MemoryCapability(Memory(BUDGET))).agent
        model = FunctionModel(stream_function=stream)
        async with agent.run_stream(prompt, message_history=history, model=model) as result:
            assert await result.get_output() == "Now."
            history = PydanticAI.reloaded(result.all_messages())
    assert [size > 9000 for size in sizes] == [True, False, False]


@pytest.mark.parametrize("words", [300, 9000])
def test_langchains_reasoning_content_counts_towards_the_budget(words):
    sent, host = [], LangChain()

    def answer(messages):
        sent.append([m.additional_kwargs.get("reasoning_content", "") for m in messages])
        reply = host.answer(messages)
        reply.additional_kwargs["reasoning_content"] = "word " * words
        return reply

    middleware = [MemoryMiddleware(Memory(BUDGET))]
    host.agent = create_agent(ChatModel(answer=answer), [read], middleware=middleware)
    history = host.ask("read 12")
    assert count_tokens(host.as_loom(history)[1:2], ApproximateCounter()) >= words
    assert all(count_tokens(window, ApproximateCounter()) <= BUDGET for window in host.windows)
    assert any(sent[-1]) == (words < BUDGET)
    assert history[1].additional_kwargs == {"reasoning_content": "word " * words}


async def test_pydantic_ai_keeps_vectors_when_it_merges_requests():
    embedder, history = SimulatedEmbedder([]), []

    def answer(messages, info):
        return pai.ModelResponse([pai.ToolCallPart("final_result", {"response": 1})])

    for words in long_chat()[::2]:
        capability = MemoryCapability(Memory(1500, embedder=embedder))
        agent = Agent(FunctionModel(answer), output_type=int, capabilities=[capability])
        result = await agent.run(words, message_history=PydanticAI.reloaded(history))
        history = result.all_messages()
    assert len(embedder.texts) == len(set(embedder.texts)) > 5


async def test_a_damaged_vector_is_redone(caplog):
    embedder = SimulatedEmbedder([])
    hosts = [PydanticAI(MemoryCapability(Memory(BUDGET, embedder=embedder))) for _ in range(2)]
    history = await hosts[0].ask_async("read 12")
    next(m for m in history if "loom_vectors" in (m.metadata or {})).metadata["loom_vectors"][0] = (
        "{"
    )
    await hosts[1].ask_async("Where was PG-0001?", history)
    assert "will be redone" in caplog.text
    assert len(embedder.texts) == len(set(embedder.texts)) + 1
