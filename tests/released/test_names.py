"""Every name, keyword and attribute that the first release's manual shows is still there.

In `CALLS`, `_` stands for an argument that the manual passes by position.
"""

import ast
import inspect
import pkgutil
import subprocess
import sys

import httpx
import pytest

from loom.llm import Anthropic, Gemini, Ollama, OpenAI, OpenAIChat, connect
from loom.storage import SQLite

AGENT_OPTIONS = "tools, instructions, memory, context_scope, max_iterations, max_concurrency"
MESSAGE_OPTIONS = "id, metadata, pinned"

CALLS = {
    "loom.agent": f"""
        agent_node(_, {AGENT_OPTIONS}, inherit_context_from)
        build_agent(_, {AGENT_OPTIONS}, checkpointer)
        approve(_)
        ask(_)
        deny(_, reason)
        fact_tools(_, namespace)
    """,
    "loom.codec": """
        Log.extended(_, _)
        decode(_, _)
        encode(_, _)
    """,
    "loom.graph": """
        Builder(_)
        Builder.add_conditional_edge(_, source, target, predicate)
        Builder.add_edge(_, source, target)
        Builder.add_node(_, name, node, middleware)
        Builder.add_route_edge(_, source, router, routes)
        Builder.add_sequence(_, _, _, _)
        Builder.add_subgraph(_, name, graph, enter, leave, middleware)
        Builder.build(_)
        Builder.with_checkpointer(_, checkpointer, wait)
        Builder.with_max_steps(_, _)
        Builder.with_middleware(_, _, _)
        Builder.with_name(_, name)
        Graph.execute(_, _, thread, restart)
        Graph.fork(_, _, thread)
        Graph.history(_, thread, limit, before)
        Graph.load(_, thread)
        Graph.resume(_, thread, update, at)
        Graph.stream(_, _, thread, restart)
        Graph.stream_resume(_, thread, update, at)
        Graph.to_mermaid(_)
        Interrupt(value, update)
        Location(_, _, _)
        Update(_)
        Update.inside(_, _)
        retry(attempts, when, delay, max_delay)
        runtime()
        timeout(_)
    """,
    "loom.integrations": """
        MemoryCapability(_, read_only, recall)
        MemoryMiddleware(_, read_only, recall)
        from_langchain(_)
        to_langchain(_)
    """,
    "loom.llm": """
        Anthropic.count_tokens(_, _, tools)
        Gemini.count_tokens(_, _, tools)
        Model.invoke(_, _, tools)
        OpenAI.count_tokens(_, _, tools)
        call_model(model, messages, tools)
    """,
    "loom.memory": """
        Conversation(_)
        Conversation.append(_, _, _)
        Conversation.forget(_)
        Conversation.from_json(text)
        Conversation.recall(_, query, limit)
        Conversation.remember(_, router)
        Conversation.to_json(_)
        Conversation.unpin(_, _, _)
        Ledger.add(_, _, _)
        Ledger.from_messages(_, tools)
        Ledger.get(_, _, _)
        Ledger.render(_)
        Memory(budget, summarizer, token_counter)
        Memory.fit(_, conversation, tools, instructions)
        Memory.least(_, conversation)
        Memory.measure(_, conversation)
        Summarizer(_, _)
        Summarizer.should_summarize(_, _)
        Summarizer.summarize(_, _)
        SummarizerConfig(triggers, keep, context_limit, facts, filter, prompt, token_counter)
        Summary.of(_)
        keep_fraction(_)
        keep_message_count(_)
        keep_token_count(_)
        ledger_last(memory, conversation)
        recall_page(conversation, query, page)
        trigger_summary_on_fraction(_)
        trigger_summary_on_message_count(_)
        trigger_summary_on_token_count(_)
    """,
    "loom.message": f"""
        ApproximateCounter()
        Assistant(_, {MESSAGE_OPTIONS}, usage, stop_reason)
        Audio(url, data, media_type)
        Document(url, data, media_type)
        Image(url, data, media_type)
        System(_, {MESSAGE_OPTIONS})
        Text(_)
        TiktokenCounter(_)
        ToolCall(id, name, args, malformed_args)
        ToolResult(_, call_id, {MESSAGE_OPTIONS}, is_error)
        ToolSpec(_, read_only)
        TrimConfig(strategy, include_system, start_on, end_on)
        TrimConfig(allow_partial, text_splitter, token_counter)
        User(_, {MESSAGE_OPTIONS}, note)
        allows_thinking_budget(_)
        count_tokens(messages, counter)
        from_anthropic(messages, system, after, tools)
        from_gemini(contents, system)
        from_openai(messages)
        from_openai_responses(items)
        repair(_)
        to_anthropic(history, tools)
        to_gemini(history)
        to_openai(history)
        to_openai_responses(history)
        trim_messages(_, _, _)
        validate(_)
    """,
    "loom.storage": """
        Postgres(_, create)
        SQLite(_, create)
        Store.delete(_, _, _)
        Store.get(_, _, _, type)
        Store.purge_expired(_)
        Store.put(_, _, _, _, ttl, type)
        Store.search(_, _, limit, after)
        open_database(address, create)
    """,
    "loom.stream": """
        Custom(name, value)
        emit(_)
    """,
    "loom.testing": "ScriptedModel(replies)",
    "loom.tool": """
        HttpServer(_, headers, prefix)
        StdioServer(_, _, env, cwd, prefix)
        Tool.run(_, _, _)
        ToolContext(_)
        mcp_tools(_, _, cache, approval, timeout, connect_timeout)
        tool(_, cache, read_only, approval, timeout, name, description)
    """,
    "loom.tracing": "enable_tracing()",
}

ATTRIBUTES = {
    "loom.agent": "ContextScope",
    "loom.agent:AgentState": "conversation outputs",
    "loom.codec": "Json JsonObject",
    "loom.graph": "END START Checkpointer Command Hold Node",
    "loom.graph:Location": "thread",
    "loom.graph:Pause": "id node value",
    "loom.graph:Runtime": "node parallel save state step thread",
    "loom.graph:Snapshot": "done interrupts location next state step",
    "loom.graph:Update": "apply",
    "loom.memory:Conversation": "facts messages pins window",
    "loom.memory:Summary": "facts",
    "loom.memory:TriggerContext": "context_limit messages tokens",
    "loom.message": "Message Native Opaque Thinking TokenCounter",
    "loom.message:Assistant": "content role stop_reason text tool_calls usage",
    "loom.message:Role": "USER",
    "loom.message:StopReason": "END MAX_TOKENS OTHER PAUSE REFUSAL TOOL_CALLS",
    "loom.message:TrimStrategy": "FIRST LAST",
    "loom.message:Usage": "cache_read_tokens cache_write_tokens input_tokens output_tokens",
    "loom.replay": "Prices shared_prefix",
    "loom.stream": """
        Compacted ModelFinished ModelStarted TextDelta ThinkingDelta ToolFinished ToolStarted
    """,
    "loom.tool:ToolContext": "call_id messages state thread",
}

EVENTS = {
    "CheckpointSaved": ("thread", "step", "checkpoint"),
    "Custom": ("name", "value"),
    "NodeFinished": ("node", "step"),
    "NodeStarted": ("node", "step"),
    "Paused": ("node", "value", "id"),
}

# Each error, under the class by which the manual says that it can be caught.
ERRORS = {
    "loom:LoomError": """
        agent:MaxIterationsError codec:CodecError errors:ConfigError graph:CheckpointError
        graph:GraphBuildError graph:NodeError graph:ThreadBusyError graph:ThreadExistsError
        graph:ThreadLostError graph:ThreadMovedError graph:ThreadPendingError
        graph:UpdateConflictError llm:MissingKeyError llm:ModelError memory:ConversationFormatError
        memory:SummaryError message:BudgetError message:InvalidHistoryError message:WireFormatError
        storage:FormatError storage:StorageError storage:UnavailableError tool:McpError
        tool:ToolError
    """,
    "loom.llm:ModelError": """
        llm:AuthenticationError llm:BrokenReplyError llm:InvalidRequestError llm:RateLimitError
        llm:ServerError llm:TransportError
    """,
    "loom.llm:InvalidRequestError": "llm:ContextOverflowError",
    "loom.llm:RateLimitError": "llm:QuotaError",
}

COMMANDS = {
    "replay": "--budget --cached-price --new-price --encoding --json --html --format",
    "check": "--fix --format",
    "threads list": "--json",
    "threads show": "",
    "threads delete": "--yes",
    "threads prune": "--older-than --yes --include-unfinished",
}


def assert_takes(function, call):
    """`function` accepts the arguments of `call`, which is an `ast.Call`."""
    names = [argument.id for argument in call.args]
    keywords = dict.fromkeys(name for name in names if name != "_")
    try:
        inspect.signature(function).bind(*[None] * names.count("_"), **keywords)
    except TypeError as error:
        pytest.fail(f"{ast.unparse(call)}: {error}")


def calls_in(text):
    return [ast.parse(line.strip(), mode="eval").body for line in text.strip().splitlines()]


@pytest.mark.parametrize("module", CALLS)
def test_each_call_takes_its_arguments(module):
    for call in calls_in(CALLS[module]):
        assert_takes(pkgutil.resolve_name(f"{module}:{ast.unparse(call.func)}"), call)


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_each_attribute_is_there(owner):
    found = pkgutil.resolve_name(owner)
    declared = getattr(found, "__annotations__", {}) if isinstance(found, type) else {}
    names = ATTRIBUTES[owner].split()
    assert [name for name in names if not hasattr(found, name) and name not in declared] == []


@pytest.mark.parametrize("event", EVENTS)
def test_each_event_matches_by_position(event):
    fields = pkgutil.resolve_name(f"loom.graph:{event}").__match_args__
    assert fields[: len(EVENTS[event])] == EVENTS[event]


@pytest.mark.parametrize("base", ERRORS)
def test_each_error_is_caught_by_its_base(base):
    for name in ERRORS[base].split():
        assert issubclass(pkgutil.resolve_name(f"loom.{name}"), pkgutil.resolve_name(base)), name


@pytest.mark.parametrize(
    ("prefix", "client_class", "own_options"),
    [
        ("anthropic", Anthropic, {"stop": ["END"], "cache": "1h"}),
        ("gemini", Gemini, {"stop": ["END"]}),
        ("ollama", Ollama, {"stop": ["END"]}),
        ("openai", OpenAI, {}),
        ("openai-chat", OpenAIChat, {"stop": ["END"]}),
    ],
)
async def test_each_client_takes_its_options(prefix, client_class, own_options):
    async with httpx.AsyncClient(transport=httpx.MockTransport(pytest.fail)) as client:
        options = {
            "api_key": "key",
            "base_url": "https://models.example.com",
            "client": client,
            "max_tokens": 2000,
            "temperature": 1,
            "top_p": 1,
            "thinking": "low",
            "extra": {"seed": 1},
            "headers": {"x-team": "a"},
            "stream": False,
            "timeout": 30,
            "max_retries": 0,
            **own_options,
        }
        assert type(client_class("small", **options)) is client_class
        assert type(connect(f"{prefix}:small", **options)) is client_class


def test_a_database_has_its_upkeep_methods_and_cache_limits(tmp_path):
    checkpointer = SQLite(tmp_path / "app.db").checkpointer
    upkeep = """
        delete_thread(_)
        list_threads(limit)
        prune(older_than, include_unfinished)
        prune_checkpoints(_, keep)
        read_state(thread)
    """
    for call in calls_in(upkeep):
        assert_takes(getattr(checkpointer, call.func.id), call)
    assert checkpointer.cache.max_threads > 0 and checkpointer.cache.max_bytes > 0


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_options(command):
    arguments = [sys.executable, "-m", "loom", *command.split(), "--help"]
    usage = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert [option for option in COMMANDS[command].split() if option not in usage] == []
