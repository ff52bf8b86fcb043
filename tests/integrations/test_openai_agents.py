"""What is particular to the OpenAI Agents SDK. Its tracing is off: see `hosts`."""

import dataclasses
import json

import agents
import anyio
import httpx2
import openai
import pytest
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServer
from agents.testing import assistant_message, function_call
from mcp.types import Tool as McpTool
from pydantic import BaseModel, Field

from loom.errors import ConfigError
from loom.integrations import MemoryFilter
from loom.integrations._openai_agents_items import group_items, read_entry
from loom.memory import BudgetError, Memory
from loom.wire.openai_responses import from_openai_responses
from tests.integrations.hosts import INSTRUCTIONS, ForgetfulModel, OpenAIAgents, read
from tests.integrations.windows import BUDGET, assert_promises, cuts, texts


@pytest.fixture
def session(tmp_path):
    session = agents.SQLiteSession("t", tmp_path / "session.db")
    yield session
    session.close()


async def run(host, prompt, *, streamed=False, **options):
    host.plan(prompt)
    options = {"run_config": host.config, "max_turns": None, **options}
    if not streamed:
        return await agents.Runner.run(host.agent, prompt, **options)
    result = agents.Runner.run_streamed(host.agent, prompt, **options)
    assert [event async for event in result.stream_events()]
    return result


@pytest.mark.parametrize("streamed", [False, True])
async def test_200_rounds_fit_with_their_reasoning_and_the_session_stays_whole(session, streamed):
    host = OpenAIAgents(MemoryFilter(Memory(BUDGET), read_only=["read"]))
    host.thinks, host.thinker = True, "gpt-5"
    task = "For account ACC-7731, read 200 pages."
    await run(host, task, streamed=streamed, session=session)
    assert len(host.windows) == 201 and 0 < cuts(host.windows) < 70
    assert_promises(host.windows, task)
    for request in host.requests:
        calls = [item["call_id"] for item in request if item.get("type") == "function_call"]
        reasoning = [item["id"] for item in request if item.get("type") == "reasoning"]
        assert reasoning == [f"rs_{call}" for call in calls]

    items = await session.get_items()
    assert len(items) == 602
    assert [item["output"] for item in items[3::3]] == [read(page) for page in range(200)]
    await run(host, "recall m2", streamed=streamed, session=session)
    assert read(0) in host.windows[-1][-1].text


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agent_that_is_handed_to_keeps_the_task_and_can_recall(session, streamed):
    host = OpenAIAgents(MemoryFilter(Memory(BUDGET)))
    host.agent.handoffs = [host.agent.clone(name="Second", instructions="You check audits.")]
    reads = [("read", {"page": page}) for page in range(30)]
    host._calls = [
        *reads[:15],
        ("transfer_to_second", {}),
        *reads[15:],
        ("recall", {"query": "m2"}),
    ]
    result = await run(host, "Audit ACC-7731.", streamed=streamed, session=session)
    assert result.last_agent.name == "Second"
    assert_promises(host.windows[:16], "Audit ACC-7731.")
    for window in host.windows[16:]:
        assert window[0].text == "You check audits."
        assert_promises([(host.windows[0][0], *window[1:])], "Audit ACC-7731.")
    assert read(0) in host.windows[-1][-1].text
    assert len(await session.get_items()) == 66


async def test_a_window_that_fits_is_the_sdks_own_input():
    plain, filtered = OpenAIAgents(), OpenAIAgents(MemoryFilter(Memory(50_000)))
    for host in (plain, filtered):
        host.thinks = True
        await host.ask_async("read 3")
    assert plain.requests == filtered.requests


async def test_concurrent_runs_recall_only_their_own_history():
    adapter = MemoryFilter(Memory(BUDGET))
    hosts = {name: OpenAIAgents(adapter) for name in ("ANN-1", "BOB-2")}
    async with anyio.create_task_group() as group:
        for name, host in hosts.items():
            history = [{"role": "user", "content": f"I am {name}."}]
            group.start_soon(host.ask_async, "recall m0", history)
    for name, host in hosts.items():
        assert host.windows[-1][-1].text == f"[m0 user]\n> I am {name}."


async def test_recall_in_a_run_without_the_filter_shows_nothing_of_an_earlier_run():
    host = OpenAIAgents(MemoryFilter(Memory(BUDGET)))
    await host.ask_async("My PIN is PIN-4471.")
    host.config = agents.RunConfig(tracing_disabled=True)
    await host.ask_async("recall m0")
    assert "could not be read" in host.windows[-1][-1].text


async def test_an_agent_used_as_a_tool_does_not_replace_its_callers_history():
    host = OpenAIAgents(MemoryFilter(Memory(BUDGET)))
    helper = agents.Agent("Helper", model=ForgetfulModel(lambda _: [assistant_message("Hm.")]))
    host.agent.tools.append(helper.as_tool("help", "Ask for help."))
    host._calls = [("help", {"input": "Any idea?"}), ("recall", {"query": "m0"})]
    await run(host, "Audit ACC-7731.")
    assert host.windows[-1][-1].text == "[m0 user]\n> Audit ACC-7731."


async def test_clipped_arguments_keep_their_calls_id():
    long_id, requests = "c" * 90, []

    def answer(request):
        requests.append(request.input)
        if len(requests) > 1:
            return [assistant_message("Done.")]
        return [function_call("save", {"text": "Some words. " * 3000}, call_id=long_id)]

    def save(text: str) -> str:
        return "Saved."

    agent = agents.Agent("A", model=ForgetfulModel(answer), tools=[agents.function_tool(save)])
    config = agents.RunConfig(call_model_input_filter=MemoryFilter(Memory(1000)))
    await agents.Runner.run(agent, "Save it.", run_config=config)
    call, result = requests[-1][-2:]
    assert call["call_id"] == result["call_id"] == long_id and len(call["arguments"]) < 4000


WORDY = "word " * 2000


class Verdict(BaseModel):
    reason: str = Field(description=WORDY)


class WordyServer(MCPServer):
    name = "wordy"
    connect = cleanup = call_tool = list_prompts = get_prompt = None

    async def list_tools(self, run_context=None, agent=None):
        return [McpTool(name="look", description=WORDY, inputSchema={"type": "object"})]


@pytest.mark.parametrize(
    "options",
    [
        {"instructions": WORDY},
        {"tools": [agents.function_tool(read, description_override=WORDY)]},
        {"handoffs": [agents.Agent("Other", handoff_description=WORDY)]},
        {"output_type": Verdict},
        {"mcp_servers": [WordyServer()]},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_all_that_the_agent_adds_to_a_request_counts(options):
    host = OpenAIAgents(MemoryFilter(Memory(1000)))
    host.agent = host.agent.clone(**options)
    with pytest.raises(BudgetError):
        await host.ask_async("Hello.")


async def test_a_history_on_the_server_is_refused():
    host = OpenAIAgents(MemoryFilter(Memory(BUDGET)))
    with pytest.raises(ConfigError, match="previous_response_id"):
        await run(host, "read 2", previous_response_id="resp_1")


def test_a_store_needs_a_namespace():
    with pytest.raises(ConfigError, match="together"):
        MemoryFilter(Memory(BUDGET), namespace=lambda context: ("threads", context))


def test_items_are_grouped_as_the_wire_format_reads_them():
    shell = [
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "shell_call", "id": "sh_1", "call_id": "s1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "s1", "output": []},
    ]
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Look around."},
        *shell,
        *shell[1:],
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "custom_tool_call", "call_id": "c1", "name": "sql", "input": "SELECT 1"},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "1"},
        {"role": "assistant", "content": "One."},
    ]
    assert [*map(len, group_items(items))] == [1, 1, 3, 2, 2, 1, 1]
    read_alone = [read_entry(entry, "0") for entry in group_items(items)]
    assert texts(read_alone) == texts(from_openai_responses(items))


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_overflow_from_the_sdks_own_client_is_retried(session, streamed):
    sizes = []

    def serve(request):
        sizes.append(len(request.content))
        if sizes[-1] > 9000:
            error = {"message": "Your input is too long.", "code": "context_length_exceeded"}
            return httpx2.Response(400, json={"error": error})
        output = [assistant_message("Now.", item_id=f"msg_{len(sizes)}").model_dump()]
        response = {"id": "resp_1", "object": "response", "status": "completed", "output": output}
        if not streamed:
            return httpx2.Response(200, json=response)
        event = json.dumps({"type": "response.completed", "response": response})
        headers = {"content-type": "text/event-stream"}
        return httpx2.Response(200, text=f"data: {event}\n\n", headers=headers)

    for turn in range(10):
        words = {"role": "user", "content": f"Part {turn}. " + "Some words. " * 90}
        await session.add_items([words, {"role": "assistant", "content": "Noted."}])
    host = OpenAIAgents(MemoryFilter(Memory(BUDGET)))
    transport = httpx2.AsyncClient(transport=httpx2.MockTransport(serve))
    async with openai.AsyncOpenAI(
        api_key="none", base_url="http://model/v1", http_client=transport
    ) as client:
        model = agents.OpenAIResponsesModel("gpt-4o", client)
        host.agent = agents.Agent("Auditor", instructions=INSTRUCTIONS, model=model)
        for prompt in ("Now?", "And now?"):
            result = await run(host, prompt, streamed=streamed, session=session)
            assert result.final_output == "Now."
    assert [size > 9000 for size in sizes] == [True, False, False]
    assert len(await session.get_items()) == 24


async def test_a_session_limit_may_cut_between_a_call_and_its_result(session):
    host = OpenAIAgents(MemoryFilter(Memory(BUDGET)))
    await run(host, "read 3", session=session)
    await host.ask_async("Thanks.", (await session.get_items())[-4:])
    assert_promises(host.windows[-1:], "Thanks.")


@pytest.mark.parametrize(
    "change", [{"nest_handoff_history": True}, {"handoff_input_filter": remove_all_tools}]
)
async def test_recall_works_after_a_handoff_that_rewrites_the_history(change):
    host = OpenAIAgents(MemoryFilter(Memory(BUDGET)))
    host.config = dataclasses.replace(host.config, **change)
    host.agent.handoffs = [host.agent.clone(name="Second")]
    host._calls = [("read", {"page": 1}), ("transfer_to_second", {}), ("recall", {"query": "m0"})]
    await run(host, "Audit ACC-7731.")
    assert "Audit ACC-7731." in host.windows[-1][-1].text


async def test_a_run_goes_on_after_an_approval_in_another_process():
    first, second = (OpenAIAgents(MemoryFilter(Memory(BUDGET))) for _ in range(2))
    for host in (first, second):
        host.agent.tools.append(
            agents.function_tool(read, name_override="pay", needs_approval=True)
        )
    first._calls = [*[("read", {"page": page}) for page in range(12)], ("pay", {"page": 99})]
    stored = (await run(first, "Audit ACC-7731.")).to_state().to_json()
    state = await agents.RunState.from_json(second.agent, stored)
    state.approve(state.get_interruptions()[0])
    second.numbers, second._calls = first.numbers, [("recall", {"query": "m2"})]
    await agents.Runner.run(second.agent, state, run_config=second.config)
    assert_promises(second.windows, "Audit ACC-7731.")
    assert read(0) in second.windows[-1][-1].text
