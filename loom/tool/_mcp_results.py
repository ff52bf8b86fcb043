"""An MCP server's answer to a call, as a `ToolResult`."""

import json
import re
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress

from mcp import types

from loom.codec import Json
from loom.message import Audio, Block, Document, Image, Text, ToolResult
from loom.message.clip import compact_json

_MEDIA: dict[str, type[Image | Audio | Document]] = {"image": Image, "audio": Audio}
_TEXT_TYPES = re.compile(
    r"application/(.*\+|x-)?(json|jsonl|ndjson|xml|yaml|toml|sql|javascript|sh|octet-stream)\b"
)


def read_result(result: types.CallToolResult, call_id: str) -> ToolResult:
    """All that the answer holds for the model. What is meant only for the user is in `metadata`."""
    for_user = [content for content in result.content if not _is_for_model(content)]
    blocks = [_block(content) for content in result.content if _is_for_model(content)]
    structured = result.structured_content
    metadata: dict[str, Json] = {}
    if structured is not None:
        metadata["structured_content"] = structured
        if not any(_repeats(structured, said) for said in (blocks, [*map(_block, for_user)])):
            blocks.append(Text(compact_json(structured)))
    if for_user:
        metadata["for_user"] = [
            content.model_dump(mode="json", by_alias=True, exclude_none=True)
            for content in for_user
        ]
        blocks = blocks or [Text("[The result is meant only for the user.]")]
    return ToolResult(
        _on_separate_lines(blocks) or "",
        call_id,
        is_error=result.is_error,
        metadata=metadata or None,
    )


def _is_for_model(content: types.ContentBlock) -> bool:
    audience = content.annotations and content.annotations.audience
    return not audience or "assistant" in audience


def _repeats(structured: object, blocks: Sequence[Block]) -> bool:
    """Whether the text blocks only spell out `structured`, as most servers' do."""
    texts = [block.text for block in blocks if isinstance(block, Text)]
    values = [*map(_parsed, texts)]
    # The SDKs put a value that is no object under "result", and send a list as one block an item.
    meanings = [structured]
    if isinstance(structured, dict) and list(structured) == ["result"]:
        meanings.append(structured["result"])
    return bool(texts) and any(m in (texts, values, *texts, *values) for m in meanings)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _on_separate_lines(blocks: Sequence[Block]) -> list[Block]:
    """Text blocks are joined with nothing between them, and `1`, `2` must not read as `12`."""
    return [
        Text(f"\n{block.text}") if isinstance(before, Text) and isinstance(block, Text) else block
        for before, block in zip([None, *blocks], blocks, strict=False)
    ]


def _block(content: types.ContentBlock) -> Block:
    match content:
        case types.TextContent():
            return Text(content.text)
        case types.ImageContent():
            return Image(data=content.data, media_type=content.mime_type)
        case types.AudioContent():
            return Audio(data=content.data, media_type=content.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return Text(resource.text)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _blob(blob)
    return Text(content.model_dump_json(by_alias=True, exclude_none=True))


def _blob(blob: types.BlobResourceContents) -> Block:
    """A file, or its text if it is JSON or the like, which providers do not take as files."""
    media_type = blob.mime_type or "application/octet-stream"
    if _TEXT_TYPES.match(media_type.lower()):
        with suppress(ValueError):  # It is binary after all.
            text = b64decode(blob.blob).decode("utf-8-sig")
            if "\0" not in text and not text.startswith("%PDF"):
                return Text(text)
    kind = _MEDIA.get(media_type.partition("/")[0], Document)
    return kind(data=blob.blob, media_type=media_type, name=str(blob.uri))
