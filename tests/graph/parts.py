"""A state and nodes that the graph's and storage's tests share."""

import anyio
from attrs import Factory, evolve, frozen

from loom.graph import END, START, Builder, Interrupt, Update, runtime


@frozen
class State:
    log: tuple[str, ...] = ()
    count: int = 0
    answer: str | None = None
    table: dict[str, int] = Factory(dict)


def add(entry):
    return Update(lambda s: evolve(s, log=(*s.log, entry)))


def put(**fields):
    return Update(lambda s: evolve(s, **fields))


async def logs_itself(state):
    return add(runtime().node)


async def asks(state):
    return Interrupt({"question": "ok?"}) if state.answer is None else add(state.answer)


def returns(command, delay=0):
    async def node(state):
        await anyio.sleep(delay)
        return command

    return node


def raises(error):
    async def node(state):
        raise error

    return node


def counted(node):
    async def wrapped(state):
        wrapped.calls += 1
        return await node(state)

    wrapped.calls = 0
    return wrapped


def with_nodes(nodes, db=None, state=State):
    builder = Builder(state).with_checkpointer(db and db.checkpointer)
    for name, node in nodes.items():
        builder.add_node(name, node)
    return builder


def chain(db=None, state=State, **nodes):
    return with_nodes(nodes, db, state).add_sequence(START, *nodes, END).build()


def fan(db=None, state=State, **nodes):
    builder = with_nodes(nodes, db, state)
    for name in nodes:
        builder.add_sequence(START, name, END)
    return builder.build()
