"""Removing a secret from every part of a conversation."""

import json
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping

from attrs import evolve, frozen

from loom.codec import Json, JsonObject
from loom.errors import ConfigError
from loom.memory._digest.quotes import quoted, unquoted
from loom.memory._layout import Layout
from loom.message import Block, Document, Message, Native, Opaque, Text, Thinking, ToolCall

MARK = "[redacted]"

_JSON_STRING = re.compile(r'(?<!\\)"(?:[^"\\\n]++|\\.)*+"')
_LABEL = re.compile(r"m\d+ (?:[a-z ,]+: )?")


@frozen
class Redactor:
    """Replaces what `pattern` matches. Each method returns a copy of what it is given."""

    pattern: re.Pattern[str]

    @classmethod
    def of(cls, secret: str | re.Pattern[str]) -> "Redactor":
        if isinstance(secret, re.Pattern) and isinstance(secret.pattern, str):
            return cls(secret)
        if not isinstance(secret, str) or not secret.strip():
            raise ConfigError("redact takes the text to remove, or a compiled pattern for it.")
        # The secret may have been wrapped differently, or escaped by a repr.
        spelled = r"\s+".join(map(re.escape, secret.split()))
        return cls(re.compile(f"{spelled}|{re.escape(repr(secret + chr(34))[1:-2])}"))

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
        redacted = self.text(decoded)
        return literal[0] if redacted == decoded else json.dumps(redacted)

    def quotation(self, text: str) -> str:
        """Loom's own quotations, redacted as the originals read, with their references intact."""
        entries = []
        for entry in re.split(r"\n(?!> )", text):
            label = match[0] if (match := _LABEL.match(entry)) else ""
            entries.append(label + quoted(self.text(unquoted(entry[len(label) :]))))
        return "\n".join(entries)

    def message(self, message: Message) -> Message:
        redacted = evolve(
            message,
            content=[self._block(block) for block in message.content],
            metadata=message.metadata and self._object(message.metadata),
            native=self._native(message.native),
        )
        # A message that is the same object need not be counted or stored again.
        return message if redacted == message else redacted

    def layout(self, layout: Layout, changed: set[int]) -> Layout:
        """`changed` is the positions of the messages that held the secret."""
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
            brought_back=tuple((p, self.quotation(text)) for p, text in layout.brought_back),
            shown=self.quotation(layout.shown),
            summary_shown=layout.summary_shown and self.text(layout.summary_shown),
            held_back=layout.held_back and self.quotation(layout.held_back),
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
