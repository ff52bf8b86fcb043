"""The digest: a bounded record of what has left the window."""

from collections.abc import Sequence
from typing import TypeAlias

from attrs import evolve, frozen

from loom.memory.excerpt import SCANNED, one_line, unquoted
from loom.memory.ledger import Ledger, Line, Tools, collapse, reference, render_lines
from loom.memory.summary import Summary
from loom.memory.terms import find_terms
from loom.message import Assistant, Message, ToolResult
from loom.message.clip import full_text

Mention: TypeAlias = tuple[str, int, float, bool]
"""An identifier, the newest message that held it, the weight of all that did, and if a call did."""

_USED_IN_A_CALL = 2.0
_PATH = 2.0
_WEAK = 0.06


@frozen
class Remark:
    """A message that is no tool call or result."""

    number: int
    speaker: str
    text: str

    @property
    def directs(self) -> bool:
        """Whether it tells the model what to do."""
        return self.speaker in ("user", "system")


@frozen
class Digest:
    """What has left the window. `loose` is the identifiers that no remark or line shows."""

    remarks: tuple[Remark, ...] = ()
    lines: tuple[Line, ...] = ()
    mentions: tuple[Mention, ...] = ()
    loose: str = ""
    summary: Summary | None = None
    last_change: int = -1
    left_out: int = 0

    def absorb(self, leaving: Sequence[tuple[int, Message]], tools: Tools) -> "Digest":
        """This digest with the numbered messages added whole. `shrink` bounds it again."""
        ledger = Ledger(tools).add_numbered(leaving)
        remarks = [
            Remark(number, _speaker(message), text)
            for number, message in leaving
            if type(message) is not ToolResult
            and (
                text := (message.text if type(message) is Assistant else full_text(message)).strip()
            )
        ]
        lines = sorted([*self.lines, *ledger.lines(brief=True)], key=lambda line: line.number)
        return evolve(
            self,
            remarks=tuple(sorted([*self.remarks, *remarks], key=lambda remark: remark.number)),
            lines=tuple(collapse(lines)),
            last_change=max(self.last_change, ledger.last_change),
        )

    def note_identifiers(self, messages: Sequence[tuple[int, Message]], most: int) -> "Digest":
        """This digest with the identifiers in the newest `most` characters of `messages`."""
        known = {mention[0]: mention for mention in self.mentions}
        most += SCANNED
        for number, message in reversed(messages):
            if type(message) is Assistant:
                text = unquoted(" ".join(call.args_json[:SCANNED] for call in message.tool_calls))
                text = " ".join(text.split())
            else:
                text = one_line(full_text(message))
            terms, quoting = find_terms(text), type(message) is Assistant
            # One of a few is likelier to be wanted than one of hundreds.
            weight = (_USED_IN_A_CALL if quoting else 1) / max(len(terms), 1) ** 0.25
            for word, weak in terms:
                _, newest, total, used = known.get(word, (word, number, 0.0, False))
                total += weight * (_WEAK if weak else _PATH if "/" in word else 1)
                used = used or (quoting and not weak)
                known[word] = word, max(newest, number), round(total, 3), used
            if (most := most - len(text)) < 0:
                break
        return evolve(self, mentions=tuple(known.values()))

    def render_history(self) -> list[str]:
        # Nothing quoted may start a line, or it could pass for the user's words.
        lines = []
        if self.summary and (text := self.summary.render()):
            lines += ["Summary, written by a model:", *(f"  {line}" for line in text.splitlines())]
        if self.remarks:
            lines.append("Said earlier:")
            lines += [
                f"{reference(r.number)} {r.speaker}: {_unbroken(r.text)}" for r in self.remarks
            ]
        if self.left_out:
            lines.append(f"({self.left_out} earlier calls and remarks are left out.)")
        if self.loose:
            lines.append(f"Also seen: {self.loose}")
        return lines

    def render(self) -> str:
        calls = render_lines(self.lines, self.last_change, references=True)
        heading = ["Tool calls already made:"] if calls else []
        return "\n".join([*self.render_history(), *heading, *calls])


def _unbroken(text: str) -> str:
    return " ".join(text.splitlines())


def _speaker(message: Message) -> str:
    if type(message) is Assistant and message.tool_calls:
        return "assistant, at work"
    return getattr(message, "note", None) or message.role.value
