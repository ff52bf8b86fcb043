"""What Responses items hold: content parts, and the pieces of reasoning."""

from collections.abc import Mapping, Sequence
from typing import Any

from loom.message.blocks import Audio, Block, Document, Image, Native, Opaque, Text, Thinking
from loom.message.wire import media
from loom.message.wire.native import hints_of, keep, restored, unknown
from loom.message.wire.reading import Wire, as_dicts, copied, optional_string, string

FORMAT = "openai_responses"
_GAP = "\n\n"


def read_input(item: Wire, key: str) -> tuple[list[Block], bool]:
    """The blocks, and whether they were a list where Loom would write a string."""
    if not isinstance(item.get(key), list | tuple):
        return [Text(string(item, key))], False
    blocks = [_read_input_part(part) for part in as_dicts(item[key], key)]
    return blocks, not blocks or (len(blocks) == 1 and type(blocks[0]) is Text)


def _read_input_part(part: Wire) -> Block:
    kind = string(part, "type")
    if kind == "input_text":
        return Text(string(part, "text"), native=keep(FORMAT, unknown(part, ("type", "text"))))
    if kind == "input_image":
        return media.read_file(FORMAT, part, _write_file, Image, part.get("image_url"), "url")
    if kind == "input_file":
        spelling: media.Spelling = "url" if part.get("file_url") else "base64"
        payload, name = part.get("file_url") or part.get("file_data"), part.get("filename")
        return media.read_file(FORMAT, part, _write_file, Document, payload, spelling, name=name)
    return Opaque(FORMAT, copied(part))


def write_input(blocks: Sequence[Block], hints: Mapping[str, Any]) -> str | list[Wire]:
    if "list" not in hints:
        if not blocks:
            return ""
        if len(blocks) == 1 and type(blocks[0]) is Text:
            return blocks[0].text
    return [_write_input_part(block) for block in blocks]


def _write_input_part(block: Block) -> Wire:
    if isinstance(block, Text):
        return restored({"type": "input_text", "text": block.text}, hints_of(block.native, FORMAT))
    part = media.write_attachment(FORMAT, block, _write_file)
    return part or {"type": "input_text", "text": media.stand_in(block)}


def _write_file(file: media.File) -> Wire | None:
    media_type = media.media_type_of(file)
    if isinstance(file, Audio) or media_type.startswith("video/") or not media.is_public(file):
        return None
    if isinstance(file, Image):
        return {"type": "input_image", "image_url": media.url_of(file), "detail": "auto"}
    if file.data is None:
        return {"type": "input_file", "file_url": file.url}
    if file.name is None and media_type != media.PDF:
        return None
    name = file.name or "document.pdf"
    return {"type": "input_file", "file_data": media.url_of(file), "filename": name}


def read_output(part: Wire, hints: Wire) -> Block:
    """One part of an assistant item. `hints` say how the item is put together again."""
    kind = string(part, "type")
    if kind not in ("output_text", "input_text", "text", "refusal"):
        return Opaque(FORMAT, {"part": copied(part), **hints})
    key = "refusal" if kind == "refusal" else "text"
    native = keep(FORMAT, unknown(part, (key,)), refusal=kind == "refusal", **hints)
    return Text(string(part, key), native=native)


def write_output(block: Block, hints: Mapping[str, Any]) -> Wire:
    if isinstance(block, Text):
        return restored({"refusal" if "refusal" in hints else "text": block.text}, hints)
    part: Wire = copied(hints["part"])
    return part


def read_picture(item: Wire) -> Block | None:
    """An item that holds a screenshot or a generated image, so that it is priced as a picture."""
    output = item.get("output")
    if isinstance(output, dict) and isinstance(url := output.get("image_url"), str):
        return media.read_file(FORMAT, item, _write_file, Image, url, "url")
    if item.get("type") == "image_generation_call" and isinstance(data := item.get("result"), str):
        return media.read_file(FORMAT, item, _write_file, Image, data, "base64")
    return None


def read_reasoning(item: Wire) -> Thinking:
    """The pieces' texts are joined, and each piece is kept with its length in place of its text."""
    signature = optional_string(item, "encrypted_content") or None
    rest = unknown(item, ("encrypted_content",) if signature else ())
    texts = []
    for piece in _pieces(rest):
        texts.append(string(piece, "text"))
        piece["text"] = len(texts[-1])
    return Thinking(_GAP.join(texts), signature, native=Native(FORMAT, {"item": rest}))


def write_reasoning(block: Thinking) -> Wire:
    item: Wire = copied(hints_of(block.native, FORMAT)["item"])
    start = 0
    for piece in _pieces(item):
        end = start + piece["text"]
        piece["text"], start = block.text[start:end], end + len(_GAP)
    if block.signature:
        item["encrypted_content"] = block.signature
    return item


def _pieces(item: Wire) -> list[Wire]:
    lists = [as_dicts(item.get(key) or [], key) for key in ("summary", "content")]
    return [piece for pieces in lists for piece in pieces if "text" in piece]
