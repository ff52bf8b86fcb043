"""What every adapter does for a thread that its host stores, with and without restarts."""

import base64
import json
import struct
import zlib

import pytest

from loom.memory import Memory, WordSearch
from loom.message import ApproximateCounter, Image, Text, ToolResult, User, count_tokens, validate
from loom.testing import SimulatedEmbedder
from tests.integrations.windows import BUDGET, assert_promises, cuts, texts


def photo(shade):
    """A PNG of one grey pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes([0, shade])))
    png = b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")
    return Image(data=base64.b64encode(png).decode(), media_type="image/png")


def showing(text, *shades):
    return User([Text(text), *map(photo, shades)])


def shades_in(window):
    shown = [block.data for m in window for block in m.content if isinstance(block, Image)]
    return [shade for shade in range(10) if photo(shade).data in shown]


def size(window):
    return count_tokens(window, ApproximateCounter())


async def test_a_question_brings_back_what_has_left(open_thread):
    thread = open_thread(Memory(BUDGET))
    await thread.ask("read 150")
    missing = next(n for n in range(150) if f"PG-{n:04}" not in "".join(texts(thread.windows[-1])))
    question = f"Where was PG-{missing:04}?"
    (window,) = await thread.ask(question)
    assert f"Page {missing} has code PG-{missing:04}." in window[-2].text
    assert_promises([window], question)
    thread.restart()
    assert cuts([window, *await thread.ask("Thanks.")]) == 0


async def test_json_is_sent_without_spaces_and_stored_with_them(open_thread):
    def read(page: int) -> str:
        """Read one page."""
        return json.dumps({"page": page, "lines": ["a b", 1.50]})

    thread = open_thread(Memory(BUDGET), read=read)
    windows = await thread.ask("read 2")
    assert windows[1][-1].text == '{"page":0,"lines":["a b",1.5]}'
    assert cuts(windows) == 0
    assert thread.host.as_loom(thread.history)[2].text == read(0)


@pytest.mark.parametrize("reported", [0, 1.4])
async def test_a_restart_before_every_turn_changes_no_window(open_thread, reported):
    steady, restarted = (
        open_thread(Memory(BUDGET), usage=lambda window: int(reported * size(window)))
        for _ in range(2)
    )
    prompts = [*["read 1"] * 25, "read 9", "Where was PG-0007?", "recall m2", *["read 2"] * 6]
    for prompt in prompts:
        restarted.restart()
        expected = await steady.ask(prompt)
        assert [*map(texts, await restarted.ask(prompt))] == [*map(texts, expected)]
    assert cuts(steady.windows) > 4


async def test_recall_gives_a_file_back(open_thread):
    thread = open_thread(Memory(BUDGET))
    await thread.ask(showing("Here is the receipt.", 7))
    assert shades_in((await thread.ask("read 20"))[-1]) == []
    thread.restart()
    window = (await thread.ask("recall m0"))[-1]
    validate(window)
    assert shades_in(window) == [7]
    # Pydantic AI moves a result's files itself, for the servers that need it.
    assert isinstance(window[-1], ToolResult) == (thread.kind == "pydantic-ai")


async def test_recall_uses_memorys_search(open_thread):
    class WithSynonyms:
        async def search(self, messages, query, limit):
            return await WordSearch().search(messages, query.replace("lorry", "truck"), limit)

    thread = open_thread(Memory(BUDGET, search=WithSynonyms()))
    await thread.ask("The truck is blue.")
    assert "The truck is blue." in (await thread.ask("recall lorry"))[-1][-1].text


async def assert_remembered(thread, accepted):
    """Later turns grow from the accepted window and succeed at once, after a restart too."""
    (second,) = await thread.ask("Thanks.")
    thread.restart()
    (third,) = await thread.ask("Goodbye.")
    assert cuts([accepted, second, third]) == 0


async def test_a_refused_file_is_left_out_and_the_model_is_told(open_thread):
    def refusal(window):
        return 2 in shades_in(window) and (400, "You uploaded an unsupported image.")

    thread = open_thread(Memory(20_000), refusal=refusal)
    windows = await thread.ask(showing("Compare these.", 1, 2, 3))
    assert shades_in(windows[-1]) == [1, 3]
    assert "refused" in windows[-1][-1].text and "Compare these." in windows[-1][-1].text
    await assert_remembered(thread, windows[-1])
    assert shades_in(thread.host.as_loom(thread.history)) == [1, 2, 3]


async def test_an_oversized_request_goes_on_without_the_oldest_files(open_thread):
    def refusal(window):
        return len(shades_in(window)) > 3 and (413, "Request Entity Too Large")

    thread = open_thread(Memory(20_000), refusal=refusal)
    for shade in range(4):
        windows = await thread.ask(showing("Look.", shade))
    assert len(windows) == 2 and shades_in(windows[-1]) == [2, 3]
    await assert_remembered(thread, windows[-1])


async def test_an_overflow_is_retried_in_less_room(open_thread):
    def refusal(window):
        return size(window) > 3000 and (400, "prompt is too long")

    thread = open_thread(Memory(8000), refusal=refusal)
    windows = await thread.ask("read 7")
    assert_promises(windows, "read 7", budget=8000)
    assert [bool(refusal(window)) for window in windows].count(True) == 1
    await assert_remembered(thread, windows[-1])


async def test_another_error_is_raised_at_once(open_thread):
    thread = open_thread(Memory(BUDGET), refusal=lambda window: (401, "Incorrect API key."))
    with pytest.raises(Exception, match="Incorrect API key"):
        await thread.ask(showing("Look.", 1))
    assert len(thread.windows) == 1


async def test_a_recovery_that_did_not_help_is_forgotten(open_thread):
    faults = []
    thread = open_thread(Memory(20_000), refusal=lambda window: faults and faults[0])
    await thread.ask(showing("Look.", 1))
    faults.append((413, "Request Entity Too Large"))
    with pytest.raises(Exception, match="Too Large"):
        await thread.ask("Again.")
    assert shades_in(thread.windows[-1]) == []
    faults.clear()
    assert shades_in((await thread.ask("Again."))[-1]) == [1]


class NoDigest:
    async def write(self, material):
        return ""


def small_talk(turn):
    return f"Remark {turn}. " + " ".join(f"word{turn}x{n}" for n in range(40))


@pytest.mark.parametrize("restarting", [False, True])
async def test_messages_are_found_by_meaning_and_embedded_and_stored_once(open_thread, restarting):
    embedder = SimulatedEmbedder([["wifi", "router"]], name="the-embedder")
    thread = open_thread(Memory(2000, embedder=embedder, digest_writer=NoDigest()))
    await thread.ask("read 1")
    await thread.ask("Our router hums.")
    for turn in range(40):
        if restarting:
            thread.restart()
        await thread.ask(small_talk(turn))
    assert "Our router hums." not in "".join(texts(thread.windows[-1]))
    if restarting:
        thread.restart()
    assert "Our router hums." in (await thread.ask("Which wifi?"))[-1][-2].text
    assert "Our router hums." in (await thread.ask("recall wifi"))[-1][-1].text
    await thread.ask("Thanks.")
    assert len(embedder.texts) == len(set(embedder.texts)) > 40
    # Each stored vector names its embedder, wherever and however often it was written.
    assert 40 < (await thread.stored()).count(embedder.name) <= len(embedder.texts)
