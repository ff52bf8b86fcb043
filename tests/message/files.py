"""Real files, made in memory."""

import wave
from base64 import b64encode
from io import BytesIO
from random import Random

import PIL.Image
from pypdf import PdfWriter

from loom.message import Audio, Document, Image


def encoded(content):
    return b64encode(content).decode()


def picture(name="a.png", size=(40, 30), *, padding=0, format="PNG", **options):
    """An image whose content depends on its name, with `padding` more bytes after its end."""
    out = BytesIO()
    PIL.Image.new("L", size).save(out, format)
    content = out.getvalue() + name.encode() + Random(name).randbytes(padding)
    return Image(data=encoded(content), media_type=f"image/{format.lower()}", name=name, **options)


def pdf(pages, name="lease.pdf", **options):
    writer, out = PdfWriter(), BytesIO()
    for _ in range(pages):
        writer.add_blank_page(600, 800)
    writer.add_metadata({"/Title": name})
    writer.write(out)
    return Document(
        data=encoded(out.getvalue()), media_type="application/pdf", name=name, **options
    )


def recording(seconds):
    out = BytesIO()
    with wave.open(out, "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000 * seconds))
    return Audio(data=encoded(out.getvalue()), media_type="audio/wav")


def film(seconds):
    """The headers of an MP4 file."""

    def box(kind, body):
        return (8 + len(body)).to_bytes(4) + kind + body

    header = bytes(12) + (1000).to_bytes(4) + (1000 * seconds).to_bytes(4) + bytes(80)
    content = box(b"ftyp", b"isom" + bytes(4) + b"isommp41") + box(b"moov", box(b"mvhd", header))
    return Document(data=encoded(content), media_type="video/mp4")
