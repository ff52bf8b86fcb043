import json
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import anyio
import httpx2
import pytest

from loom.agent import AgentState, build_agent
from loom.errors import ConfigError, MissingExtraError
from loom.memory import Conversation
from loom.message import Assistant, Document, Image, ToolCall, ToolResult, User
from loom.testing import ScriptedModel
from loom.tool import HttpServer, McpError, StdioServer, ToolContext, mcp_tools

SCRIPT = Path(__file__).with_name("server.py")
one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def stdio(kind="shop", **options):
    return StdioServer(sys.executable, [SCRIPT, kind], **options)


async def run(tools, name, **args):
    [found] = [tool for tool in tools if tool.name == name]
    return await found.run(ToolCall("c1", name, args), ToolContext("c1"))


def assert_ended(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.fixture(params=["stdio", "http"])
def shop(request):
    if request.param == "stdio":
        yield stdio(env={"SHOP_KEY": "k-1"})
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, SCRIPT, "shop", str(port)]) as process:
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield HttpServer(f"http://127.0.0.1:{port}/mcp", headers={"x-key": "k-1"})
        process.kill()


async def test_a_session_from_listing_to_a_crash(shop):
    async with mcp_tools(shop, cache={"pid"}, approval={"fail"}, timeout=2) as tools:
        named = {tool.name: tool for tool in tools}
        assert named["add"].description == "Add two numbers."
        assert named["add"].parameters["required"] == ["a", "b"]
        assert [tool.name for tool in tools if not tool.changes_things] == ["add", "pid"]
        assert [tool.name for tool in tools if tool.cache] == ["pid"]
        assert [tool.name for tool in tools if tool.approval] == ["fail"]

        assert await run(tools, "add", a=1, b=2) == ToolResult(
            "3", "c1", metadata={"structured_content": {"result": 3}}
        )
        assert (await run(tools, "secret")).text == "k-1"
        assert (await run(tools, "numbers")).text == "1\n2"
        assert (await run(tools, "picture")).content == (
            Image(data="cG5n", media_type="image/png"),
        )
        assert len((await run(tools, "large")).text) == 2_000_000
        assert (await run(tools, "add", a="one")).is_error
        assert (await run(tools, "fail")).is_error

        late = await run(tools, "hang")
        assert late.is_error and "timed out" in late.text and "outcome unknown" in late.text
        assert (await run(tools, "add", a=2, b=2)).text == "4"

        lost = await run(tools, "crash")
        assert lost.is_error and "lost: outcome unknown" in lost.text
        assert (await run(tools, "add", a=1, b=2)).is_error
    assert (await run(tools, "add", a=1, b=2)).is_error


async def test_the_callers_error_comes_out_as_itself_and_the_server_ends():
    with pytest.raises(KeyError):
        async with mcp_tools(stdio()) as tools:
            pid = int((await run(tools, "pid")).text)
            raise KeyError
    assert_ended(pid)


async def test_cancelling_during_a_call_ends_the_server():
    with anyio.CancelScope() as scope:
        async with mcp_tools(stdio()) as tools:
            pid = int((await run(tools, "pid")).text)
            scope.deadline = anyio.current_time() + 0.05
            await run(tools, "hang")
    assert scope.cancelled_caught
    assert_ended(pid)


@one_backend
async def test_every_page_is_listed_under_names_that_providers_accept(anyio_backend):
    async with mcp_tools(stdio("paged"), stdio("paged", prefix="two_")) as tools:
        names = [tool.name for tool in tools]
        called = [json.loads((await run(tools, name)).text)["called"] for name in names]
    assert called == ["files.read", "a.b", "a_b", "n" * 100] * 2
    assert (names[0], names[2], names[4]) == ("files_read", "a_b", "two_files_read")


@one_backend
@pytest.mark.parametrize(
    ("servers", "options", "error", "message"),
    [
        ([stdio("paged"), stdio("paged")], {}, ConfigError, "named files_read.*prefix"),
        ([stdio()], {"approval": {"fial"}}, ConfigError, "approval names fial"),
        ([stdio("endless")], {}, McpError, "never ends"),
        ([StdioServer("/no/such/program")], {}, McpError, "/no/such/program"),
        ([StdioServer(sys.executable, ["-c", "pass"])], {}, McpError, "closed"),
        (
            [StdioServer(sys.executable, ["-c", "import sys; sys.stdin.read()"])],
            {"connect_timeout": 0.2},
            McpError,
            "timed out",
        ),
        ([], {}, ConfigError, "one or more"),
    ],
)
async def test_a_bad_start_names_its_cause(servers, options, error, message, anyio_backend):
    with pytest.raises(error, match=message):
        async with mcp_tools(*servers, **options):
            pass


async def test_keys_reach_no_repr_or_error():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://me:k-1@127.0.0.1:{deaf.getsockname()[1]}/k-1?key=k-1"
        with pytest.raises(McpError, match=r"127\.0\.0\.1") as refused:
            async with mcp_tools(HttpServer(url, headers={"x-key": "k-1"})):
                pass
    with pytest.raises(ConfigError) as bad_header:
        HttpServer(url, headers={"x-key": "k-1\n"})
    program = StdioServer("run", ["--key=k-1"], env={"KEY": "k-1"})
    assert "k-1" not in f"{refused.value} {bad_header.value} {program!r}"


async def test_a_missing_sdk_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "loom.tool._mcp_client", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(MissingExtraError, match="`mcp` extra"):
        async with mcp_tools(stdio()):
            pass


async def test_a_refusal_names_its_status(monkeypatch):
    refusing = httpx2.MockTransport(lambda request: httpx2.Response(401))
    monkeypatch.setattr(httpx2, "AsyncClient", partial(httpx2.AsyncClient, transport=refusing))
    with pytest.raises(McpError, match=r"HTTP 401.*key in its headers"):
        async with mcp_tools(HttpServer("http://127.0.0.1:1/mcp")):
            pass


@one_backend
async def test_a_result_loses_no_data_and_shows_nothing_meant_for_the_user(anyio_backend):
    async with mcp_tools(stdio("odd")) as tools:
        found = await run(tools, "search")
        assert found.text == 'Found 2.\n{"products":["P-17","P-42"]}'
        assert found.metadata == {"structured_content": {"products": ["P-17", "P-42"]}}
        assert tools[0].output_schema == {"type": "object", "required": ["products"]}
        assert (await run(tools, "same")).text == '{"a": 1}'

        mixed = await run(tools, "mixed")
        assert mixed.text == "Done."
        assert mixed.metadata["for_user"][0]["text"] == "Code 4711"
        assert (await run(tools, "private")).text == "[The result is meant only for the user.]"

        assert (await run(tools, "json_blob")).text == '{"a":1}'
        assert isinstance((await run(tools, "binary_blob")).content[0], Document)


@one_backend
async def test_tools_are_offered_as_providers_take_them_and_hints_are_not_trusted(anyio_backend):
    async with mcp_tools(stdio("odd"), read_only={"search"}) as tools:
        named = {tool.name: tool for tool in tools}
        assert "app_only" not in named and "_3d_render" in named
        assert [tool.name for tool in tools if tool.read_only] == ["search", "peek"]
        assert [tool.name for tool in tools if tool.repeatable] == ["search"]

        either = named["either"]
        assert "oneOf" not in either.parameters
        assert set(either.parameters["properties"]) == {"id", "slug"}
        assert named["either"].check(ToolCall("c", "either", {"id": "7"})) is None
        assert (
            "invalid"
            in named["either"].check(ToolCall("c", "either", {"id": "7", "slug": "s"})).text
        )
        assert named["dangling"].check(ToolCall("c", "dangling", {"a": 1})) is None


@one_backend
@pytest.mark.parametrize(("vouched", "says"), [((), "unknown"), ({"peek"}, "Peeked.")])
async def test_a_call_that_may_have_run_is_repeated_only_on_your_word(vouched, says, anyio_backend):
    crashed = Conversation([User("Look."), Assistant([ToolCall("c1", "peek")])])
    async with mcp_tools(stdio("odd"), read_only=vouched) as tools:
        snapshot = await build_agent(ScriptedModel(["Done."]), tools=tools).execute(
            AgentState(crashed)
        )
    assert says in snapshot.state.conversation.messages[2].text
