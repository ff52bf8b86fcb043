"""The digest: a bounded record of what has left the window."""

from collections.abc import Sequence
from typing import TypeAlias

from attrs import evolve, frozen

from loom.memory.excerpt import SCANNED, Kind, Term, find_terms, one_line, unquoted
from loom.memory.ledger import Ledger, Line, Tools, collapse, reference, render_lines
from loom.memory.summary import Summary
from loom.message import Assistant, Message, ToolResult
from loom.message.clip import full_text

Mention: TypeAlias = tuple[str, int, float]
"""An identifier, the number of the newest message that held it, and the weight of all that did."""

_USED_IN_A_CALL = 2.0
_PATH = 2.0
_WEAK = 0.06  # a name, or a short number with no field, against an identifier


@frozen
class Remark:
    """A message that is no tool call or result."""

    number: int
    speaker: str
    text: str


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
        known = {text: (number, weight) for text, number, weight in self.mentions}
        most += SCANNED
        for number, message in reversed(messages):
            if type(message) is Assistant:
                weight = _USED_IN_A_CALL
                text = unquoted(" ".join(call.args_json[:SCANNED] for call in message.tool_calls))
            else:
                weight, text = 1.0, one_line(full_text(message))
            terms = [term for term in find_terms(text) if term.kind is not Kind.VALUE]
            # One of a few is likelier to be wanted than one of hundreds.
            weight /= max(len(terms), 1) ** 0.25
            for term in terms:
                newest, total = known.get(term.text, (number, 0.0))
                known[term.text] = (max(newest, number), round(total + weight * _strength(term), 3))
            if (most := most - len(text)) < 0:
                break
        return evolve(self, mentions=tuple((text, *seen) for text, seen in known.items()))

    def render_history(self) -> list[str]:
        lines = []
        if self.summary and (text := self.summary.render()):
            lines += ["Summary, written by a model:", text]
        if self.remarks:
            lines.append("Said earlier:")
            lines += [f"{reference(r.number)} {r.speaker}: {r.text}" for r in self.remarks]
        if self.left_out:
            lines.append(f"({self.left_out} earlier calls and remarks are left out.)")
        if self.loose:
            lines.append(f"Also seen: {self.loose}")
        return lines

    def render(self) -> str:
        calls = render_lines(self.lines, self.last_change, references=True)
        heading = ["Tool calls already made:"] if calls else []
        return "\n".join([*self.render_history(), *heading, *calls])


def _speaker(message: Message) -> str:
    if type(message) is Assistant and message.tool_calls:
        return "assistant, at work"
    return getattr(message, "note", None) or message.role.value


def _strength(term: Term) -> float:
    text = term.text
    if term.kind is Kind.NAME or (text[0].isdigit() and len(text) < 6 and not term.field):
        return _WEAK
    return _PATH if "/" in text else 1.0
