"""What Anthropic's Messages API rejects."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TypeAlias

from attrs import frozen

from loom.cli._formats import parts_of
from loom.cli._rules.finding import Finding, OpenCalls, quoted
from loom.wire import ILLEGAL_IN_ID, Wire
from loom.wire.anthropic import SERVER_CALLS

_Placed: TypeAlias = tuple[int, Wire]


@frozen
class _Turn:
    """Neighbours of one role, which the API merges. Each block has its message's index."""

    role: str
    first: int
    blocks: list[_Placed]

    def of_type(self, *kinds: str) -> list[_Placed]:
        return [(index, block) for index, block in self.blocks if block.get("type") in kinds]

    @property
    def only_results(self) -> bool:
        return len(self.of_type("tool_result")) == len(self.blocks)


def messages(items: Sequence[Wire], body: Wire) -> Iterator[Finding]:
    """The faults in a Messages request."""
    turns = []
    for role, group in groupby(range(len(items)), lambda index: str(items[index].get("role"))):
        indices = list(group)
        blocks = [(index, block) for index in indices for block in _blocks(items[index])]
        turns.append(_Turn(role, indices[0], blocks))
    yield from _content(items)
    yield from _pairs(turns)
    yield from _ids(turns)
    yield from _server_tools(turns)
    yield from _roles(turns)
    yield from _opening_thought(turns, body)


def _blocks(item: Wire) -> list[Wire]:
    return [{"type": "text"}] if isinstance(item.get("content"), str) else parts_of(item)


def _content(items: Sequence[Wire]) -> Iterator[Finding]:
    for index, item in enumerate(items):
        content = item.get("content")
        if not (content.strip() if isinstance(content, str) else content):
            is_prefill = index == len(items) - 1 and item.get("role") == "assistant"
            if not is_prefill and not (item.get("role") == "system" and len(item) > 2):
                yield Finding(index, "the message is empty", item.clear)
        for block in parts_of(item):
            if block.get("type") == "thinking" and not block.get("signature"):
                yield Finding(index, "a thinking block has no signature", block.clear)
            for part in (block, *parts_of(block)):
                if part.get("type") == "text" and not str(part.get("text") or "").strip():
                    yield Finding(index, "a text block is empty", part.clear)


def _pairs(turns: Sequence[_Turn]) -> Iterator[Finding]:
    calls = OpenCalls("in the user message directly after the call")
    running: set[str] = set()
    for turn in turns:
        after_other = False
        for index, block in turn.blocks:
            if block.get("type") != "tool_result":
                after_other = True
                continue
            id = str(block.get("tool_use_id"))
            if turn.role != "user":
                yield Finding(index, f"the tool result {quoted(id)} must be in a user message")
            elif id not in running:
                yield from calls.answer(index, id)
                if after_other:
                    yield Finding(index, f"the tool result {quoted(id)} must come before any text")
            (running.add if block.get("status") == "running" else running.discard)(id)
        yield from calls.close()
        for index, block in turn.of_type("tool_use"):
            calls.add(index, block.get("id"), block.get("name"))
    yield from calls.close()


def _ids(turns: Sequence[_Turn]) -> Iterator[Finding]:
    first_uses: dict[str, int] = {}
    for turn in turns:
        for index, block in turn.of_type("tool_use"):
            id = str(block.get("id"))
            if not id or ILLEGAL_IN_ID.search(id):
                yield Finding(
                    index, f"the call id {quoted(id)} may hold only a-z, A-Z, 0-9, _ and -"
                )
            if id in first_uses:
                reason = (
                    f"the call id {quoted(id)} must be unique, but message {first_uses[id]} has it"
                )
                yield Finding(index, reason)
            first_uses.setdefault(id, index)
            if not isinstance(block.get("input"), dict):
                yield Finding(index, f"the `input` of the call {quoted(id)} must be an object")


def _server_tools(turns: Sequence[_Turn]) -> Iterator[Finding]:
    waiting: dict[str, _Placed] = {}
    for turn in turns:
        for index, block in turn.blocks:
            id = str(block.get("tool_use_id"))
            if block.get("type") in SERVER_CALLS:
                waiting[str(block.get("id"))] = index, block
            elif str(block.get("type")).endswith("_tool_result") and not waiting.pop(id, None):
                reason = f"the server tool result {quoted(id)} has no earlier call"
                yield Finding(index, reason, block.clear)
    last_request = max(
        (t.first for t in turns if t.role == "user" and not t.only_results), default=0
    )
    for id, (index, block) in waiting.items():
        if index < last_request:
            yield Finding(index, f"the server tool call {quoted(id)} has no result", block.clear)


def _roles(turns: Sequence[_Turn]) -> Iterator[Finding]:
    roles = ["start", *(turn.role for turn in turns), "assistant"]
    for before, turn, after in zip(roles, turns, roles[2:], strict=False):
        if turn.role != "system":
            continue
        if (before, after) == ("user", "assistant"):
            reason = "models before Opus 4.8 reject a system message, and Sonnet 5 ignores it"
            yield Finding(turn.first, reason, certain=False)
        else:
            reason = (
                "instructions belong in the top-level `system`; a system message may only follow "
                "a user message and precede an assistant message or the end"
            )
            yield Finding(turn.first, reason)
    for index, block in [placed for turn in turns for placed in turn.blocks][1:]:
        if block.get("type") == "compaction" and block.get("signature"):
            yield Finding(index, "only the newest compaction block may be sent, and it goes first")
    if turns[-1].role == "assistant" and not turns[-1].of_type("tool_use", *SERVER_CALLS):
        reason = "models without prefill reject a history that ends with the assistant"
        yield Finding(turns[-1].first, reason, certain=False)


def _opening_thought(turns: Sequence[_Turn], body: Wire) -> Iterator[Finding]:
    thinking = body.get("thinking")
    if not isinstance(thinking, dict) or thinking.get("type") != "enabled":
        return
    opening = None
    for turn in turns:
        if turn.role == "user" and not turn.of_type("tool_result"):
            opening = None
        elif turn.role == "assistant":
            opening = opening or turn
    if opening and opening.of_type("tool_use"):
        index, block = opening.blocks[0]
        if block.get("type") not in ("thinking", "redacted_thinking"):
            reason = (
                "with a thinking budget, the ongoing tool turn must open with its thinking block; "
                "put the block back, or turn thinking off"
            )
            yield Finding(index, reason, partial(body.update, thinking={"type": "disabled"}))
