"""A graph as a node of another."""

from typing import Any

from loom.errors import ConfigError
from loom.graph.branch import Branch, applied
from loom.graph.commands import START, Command, InnerUpdate, Node, Update
from loom.graph.frame import Frame, Plan, Subgraph
from loom.graph.parts import ABSENT, appended, at, equal, members, rebuilt
from loom.graph.run import IN_SUBGRAPH, Task, begin, current_task


def as_node(subgraph: Subgraph) -> Node[Any]:
    plan, enter, leave = subgraph.plan, subgraph.enter, subgraph.leave

    async def node(state: object) -> Command[Any]:
        outer = current_task.get()
        assert outer is not None
        prefix = f"{outer.prefix}{outer.node}/"
        frame = outer.frame.children.get(outer.node)
        if frame is None:
            frame = Frame(None)
            if enter is not None:
                state = frame.entered = enter(state)
                if type(state) is not plan.state_type:
                    found, expected = type(state).__name__, plan.state_type.__name__
                    raise TypeError(f"enter gave a {found}, not a {expected}")
                frame.branch = Branch(state)
            outer.frame.children[outer.node] = begin(plan, frame, state, prefix)
        for inner in frame.walk():
            inner.paused.clear()
        branch = frame.branch or outer.branch
        await Task(outer.run, plan, frame, branch, prefix, outer.parallel).advance()
        if not frame.done:
            return IN_SUBGRAPH
        result = branch.state
        return Update(lambda parent: leave(parent, result)) if leave else None

    return node


def admit(plan: Plan, state: object) -> None:
    """Let the nodes that the input reaches first refuse it."""
    for name in plan.wiring.follow(START, state, ""):
        if name in plan.admits:
            plan.admits[name](state)
        elif (subgraph := plan.subgraphs.get(name)) and _admits(subgraph.plan):
            admit(subgraph.plan, subgraph.enter(state) if subgraph.enter else state)


def _admits(plan: Plan) -> bool:
    return bool(plan.admits) or any(_admits(inner.plan) for inner in plan.subgraphs.values())


def answer(plan: Plan, frame: Frame, update: Update[Any]) -> None:
    """Apply `resume`'s update, and pass what it changed on to the subgraphs under way."""
    owner = plan, frame
    for name in update.subgraph.split("/") if isinstance(update, InnerUpdate) else ():
        if name not in frame.children:
            inside = ", ".join(map(repr, frame.children)) or "none"
            raise ConfigError(
                f"The thread is not in a subgraph named {name!r}. It is in: {inside}."
            )
        plan, frame = plan.subgraphs[name].plan, frame.children[name]
        if frame.branch:
            owner = plan, frame
    branch = owner[1].branch
    assert branch is not None
    before = branch.state
    branch.state = applied(update.apply, before, START)
    _pass_on(*owner, before, branch.state)


def _pass_on(plan: Plan, frame: Frame, before: object, after: object) -> None:
    # What the answer has changed is no longer a branch's, and the branches' updates follow it.
    frame.marks = [m for m in frame.marks if equal(at(before, m.path), at(after, m.path))]
    for name, child in frame.children.items():
        subgraph, old, new = plan.subgraphs[name], before, after
        if subgraph.enter and child.branch:
            old = child.branch.state
            new = _carried(old, subgraph.enter(before), subgraph.enter(after))
            child.branch.state = new
        _pass_on(subgraph.plan, child, old, new)


def _carried(own: Any, before: Any, after: Any) -> Any:
    """`own`, changed as `before` was to give `after`. What else it has gained stays."""
    if equal(before, after):
        return own
    if not type(own) is type(before) is type(after):
        return after
    if not isinstance(own, str) and (items := appended(before, after)):
        return own + items
    mine, old, new = members(own), members(before), members(after)
    if mine is None or old is None or new is None or equal(own, before):
        return after
    if isinstance(own, dict):
        own = {key: part for key, part in own.items() if key in new or key not in old}
    keys = [key for key in new if not equal(old.get(key, ABSENT), new[key])]
    return rebuilt(own, {k: _carried(mine.get(k), old.get(k, ABSENT), new[k]) for k in keys})
