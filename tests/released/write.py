"""Writes the fixtures in `data`. It must run on the first release, never on today's code:

    git worktree add ../first-release e34c4af
    PYTHONPATH=../first-release python -P tests/released/write.py

The fixtures stand for what users have stored. If a test of them fails, fix Loom.
"""

import gzip
import json
import logging
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import anyio
from attrs import evolve

import loom
from loom.agent import ask
from loom.graph import NodeError, Update
from loom.memory import Conversation
from loom.message import Assistant, System, ToolCall, ToolResult, User
from loom.storage import SQLite

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent.parent))  # After `loom` has been imported from the release.
from tests.released import hosts, programs  # noqa: E402

PIN = User(programs.PIN, pinned=True)
REQUEST = "This is account GR-5150. Check my trays."


def save(name, data):
    (HERE / "data" / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def save_json(name, data):
    save(f"{name}.json", json.dumps(data, indent=1).encode())


def described(conversation):
    """What the release itself says that the conversation holds."""
    layout, log = conversation.view.layout, conversation.messages
    return {
        "log": to_plain(log),
        "numbers": [layout.number(place) for place in range(len(log))],
        "facts": dict(conversation.facts),
        "pins": [message.text for message in conversation.pins],
        "summary": layout.summary and programs.SUMMARY,
        "forgotten_digest": layout.shown if layout.forgotten else None,
    }


def to_plain(messages):
    return [[message.role, message.text] for message in messages]


async def grown(conversation, memory, numbers):
    for number in numbers:
        conversation = await memory.fit(conversation.append(*programs.exchange(number)))
    return conversation


async def conversations():
    opening = Conversation([System(programs.INSTRUCTIONS), PIN, User(REQUEST)])
    memory = programs.memory()
    made = {"plain": await grown(opening, memory, range(3))}

    lifted = User("Use clay pots this week.", pinned=True)
    slow = Assistant([ToolCall("slow", "soil_test", {})])
    busy = opening.append(lifted, slow, User("Skip the soil test.")).remember(**programs.FACTS)
    busy = await grown(busy.unpin(lifted), memory, range(40))
    huge = ToolResult("\n".join(map(programs.paragraph, range(400))), "c99")
    busy = await memory.fit(busy.append(programs.tray_call(99), huge))
    late = ToolResult("The soil has pH 6.4.", "slow")
    made["compacted"] = busy = await memory.fit(busy.append(Assistant("One moment."), late))
    assert huge not in busy.window and any("pH 6.4" in m.text for m in busy.window)
    made["forgotten"] = busy.forget()

    up = True
    memory = programs.memory(programs.summarizing_model(works=lambda: up))
    made["summarized"] = summarized = await grown(opening, memory, range(30))
    made["summarized-forgotten"] = summarized.forget()
    twice = await grown(summarized.forget(), memory, range(30, 50))
    made["forgotten-twice"] = await grown(twice.forget(), memory, range(50, 52))
    up = False
    made["backlog"] = backlog = await grown(summarized, memory, range(30, 60))
    assert 0 < backlog.view.layout.summarized < backlog.view.layout.cut
    return made


async def agent_threads(db):
    """Returns each thread's conversation."""
    ship = Assistant([ToolCall("s1", "ship", {"tray": "TR-4007"})])
    start = Update(lambda s: evolve(s, conversation=Conversation([PIN]).remember(**programs.FACTS)))
    forget = Update(lambda s: evolve(s, conversation=s.conversation.forget()))
    made = {}
    for name in ("plain", "compacted", "summarized", "backlog", "forgotten"):
        numbers = [*range(2)] if name == "plain" else [*range(40)]
        replies = [*map(programs.tray_call, numbers), "All is well.", ship]
        desk = programs.Desk(db, replies)
        if name in ("summarized", "backlog"):
            model = programs.summarizing_model(
                works=lambda name=name: name == "summarized" or len(desk.checked) < 20  # noqa: B023
            )
            desk = programs.Desk(db, replies, model)
        thread = f"agent-{name}"
        await desk.agent.execute(
            Update(lambda s: ask(REQUEST).apply(start.apply(s))), thread=thread
        )
        request = ask("Ship tray TR-4007.")
        if name == "forgotten":
            request = Update(lambda s, request=request: request.apply(forget.apply(s)))
        paused = await desk.agent.execute(request, thread=thread)
        assert paused.interrupts
        made[name] = paused.state.conversation
    layout = made["backlog"].view.layout
    assert 0 < layout.summarized < layout.cut
    return made


async def database(path):
    async with SQLite(path) as db:
        graphs, start = programs.Graphs(db, broken=True), programs.Order(notes=("start",))
        for name in ("parallel", "subgraph", "long_text", "failed", "failed_branch"):
            with suppress(NodeError):
                await getattr(graphs, name)().execute(start, thread=name)
        await graphs.long_text().execute(start, thread="pruned")
        await db.checkpointer.prune_checkpoints("pruned", keep=2)
        await db.store.put(("growers", "g1"), "greenhouse", {"wing": "north"})
        threads = await agent_threads(db)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM")
    save("threads.db", path.read_bytes())
    save_json("agents", {name: described(thread) for name, thread in threads.items()})


async def adapter(host_class):
    made = {}
    for name in ("plain", "compacted", "summarized", "backlog"):
        up = True
        model = programs.summarizing_model(works=lambda: up)  # noqa: B023
        host = host_class(programs.memory(model if name in ("summarized", "backlog") else None))
        await host.run(REQUEST, hosts.checks(range(2 if name == "plain" else 30)))
        if name == "backlog":
            up = False
            await host.run("Check the rest.", hosts.checks(range(30, 60)))
        if name == "compacted":
            await host.run("Check the big one.", hosts.checks([99]))
        made[name] = await host.dump()
        assert ("loom_memory" in json.dumps(made[name])) == (name != "plain")
    save_json(host_class.name, made)


async def main():
    assert HERE.parent.parent not in Path(loom.__file__).parents, __doc__
    logging.disable(logging.WARNING)
    made = await conversations()
    save_json(
        "conversations",
        {name: {"json": made[name].to_json(), **described(made[name])} for name in made},
    )
    with tempfile.TemporaryDirectory() as folder:
        await database(Path(folder) / "threads.db")
    await adapter(hosts.LangChain)
    await adapter(hosts.PydanticAI)


anyio.run(main)
