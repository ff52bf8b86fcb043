from base64 import b64decode
from random import Random

import pytest
from attrs import evolve

from loom import codec
from loom.errors import ConfigError
from loom.message import ApproximateCounter, Audio, Document, Image, User, _files, file_facts
from tests.message.files import encoded, film, pdf, picture, recording


def price(file):
    return ApproximateCounter()(User([file])) - 3


@pytest.mark.parametrize("pages", [1, 60, 600])
def test_a_pdf_is_priced_by_its_pages(pages):
    assert price(pdf(pages)) == 3000 * pages


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_an_image_is_priced_by_its_pixels_and_not_its_bytes(format):
    assert price(picture(size=(40, 30), format=format, padding=200_000)) == 260
    assert price(picture(size=(1400, 1120), format=format)) == 50 * 40
    assert price(picture(size=(4000, 3000), format=format)) == 4784


def test_recordings_and_videos_are_priced_by_their_length():
    assert price(recording(90)) == 90 * 32
    assert price(film(600)) == 600 * 300


def test_a_file_is_read_however_it_was_given():
    plain = pdf(7)
    lines = "\r\n".join(plain.data[at : at + 76] for at in range(0, len(plain.data), 76))
    for file in (
        Document(data=plain.data),
        Document(data=lines),
        Document(data=plain.data.rstrip("=").replace("+", "-").replace("/", "_")),
        Document(url=f"data:application/pdf;base64,{plain.data}"),
        Document(data=encoded(b"\xef\xbb\xbf\n" + b64decode(plain.data))),
    ):
        assert file_facts(file).pages == 7


def test_a_file_that_cannot_be_read_is_priced_high():
    noise = encoded(Random(1).randbytes(400_000))
    assert price(Image(data=noise)) == price(Image(url="https://example.com/a.png")) == 4784
    assert price(Image(data="not base64: é")) == 4784
    assert price(Document(data=noise, media_type="application/pdf")) == 100_000
    assert price(Audio(data=noise)) > price(recording(50))  # as many bytes
    assert price(Document(data=noise, media_type="video/webm")) == 13 * 300
    assert price(Document(url="https://example.com/a.pdf")) == 20_000


@pytest.mark.parametrize("file", [pdf(3), picture(), recording(1), film(5)], ids=repr)
def test_a_damaged_file_never_raises_and_is_never_free(file):
    random, content = Random(7), b64decode(file.data)
    for _ in range(60):
        damaged = bytearray(content[: random.randrange(20, len(content) + 1)])
        for _ in range(random.randrange(6)):
            damaged[random.randrange(min(len(damaged), 600))] = random.randrange(256)
        assert price(evolve(file, data=encoded(damaged))) > 0


def test_a_file_is_read_once_whichever_messages_hold_it(monkeypatch):
    reads, read = [], _files._read
    monkeypatch.setattr(_files, "_read", lambda file: reads.append(file) or read(file))
    file = pdf(2, "once.pdf")
    assert price(file) == price(file) == price(evolve(file))
    assert len(reads) == 1


def test_a_block_can_state_its_own_cost_and_is_stored_with_it():
    message = User([pdf(60, tokens=15_480)])
    assert price(message.content[0]) == 15_480
    assert codec.decode(codec.encode(message, User), User) == message
    with pytest.raises(ConfigError, match="positive whole number"):
        pdf(1, tokens=-1)
