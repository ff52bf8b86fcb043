"""Reading a file's pages, pixels or length, and pricing it in tokens.

Providers charge differently for the same file, so each price is that of the dearest usual model.
"""

import logging
from base64 import urlsafe_b64decode
from hashlib import sha256
from io import BytesIO
from math import ceil
from mimetypes import guess_type
from weakref import WeakKeyDictionary

from attrs import evolve, frozen

from loom.message._messages import Audio, Image, Media, compact_json

logger = logging.getLogger("loom.message")

LARGEST_IMAGE_TOKENS = 4784  # Claude scales a larger image down to this.
_PAGE_TOKENS = 3000  # A page is sent both as text and as a picture.
_AUDIO_TOKENS_PER_SECOND = 32
_VIDEO_TOKENS_PER_SECOND = 300

# What is assumed of a file that cannot be read. Low bit rates give long lengths, which errs high.
_AUDIO_BYTES_PER_SECOND = 2000
_VIDEO_BYTES_PER_SECOND = 32_000
_DOCUMENT_BYTES_PER_TOKEN = 4
_REMOTE_TOKENS = 20_000  # about seven pages, ten minutes of sound or one minute of video

_LARGEST_TO_READ = 100_000_000  # characters of base64; no provider takes more in a request
_MOST_READS = 1_000_000  # enough for the index of a PDF with 100,000 objects
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")


@frozen(kw_only=True)
class FileFacts:
    """What Loom knows about a file. A measure is None if it does not apply or could not be read.

    Attributes:
        fingerprint: The same for every block with this content or URL.
        size: The bytes that it adds to a request, where it travels as base64. 0 for a link.
        pixels: An image's width and height.
        pages: The number of pages in a PDF.
        seconds: The length of a recording or a video.
    """

    fingerprint: str
    size: int
    pixels: tuple[int, int] | None = None
    pages: int | None = None
    seconds: float | None = None


_known: WeakKeyDictionary[Media, FileFacts] = WeakKeyDictionary()


def file_facts(file: Media) -> FileFacts:
    """Measure `file`. The first call for a block reads it, and blocks. No URL is ever fetched."""
    facts = _known.get(file)
    if facts is None:
        facts = _known[file] = _read(file)
    return facts


def file_tokens(file: Media) -> int:
    """The most that a usual model charges for `file`, which is not a text file."""
    facts, kind = file_facts(file), _kind(file)
    content_bytes = facts.size * 3 // 4
    if kind == "image":
        return _image_tokens(*facts.pixels) if facts.pixels else LARGEST_IMAGE_TOKENS
    if not facts.size:
        return _REMOTE_TOKENS
    if kind == "audio":
        seconds = facts.seconds or content_bytes / _AUDIO_BYTES_PER_SECOND
        return ceil(seconds) * _AUDIO_TOKENS_PER_SECOND
    if kind == "video":
        seconds = facts.seconds or content_bytes / _VIDEO_BYTES_PER_SECOND
        return ceil(seconds) * _VIDEO_TOKENS_PER_SECOND
    if facts.pages:
        return facts.pages * _PAGE_TOKENS
    return max(content_bytes // _DOCUMENT_BYTES_PER_TOKEN, _PAGE_TOKENS)


def _image_tokens(width: int, height: int) -> int:
    # Claude charges for patches of 28 pixels. OpenAI's older models charge for up to eight tiles
    # of 512 pixels, which is more for a small image.
    patches = ceil(width / 28) * ceil(height / 28)
    tiles = min(ceil(width / 512) * ceil(height / 512), 8)
    return max(min(patches, LARGEST_IMAGE_TOKENS), 90 + 170 * tiles)


def _kind(file: Media) -> str:
    """One of "image", "audio" and "video", or anything else for a document."""
    if isinstance(file, Image | Audio):
        return type(file).__name__.lower()
    label = file.name or (file.url or "")[:2000].partition("?")[0]
    return (file.media_type or guess_type(label)[0] or "").partition("/")[0]


def _read(file: Media) -> FileFacts:
    data = file.data
    if data is None and file.url and file.url.startswith("data:"):
        data = file.url.partition(",")[2]
    # A file that the provider holds is known only by its id, which is in `native`.
    identity = data or file.url or compact_json(file.native and file.native.fields)
    fingerprint = sha256(identity.encode(errors="replace")).hexdigest()[:16]
    facts = FileFacts(fingerprint=fingerprint, size=len(data or ""))
    if not data or len(data) > _LARGEST_TO_READ:
        return facts
    try:
        # This takes either alphabet of base64, and ignores padding that is not needed.
        return _measured(facts, _kind(file), urlsafe_b64decode(data + "=="))
    except Exception as error:  # Parsers raise errors of every class on a damaged file.
        logger.info("%r could not be read, so its price is a guess: %r", file, error)
        return facts


class _RationedFile(BytesIO):
    """Stops a parser that would crawl through a damaged file byte by byte."""

    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > _MOST_READS:
            raise OSError("its headers are too long")
        return super().read(size)


def _measured(facts: FileFacts, kind: str, content: bytes) -> FileFacts:
    """`facts` with what the file's headers say. No picture, page or sound is decoded."""
    if kind == "image":
        from PIL.Image import open as open_image

        with open_image(_RationedFile(content), formats=_IMAGE_FORMATS) as image:
            return evolve(facts, pixels=image.size)
    if kind in ("audio", "video"):
        from tinytag import TinyTag

        seconds = TinyTag.get(file_obj=_RationedFile(content), tags=False).duration or 0
        return evolve(facts, seconds=seconds if 0 < seconds < 1e9 else None)
    if b"%PDF-" in content[:1024]:
        from pypdf import PdfReader

        # The stated count, since walking a crafted tree of pages can take without end.
        tree = PdfReader(_RationedFile(content)).root_object["/Pages"]
        pages = int(tree["/Count"])  # type: ignore[index]
        return evolve(facts, pages=pages if pages > 0 else None)
    return facts
