"""Images, audio and documents in the providers' formats.

If Loom would write a file's part differently from how it was read, the hint "part" keeps a
template: the original part, with a slot where its payload (the URL or the content) was.
"""

from binascii import b2a_base64
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypeGuard

from attrs import evolve

from loom.message import Audio, Block, Document, Image, Media, Native, Opaque, WireFormatError
from loom.wire._native import hints_of
from loom.wire._reading import Wire, json_copy

File: TypeAlias = Image | Audio | Document
"""Any block that is a file."""

Spelling: TypeAlias = Literal["url", "base64", "base64url", "text"]
"""The form of a file's payload. "url" includes data URLs."""

FileWriter: TypeAlias = Callable[[File], Wire | None]
"""Writes a format's usual part for a file, or gives None if the format cannot carry it."""

PDF = "application/pdf"
_SLOT = "loom:payload"
_BASE64_OPENINGS = {"iVBOR": "image/png", "R0lGO": "image/gif", "/9j/": "image/jpeg", "JVBER": PDF}
_USUAL_TYPES = {Image: "image/jpeg", Audio: "audio/wav", Document: PDF}


def read_file(
    format: str,
    part: Wire,
    write: FileWriter,
    kind: type[File],
    payload: object,
    spelling: Spelling,
    media_type: str | None = None,
    name: str | None = None,
) -> File:
    """Make a block of the class `kind` from `part`, whose URL or content is `payload`.

    With no payload, the block stands for a file that the provider holds. Raises WireFormatError if
    `media_type` or `name` is not a string.
    """
    if not isinstance(media_type, str | None) or not isinstance(name, str | None):
        raise WireFormatError("a file's name and media type must be strings")
    if not isinstance(payload, str):
        return kind(
            media_type=media_type, name=name, native=Native(format, {"part": json_copy(part)})
        )
    url, data = None, None
    if payload.startswith("data:") and (end := payload.find(";base64,", 0, 200)) > 0:
        spelling, media_type, data = "url", payload[5:end], payload[end + 8 :]
    elif spelling == "url":
        url = payload
    elif spelling == "text":
        data = b2a_base64(payload.encode(errors="replace"), newline=False).decode()
    elif "+" in payload or "/" in payload:
        data = payload
    else:
        data = payload.replace("-", "+").replace("_", "/")
        spelling = "base64" if data == payload else "base64url"
    file = kind(url=url, data=data, media_type=media_type, name=name)
    if write(file) == part:
        return file
    template = _with_slot(json_copy(part), payload, spelling)
    return evolve(file, native=Native(format, {"part": template}))


def write_attachment(format: str, block: Block, write: FileWriter) -> Wire | None:
    """Write the part for a file or an unknown block. None if `format` cannot carry it."""
    if isinstance(block, Opaque):
        return json_copy(block.data) if block.format == format else None
    return write_file(format, block, write) if is_file(block) else None


def write_file(format: str, file: File, write: FileWriter) -> Wire | None:
    """Write the part for `file`, as it was read or else with `write`. None if it cannot be sent."""
    if template := hints_of(file.native, format).get("part"):
        part: Wire = from_template(template, file)
        return part
    return None if file.url is None and file.data is None else write(file)


def _with_slot(value: Any, payload: str, spelling: Spelling) -> Any:
    if type(value) is dict:
        return {key: _with_slot(item, payload, spelling) for key, item in value.items()}
    return {_SLOT: spelling} if value is payload else value


def from_template(template: Any, file: File) -> Any:
    """Copy `template`, with the file's payload in its slot."""
    if not isinstance(template, Mapping):
        return json_copy(template)
    if _SLOT in template:
        return _payload(file, template[_SLOT])
    return {key: from_template(item, file) for key, item in template.items()}


def _payload(file: File, spelling: Spelling) -> str | None:
    if spelling == "url":
        return url_of(file)
    if spelling == "text":
        return text_of(file)
    if spelling == "base64url":
        return (file.data or "").replace("+", "-").replace("/", "_")
    return file.data


def media_type_of(file: File) -> str:
    """Return the file's media type, or a guess from its first bytes, its name or its class."""
    if file.media_type:
        return file.media_type
    start = (file.data or "")[:5]
    if known := _BASE64_OPENINGS.get(start) or _BASE64_OPENINGS.get(start[:4]):
        return known
    if start == "UklGR" and type(file) is Image:
        return "image/webp"
    from mimetypes import guess_type

    return (
        guess_type(file.name or (file.url or "").partition("?")[0])[0] or _USUAL_TYPES[type(file)]
    )


def url_of(file: File) -> str:
    """Return the file's URL, or its content as a data URL."""
    return file.url or f"data:{media_type_of(file)};base64,{file.data}"


def text_of(file: File) -> str | None:
    """Return the content of a text file, or None for any other file."""
    return file.plain_text if isinstance(file, Document) else None


def is_file(block: Block) -> TypeGuard[File]:
    """Whether the block is an image, a recording or a document."""
    return isinstance(block, Media)


def is_public(file: File) -> bool:
    """Whether any provider can get at the file: it is inline, or on the web."""
    return file.url is None or (
        file.url.startswith(("https://", "http://", "data:"))
        and not file.url.startswith("https://generativelanguage.googleapis.com/")
    )


def placeholder_text(block: Block) -> str:
    """Write what a model reads in place of a block that its provider cannot take."""
    if not is_file(block):
        return "[Content that only another provider can read is left out.]"
    if (text := text_of(block)) is not None:
        return text
    label = block.name or block.url or block.media_type or "held by another provider"
    return f"[A file that this model cannot read is left out: {label}]"
