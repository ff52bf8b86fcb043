"""Removing a secret from every part of a conversation."""

import json
import re
import unicodedata
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from html.entities import codepoint2name

from attrs import evolve, frozen

from loom.codec import Json, JsonObject
from loom.errors import ConfigError
from loom.memory._digest.identifiers import NAMES_HEADING
from loom.memory._digest.literals import unescaped
from loom.memory._digest.quotes import quoted, unquoted
from loom.memory._inner_calls import searched_text
from loom.memory._layout import Layout
from loom.message import Block, Document, Message, Native, Opaque, Text, Thinking, ToolCall
from loom.message.history import unit_end

MARK = "[redacted]"

_JSON_STRING = re.compile(r'(?<!\\)"(?:[^"\\\n]++|\\.)*+"')
_LABEL = re.compile(r"m(\d{1,12}) (?:[a-z ,]+: )?")
_FIELD = re.compile(r"\b(\w{1,60}): ([^,{}\n]{1,300}?)(?=[,}\n]| …| \[|$)")
_WORD = re.compile(r"\w+")
_SPACE = r"(?:\s|\\{1,8}[nrt]|%20|\+|&nbsp;)+"
_BREAK = r"(?:\r?\n|\\{1,8}n)?"


@frozen
class Redactor:
    """Replaces what `pattern` matches. Each method returns a copy of what it is given."""

    pattern: re.Pattern[str]
    lines: tuple[str, ...] = ()  # The long lines of a secret that has several, such as a key

    @classmethod
    def of(cls, secret: str | re.Pattern[str]) -> "Redactor":
        if isinstance(secret, re.Pattern) and isinstance(secret.pattern, str):
            return cls(secret)
        if not isinstance(secret, str) or not secret.strip():
            raise ConfigError("redact takes the text to remove, or a compiled pattern for it.")
        words = unicodedata.normalize("NFC", secret).split()
        spelled = _SPACE.join("".join(map(_spellings, w)).removesuffix(_BREAK) for w in words)
        lines = tuple(line for line in map(str.strip, secret.splitlines()) if len(line) >= 16)
        return cls(re.compile(f"{spelled}|{re.escape(secret.strip())}"), lines)

    def text(self, text: str) -> str:
        if "\\" in text:
            text = _JSON_STRING.sub(self._json_string, text)
        return self.pattern.sub(lambda match: MARK if match[0] else "", text)

    def _json_string(self, literal: re.Match[str]) -> str:
        """A JSON string, redacted as it reads once its escapes are decoded."""
        try:
            decoded = json.loads(literal[0])
        except ValueError:
            return literal[0]
        redacted, is_ascii = self.text(decoded), literal[0].isascii()
        return literal[0] if redacted == decoded else json.dumps(redacted, ensure_ascii=is_ascii)

    def quotation(self, text: str, lost: Mapping[int, Set[str]]) -> str:
        """Loom's own quotations, redacted as the originals read, with their references intact.

        A quotation lays records out anew and leaves lines out, so the pattern may miss in it what
        it found in the original. The words that a message has `lost`, by its number, go too.
        """
        entries = []
        for entry in re.split(r"\n(?!> )", text):
            label = _LABEL.match(entry)
            start = label.end() if label else 0
            body = _FIELD.sub(self._field, self.text(unquoted(entry[start:])))
            for line in self.lines:
                body = body.replace(line, MARK)
            if label:
                body = _without(lost.get(int(label[1]), set()), body)
            elif body.startswith(NAMES_HEADING):
                names = body.removeprefix(NAMES_HEADING)
                body = NAMES_HEADING + _without(set[str]().union(*lost.values()), names)
            entries.append(entry[:start] + quoted(body))
        return "\n".join(entries)

    def _field(self, field: re.Match[str]) -> str:
        """A record's `name: value`, redacted if the pattern matches the JSON that it came from."""
        name, value = field[1], field[2]
        spellings = (f'"{name}":{gap}{q}{value}{q}' for gap in (" ", "") for q in ('"', ""))
        is_secret = any(value not in self.text(spelling) for spelling in spellings)
        return f"{name}: {MARK}" if is_secret and MARK not in value else field[0]

    def message(self, message: Message) -> Message:
        redacted = evolve(
            message,
            content=[self._block(block) for block in message.content],
            metadata=message.metadata and self._object(message.metadata),
            native=self._native(message.native),
        )
        # A message that is the same object need not be counted or stored again.
        return message if redacted == message else redacted

    def layout(self, layout: Layout, before: Sequence[Message], after: Sequence[Message]) -> Layout:
        """The layout of a log that was `before`, and is `after` now that it is redacted."""
        changed = {p for p, message in enumerate(before) if message is not after[p]}
        lost: dict[int, set[str]] = {}
        for position in changed:
            words = _words(before[position]) - _words(after[position])
            # A call's arguments are quoted under the number of its result.
            for quoted_at in range(position, unit_end(before, position)):
                lost.setdefault(layout.number(quoted_at), set()).update(words)
        quotation = partial(self.quotation, lost=lost)
        summary = layout.summary and evolve(
            layout.summary,
            text=self.text(layout.summary.text),
            facts=self._facts(layout.summary.facts),
        )
        return evolve(
            layout,
            facts=self._facts(layout.facts),
            fact_sources=tuple((self.text(name), number) for name, number in layout.fact_sources),
            instructions=layout.instructions and self.text(layout.instructions),
            # A clip may have cut through the secret, so the next `fit` makes it again.
            clipped=tuple((p, self.message(m)) for p, m in layout.clipped if p not in changed),
            brought_back=tuple((p, quotation(text)) for p, text in layout.brought_back),
            shown=quotation(layout.shown),
            summary_shown=layout.summary_shown and self.text(layout.summary_shown),
            held_back=layout.held_back and quotation(layout.held_back),
            summary=summary,
            digest=None,
        )

    def _facts(self, facts: Mapping[str, str]) -> dict[str, str]:
        return dict(zip(self._keys(facts), map(self.text, facts.values()), strict=True))

    def _keys(self, keys: Iterable[str]) -> list[str]:
        """The keys redacted, and numbered where two of them would become one."""
        seen = Counter[str]()
        redacted = []
        for key in map(self.text, keys):
            seen[key] += 1
            redacted.append(key if seen[key] == 1 else f"{key} ({seen[key]})")
        return redacted

    def _block(self, block: Block) -> Block:
        if isinstance(block, Opaque):
            return evolve(block, data=self._object(block.data))
        native = self._native(block.native)
        if isinstance(block, Text):
            return evolve(block, text=self.text(block.text), native=native)
        if isinstance(block, Thinking):
            text = self.text(block.text)
            if (text, native) == (block.text, block.native):
                return block
            # The signature is an encrypted copy of the thinking, and no longer matches it.
            return Thinking(text)
        if isinstance(block, ToolCall):
            malformed = block.malformed_args and self.text(block.malformed_args)
            return evolve(
                block, args=self._object(block.args), malformed_args=malformed, native=native
            )
        data = block.data
        text_file = block.plain_text if isinstance(block, Document) else None
        if text_file and self.text(text_file) != text_file:
            data = b64encode(self.text(text_file).encode()).decode()
        name, url = block.name and self.text(block.name), block.url and self.text(block.url)
        return evolve(block, data=data, name=name, url=url, native=native)

    def _native(self, native: Native | None) -> Native | None:
        return native and evolve(native, fields=self._object(native.fields))

    def _object(self, fields: JsonObject) -> JsonObject:
        return dict(zip(self._keys(fields), map(self._json, fields.values()), strict=True))

    def _json(self, value: Json) -> Json:
        if isinstance(value, Mapping):
            return self._object(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self._json, value))
        if value is None or isinstance(value, bool):
            return value
        text = self.text(str(value))
        return value if text == str(value) else text


def _spellings(character: str) -> str:
    """A pattern for `character` as it is written in text, a repr, JSON, CSV, a URL or HTML."""
    if character.isascii() and character.isalnum():
        return character
    code, decomposed = ord(character), unicodedata.normalize("NFD", character)
    data = character.encode("utf-8", "surrogatepass")
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in data),
        "".join(rf"\\{{1,8}}x{byte:02x}" for byte in data),
        rf"\\{{1,8}}u{code:04x}",
        f"&#0*{code};|&#x0*{code:x};",
        *([f"&{codepoint2name[code]};"] if code in codepoint2name else []),
        *{"'": ["&apos;|''"], '"': ['""']}.get(character, []),
    ]
    backslashes = r"\\{0,7}" if character in "\\'\"/" else ""
    written = f"(?i:{'|'.join(escapes)})|{backslashes}{re.escape(character)}"
    if decomposed != character:  # Two equal alternatives would double the backtracking.
        written += f"|{re.escape(decomposed)}"
    # Scripts without spaces are wrapped between any two characters.
    is_wide = unicodedata.east_asian_width(character) == "W"
    return f"(?:{written}){_BREAK if is_wide else ''}"


def _words(message: Message) -> set[str]:
    return set(_WORD.findall(unescaped(searched_text(message))))


def _without(words: Set[str], text: str) -> str:
    return _WORD.sub(lambda word: MARK if word[0] in words else word[0], text)
