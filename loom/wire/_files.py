"""Images, audio and documents on the wire.

A part that Loom would spell otherwise is remembered as a template: the part itself, with a slot
in place of its payload.
"""

from binascii import b2a_base64
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeGuard

from attrs import evolve

from loom.message import Audio, Block, Document, Image, Media, Native, Opaque, WireFormatError
from loom.wire._native import hints_of
from loom.wire._reading import Wire, json_copy

File: TypeAlias = Image | Audio | Document
Spelling: TypeAlias = Literal["url", "base64", "base64url", "text"]
Writer: TypeAlias = Callable[[File], Wire | None]

PDF = "application/pdf"
_SLOT = "loom:payload"
_MAGIC = {"iVBOR": "image/png", "R0lGO": "image/gif", "/9j/": "image/jpeg", "JVBER": PDF}
_USUAL = {Image: "image/jpeg", Audio: "audio/wav", Document: PDF}


def read_file(
    format: str,
    part: Wire,
    write: Writer,
    kind: type[File],
    payload: object,
    spelling: Spelling,
    media_type: str | None = None,
    name: str | None = None,
) -> File:
    """The block for `part`. With no payload it stands for a file that the provider holds."""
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
    template = _replaced(json_copy(part), lambda v: {_SLOT: spelling} if v is payload else v)
    return evolve(file, native=Native(format, {"part": template}))


def write_attachment(format: str, block: Block, write: Writer) -> Wire | None:
    """The part for a file or an unknown block, or None where the format cannot carry it."""
    if isinstance(block, Opaque):
        return json_copy(block.data) if block.format == format else None
    return write_file(format, block, write) if is_file(block) else None


def write_file(format: str, file: File, write: Writer) -> Wire | None:
    """The part for `file`, or None where the format cannot carry it."""
    if template := hints_of(file.native, format).get("part"):
        return from_template(template, file)
    return None if file.url is None and file.data is None else write(file)


def from_template(template: Wire, file: File) -> Wire:
    def fill(value: Any) -> Any:
        return _PAYLOADS[value[_SLOT]](file) if type(value) is dict and _SLOT in value else value

    part: Wire = _replaced(json_copy(template), fill)
    return part


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    new = replace(value)
    if new is value and type(value) is dict:
        return {key: _replaced(item, replace) for key, item in value.items()}
    return new


def media_type_of(file: File) -> str:
    if file.media_type:
        return file.media_type
    start = (file.data or "")[:5]
    if known := _MAGIC.get(start) or _MAGIC.get(start[:4]):
        return known
    if start == "UklGR" and type(file) is Image:
        return "image/webp"
    from mimetypes import guess_type

    return guess_type(file.name or (file.url or "").partition("?")[0])[0] or _USUAL[type(file)]


def url_of(file: File) -> str:
    return file.url or f"data:{media_type_of(file)};base64,{file.data}"


def text_of(file: File) -> str | None:
    return file.plain_text if isinstance(file, Document) else None


def is_file(block: Block) -> TypeGuard[File]:
    return isinstance(block, Media)


def is_public(file: File) -> bool:
    """Whether any provider can get at the file: it is inline, or on the web."""
    return file.url is None or (
        file.url.startswith(("https://", "http://", "data:"))
        and not file.url.startswith("https://generativelanguage.googleapis.com/")
    )


def placeholder_text(block: Block) -> str:
    """What the model reads in place of a block that its provider cannot take."""
    if not is_file(block):
        return "[Content that only another provider can read is left out.]"
    if (text := text_of(block)) is not None:
        return text
    label = block.name or block.url or block.media_type or "held by another provider"
    return f"[A file that this model cannot read is left out: {label}]"


_PAYLOADS: dict[str, Callable[[File], str | None]] = {
    "url": url_of,
    "text": text_of,
    "base64": lambda file: file.data,
    "base64url": lambda file: (file.data or "").replace("+", "-").replace("/", "_"),
}
