"""Claude Code's session logs.

Each line names its parent, so a file is a forest. A side chain is a tree of its own, a rewind
leaves a dead branch, and parallel calls put parts of one exchange on sibling branches. A reply
takes one line for each of its blocks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from attrs import define

from loom.cli._errors import CommandError
from loom.cli._files import TopLevelValue
from loom.cli._formats import describe, parts_of
from loom.cli._logs.log import Entry, Log, LogFormat, Reading, objects, reading_at, results_first
from loom.cli._terminal import counted
from loom.message import WireFormatError, from_anthropic
from loom.message.clip import compact_json
from loom.wire import Wire

_ROLES = ("user", "assistant")


@define(eq=False)
class _Line:
    number: int
    data: Wire
    message: Wire | None
    parent: "_Line | None" = None

    @property
    def reply_id(self) -> str | None:
        """What the lines of one reply share. None on any other line."""
        if self.message is None or self.message["role"] != "assistant":
            return None
        return str(self.message.get("id") or self.number)

    @property
    def answered(self) -> list[str]:
        """The ids of the calls whose results are on this line."""
        blocks = parts_of(self.message or {})
        return [str(b.get("tool_use_id")) for b in blocks if b.get("type") == "tool_result"]


def is_record(data: object) -> bool:
    """Whether `data` is a line that holds a message. Only those tell the format for certain."""
    return (
        isinstance(data, dict)
        and data.get("type") in _ROLES
        and isinstance(data.get("message"), dict)
        and "content" in data["message"]
        and ("sessionId" in data or "uuid" in data)
    )


def read(name: str, values: Sequence[TopLevelValue]) -> Reading:
    """Read the live branch of each tree as a conversation, across Claude Code's compactions."""
    lines = _linked(name, values)
    exchanges = _Exchanges(name, lines)
    reading = Reading()
    for branch in _live_branches(lines):
        first = branch[0].data
        title = f"side chain from line {branch[0].number}" if first.get("isSidechain") else None
        if entries := results_first(exchanges.entries(branch)):
            reading.logs.append(Log(name, LogFormat.CLAUDE_CODE, entries, title))
    if exchanges.summaries:
        reading.notes.append(
            f"Claude Code compacted {counted(exchanges.summaries, 'time')}. "
            "The original messages were read in place of its summaries."
        )
    if dead := sum(line.message is not None and line not in exchanges.taken for line in lines):
        reading.notes.append(f"Left out {counted(dead, 'line')} on branches that were abandoned.")
    return reading


def _linked(name: str, values: Sequence[TopLevelValue]) -> list[_Line]:
    """The lines that belong to a tree, each with its parent. A repeated line counts once."""
    by_id: dict[str, _Line] = {}
    for value in values:
        data = value.data
        if not (isinstance(data, dict) and isinstance(data.get("type"), str)):
            raise CommandError(
                f"{name}, line {value.line}: expected a record of a Claude Code session, "
                f"but found {describe(data)}."
            )
        with reading_at(f"{name}, line {value.line}"):
            line = _Line(value.line, data, _message(data))
        if "uuid" in data or line.message:
            by_id.setdefault(str(data.get("uuid") or f"line {len(by_id)}"), line)
    newest: dict[str, _Line] = {}
    for line in by_id.values():
        chain = str([line.data.get(key) for key in ("sessionId", "isSidechain", "agentId")])
        line.parent = _parent(line, by_id, newest.get(chain))
        newest[chain] = line
    return list(by_id.values())


def _message(data: Wire) -> Wire | None:
    """The Anthropic message on a line. None for bookkeeping, and for errors shown as replies."""
    attachment = data.get("attachment")
    if isinstance(attachment, dict) and attachment.get("type") == "queued_command":
        # The user typed this while the model was at work.
        return {"role": "user", "content": attachment.get("prompt") or ""}
    message = data.get("message")
    if data["type"] not in _ROLES:
        if isinstance(message, dict) and message.get("role") in _ROLES:
            raise WireFormatError(f"a message has the unknown type {describe(data['type'])}")
        return None
    if not isinstance(message, dict):
        raise WireFormatError(f"`message` should be an object, but is {describe(message)}")
    if data.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
        return None
    return {"role": data["type"], "content": message.get("content"), "id": message.get("id")}


def _parent(line: _Line, by_id: dict[str, _Line], previous: _Line | None) -> _Line | None:
    """The line's parent. If the file lacks it, the `previous` line of its chain stands in."""
    if line.data.get("subtype") == "compact_boundary":
        before = by_id.get(str(line.data.get("logicalParentUuid")))
        return before if before and before.number < line.number else previous
    if line.data.get("parentUuid", "absent") is None:
        return None
    parent = by_id.get(str(line.data.get("parentUuid")), previous)
    same_side = parent and bool(parent.data.get("isSidechain")) is bool(
        line.data.get("isSidechain")
    )
    return parent if same_side else None


def _live_branches(lines: Sequence[_Line]) -> list[list[_Line]]:
    """For each tree, the path from its root to its newest message."""
    branches = []
    visited: set[_Line] = set()
    for leaf in reversed(lines):
        path: dict[_Line, None] = {}
        line = leaf if leaf.message else None
        while line and line not in visited:
            visited.add(line)
            path[line] = None
            line = line.parent
        # A path that runs into an earlier one is a branch of that tree.
        if path and (line is None or line in path):
            branches.append(list(reversed(path)))
    return sorted(branches, key=lambda branch: branch[0].number)


class _Exchanges:
    """Turns branches into messages, with the parts of each exchange that lie beside the branch.

    Attributes:
        taken: The lines that have been accounted for.
        summaries: How many of Claude Code's own summaries were passed over.
    """

    def __init__(self, name: str, lines: Sequence[_Line]) -> None:
        self.taken: set[_Line] = set()
        self.summaries = 0
        self._name = name
        self._replies: defaultdict[str, list[_Line]] = defaultdict(list)
        for line in lines:
            if line.reply_id:
                self._replies[line.reply_id].append(line)
        self._results = {id: line for line in lines for id in line.answered}

    def entries(self, branch: Sequence[_Line]) -> list[Entry]:
        """The messages of one branch."""
        entries: list[Entry] = []
        answered = {id for line in branch for id in line.answered}
        replies: set[str] = set()
        for line in branch:
            if line.data.get("isCompactSummary") and entries:
                self.taken.add(line)
                self.summaries += 1
            elif line.reply_id is None:
                entries += self._input(line)
            elif line.reply_id not in replies:
                replies.add(line.reply_id)
                entries += self._reply(self._replies[line.reply_id], answered)
        return entries

    def _reply(self, lines: Sequence[_Line], answered: set[str]) -> Iterator[Entry]:
        """The reply on `lines`, then those of its results that are not yet `answered`."""
        self.taken.update(lines)
        blocks: dict[str, Wire] = {}  # A block that was logged twice counts once.
        for line in lines:
            content = (line.message or {})["content"]
            if isinstance(content, str):
                content = [{"type": "text", "text": content}]
            with reading_at(f"{self._name}, line {line.number}"):
                blocks |= {compact_json(block): block for block in objects(content, "content")}
        yield from self._read(lines[0], "assistant", list(blocks.values()))
        for block in blocks.values():
            id = str(block.get("id"))
            if id in self._results and id not in answered:
                answered.update(self._results[id].answered)
                yield from self._input(self._results[id])

    def _input(self, line: _Line) -> list[Entry]:
        self.taken.add(line)
        return self._read(line, "user", line.message["content"]) if line.message else []

    def _read(self, line: _Line, role: str, content: object) -> list[Entry]:
        where = f"line {line.number}"
        with reading_at(f"{self._name}, {where}"):
            return [Entry(where, m) for m in from_anthropic([{"role": role, "content": content}])]
