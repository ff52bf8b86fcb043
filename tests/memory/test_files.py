import threading

import pytest
from attrs import evolve

from loom.errors import ConfigError
from loom.llm import (
    ContextOverflowError,
    FileRefusedError,
    RateLimitError,
    RequestTooLargeError,
)
from loom.memory import (
    BudgetError,
    Conversation,
    Memory,
    RequestLimits,
    Summarizer,
    SummarizerConfig,
    recall_blocks,
    trigger_summary_on_fraction,
)
from loom.message import (
    Assistant,
    Document,
    FileTooLargeError,
    Image,
    Media,
    System,
    Text,
    ToolCall,
    ToolResult,
    User,
    _files,
    count_tokens,
    validate,
)
from loom.message.counting import DEFAULT_COUNTER
from loom.testing import ScriptedModel
from tests.message.files import encoded, pdf, picture

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(autouse=True)
def _on_one_backend(anyio_backend):
    pass


def files_in(window):
    return [block for message in window for block in message.content if isinstance(block, Media)]


def names_in(window):
    return [file.name for file in files_in(window)]


class Chat:
    """A loop of one's own, restarted from JSON at each turn, on a simulated provider.

    The provider refuses files with "bad" in their names, and requests over its limits.
    """

    def __init__(self, memory=None, *, size=10**9, tokens=10**9, points=False):
        self.memory, self.conversation = memory or Memory(100_000), Conversation()
        self.size, self.tokens, self.points = size, tokens, points

    def check(self, window):
        validate(window)
        assert count_tokens(window, DEFAULT_COUNTER) <= self.memory.budget
        if sum(len(file.data or "") for file in files_in(window)) > self.size:
            raise RequestTooLargeError("too large")
        for file in files_in(window):
            if "bad" in file.name:
                error = FileRefusedError("refused")
                error.file = file if self.points else None
                raise error
        if count_tokens(window, DEFAULT_COUNTER) > self.tokens:
            raise ContextOverflowError("too long")

    async def turn(self, *messages):
        """Returns how many calls failed. `sent` is then the window that was accepted."""
        stored = Conversation.from_json(self.conversation.to_json())
        conversation = await self.memory.fit(stored.append(*messages))
        for failures in range(20):
            try:
                self.check(conversation.window)
            except (FileRefusedError, RequestTooLargeError, ContextOverflowError) as error:
                conversation = await self.memory.recover(conversation, error)
            else:
                self.sent = conversation.window
                assert Conversation.from_json(conversation.to_json()).window == self.sent
                self.conversation = conversation.append(Assistant("Done."))
                return failures
        pytest.fail("recovery does not end")

    async def recall(self, query, page=1):
        blocks = await recall_blocks(self.memory, self.conversation, query, page)
        return await self.turn(User("Look again."), *tool_round(blocks))


def tool_round(blocks):
    return Assistant([ToolCall("c", "look")]), ToolResult(blocks, "c")


@pytest.mark.parametrize(
    "messages",
    [
        lambda file: [User([Text("See?"), file])],
        lambda file: [User([file], pinned=True), User("See?")],
        lambda file: [User("See?"), *tool_round([file])],
    ],
    ids=["request", "pin", "result"],
)
async def test_a_refused_file_costs_one_call_and_no_good_file(messages):
    chat, bad = Chat(), picture("bad.png")
    await chat.turn(User([picture("good.png")], pinned=True))
    assert await chat.turn(*messages(bad)) == 1
    assert names_in(chat.sent) == ["good.png"]
    assert any('"bad.png" is left out: the provider refused it' in m.text for m in chat.sent)
    assert bad in files_in(chat.conversation.messages)

    assert await chat.turn(User("Hello?")) == 0
    assert await chat.turn(User("Again."), *tool_round([bad])) == 0
    chat.conversation = (await chat.memory.compact(chat.conversation)).forget()
    assert await chat.turn(User("Hello?")) == 0
    assert names_in(chat.sent) == ["good.png"]


@pytest.mark.parametrize("at", range(4))
async def test_the_bad_one_of_four_new_files_is_found(at):
    names = [f"{'bad' if n == at else 'good'}{n}.png" for n in range(4)]
    chat = Chat()
    assert await chat.turn(User([picture(name) for name in names])) == at + 1
    assert names_in(chat.sent) == [name for name in names if "good" in name]


async def test_a_file_that_looks_damaged_is_suspected_first():
    chat, damaged = Chat(), Image(data=encoded(b"<html>"), name="bad.png")
    assert await chat.turn(User([*(picture(f"{n}.png") for n in range(12)), damaged])) == 1
    assert len(files_in(chat.sent)) == 12


async def test_files_that_the_provider_points_to_go_and_no_others():
    chat = Chat(points=True)
    names = ["1.png", "bad1.png", "2.png", "bad2.png", "3.png"]
    assert await chat.turn(User([picture(name) for name in names])) == 2
    assert names_in(chat.sent) == ["1.png", "2.png", "3.png"]


@pytest.mark.parametrize("points", [False, True])
async def test_a_model_that_takes_no_images_costs_few_calls(points):
    chat = Chat(points=points)
    assert await chat.turn(User([picture(f"bad{n}.png") for n in range(40)])) <= 5
    assert await chat.turn(User("Hello?")) == 0


async def test_a_good_file_among_bad_ones_can_be_recalled_alone():
    chat = Chat()
    await chat.turn(User([picture("bad1.png"), picture("good.png"), picture("bad2.png")]))
    assert "Recall m0" in chat.sent[0].text
    assert await chat.recall("m0") == 1
    assert "page 2" in chat.sent[-1].text
    assert await chat.recall("m0", 2) == 0
    assert names_in(chat.sent) == ["good.png"]


async def test_an_old_link_that_expired_does_not_cost_the_new_file():
    chat, link = Chat(), Image(url="https://example.com/1.png", name="bad.png")
    chat.conversation = Conversation([User([link, picture("old.png")]), Assistant("Seen.")])
    assert await chat.turn(User([picture("new.png")])) == 2
    assert names_in(chat.sent) == ["old.png", "new.png"]


async def test_a_user_who_sends_a_refused_file_again_gets_another_try():
    chat, file = Chat(), picture("bad.png")
    await chat.turn(User([file]))
    assert await chat.turn(User([evolve(file, name="accepted-now.png")])) == 0
    assert names_in(chat.sent) == ["accepted-now.png"]


async def test_a_refused_text_file_stays_out_after_it_is_redacted():
    chat = Chat()
    await chat.turn(User([Document(data=encoded(b"pin 4711"), media_type="text/csv", name="bad")]))
    chat.conversation = chat.conversation.redact("4711")
    assert await chat.turn(User("Hello?")) == 0


async def test_a_size_limit_is_learned_from_one_refusal():
    chat, failures = Chat(size=70_000), 0
    for n in range(20):
        failures += await chat.turn(User([picture(f"{n}.png", padding=7000)]))
        assert names_in(chat.sent)[-1] == f"{n}.png"
    assert failures == 1
    assert await chat.recall("m0") == 0
    assert names_in(chat.sent)[-1] == "0.png"


async def test_one_huge_new_file_does_not_cost_the_old_ones():
    chat = Chat(size=70_000)
    await chat.turn(User([picture("old.png")]))
    assert await chat.turn(User([picture("huge.png", padding=90_000), picture("new.png")])) == 2
    assert names_in(chat.sent) == ["old.png", "new.png"]


@pytest.mark.parametrize(
    ("limits", "make", "most"),
    [
        (RequestLimits(bytes=100_000), lambda name: picture(name, padding=7000), 10),
        (RequestLimits(images=6), picture, 6),
        (RequestLimits(), lambda name: picture(name, (2100, 10)), 20),
        (RequestLimits(pages=10), lambda name: pdf(2, name), 5),
    ],
    ids=["bytes", "images", "large images", "pages"],
)
async def test_the_oldest_files_make_room_before_a_limit_is_passed(limits, make, most):
    chat, changes, last = Chat(Memory(1_000_000, limits=limits)), 0, ()
    for n in range(30):
        await chat.turn(User([make(str(n))]))
        assert len(files_in(chat.sent)) <= most
        assert names_in(chat.sent)[-1] == str(n)
        changes += chat.sent[: len(last)] != last
        last = chat.sent
    assert 0 < changes <= 2 * 30 // most  # Each one costs the prompt cache.


async def test_an_overflow_compacts_harder_until_the_window_is_taken():
    chat = Chat(tokens=2000)
    chat.conversation = Conversation(
        kind(f"Remark {n} is about parcel PX-{n}. " * 9)
        for n in range(100)
        for kind in (User, Assistant)
    )
    assert 1 <= await chat.turn(User("Hello?")) <= 3
    assert await chat.turn(User("Thanks.")) == 0


async def test_an_overflow_is_remembered_and_still_leaves_room_for_a_long_request():
    chat = Chat(Memory(8000), tokens=3000)
    failures = [await chat.turn(User(f"Parcel PX-{n} is late. " * 50)) for n in range(40)]
    assert sum(failures) == 1
    chat.tokens = 8000
    assert await chat.turn(User("A long story. " * 1200)) == 0


async def test_a_file_that_overflows_the_model_is_left_out_of_the_request():
    chat = Chat(tokens=20_000)
    assert await chat.turn(System("Be brief."), User([Text("Read it."), pdf(20)])) == 1
    assert "Read it." in chat.sent[-1].text and "too large" in chat.sent[-1].text


@pytest.mark.parametrize(
    "error",
    [
        RateLimitError(),
        KeyError(),
        FileRefusedError(),
        RequestTooLargeError(),
        ContextOverflowError(),
    ],
    ids=repr,
)
async def test_an_error_that_nothing_can_mend_is_raised_as_it_is(error):
    memory = Memory(1000)
    with pytest.raises(type(error)) as raised:
        await memory.recover(await memory.fit(Conversation([User("Hello?")])), error)
    assert raised.value is error


async def test_a_file_that_can_never_fit_is_named():
    memory = Memory(32_000, limits=RequestLimits(bytes=50_000))
    long, heavy = Conversation([User([pdf(60)])]), Conversation([User([picture(padding=50_000)])])
    with pytest.raises(BudgetError, match=r"lease.pdf.*180003 tokens for 60 pages"):
        memory.least(long)
    with pytest.raises(BudgetError, match=r"lease\.pdf"):
        await memory.fit(long)
    with pytest.raises(FileTooLargeError, match=r"a\.png.*50,000"):
        memory.least(heavy)
    with pytest.raises(FileTooLargeError):
        await memory.fit(heavy)
    for given_up in (long, heavy):
        assert not files_in((await memory.fit(given_up.append(User("Hello?")))).window)
    with pytest.raises(ConfigError, match="positive"):
        RequestLimits(images=0)


async def test_an_old_pinned_file_that_no_longer_fits_is_left_out():
    chat = Chat(Memory(32_000))
    chat.conversation = Conversation([User([Text("Ours."), pdf(60)], pinned=True), Assistant("Ok")])
    assert chat.memory.least(chat.conversation.append(User("Hello?"))) < 100
    assert await chat.turn(User("Hello?")) == 0
    assert any("Ours." in m.text and "left out" in m.text for m in chat.sent)


async def test_a_long_request_does_not_cost_a_pinned_file():
    conversation = Conversation([User([pdf(10)], pinned=True), Assistant("Ok"), User("no " * 4000)])
    with pytest.raises(BudgetError, match="shorten the request"):
        await Memory(32_000).fit(conversation)


async def test_recalled_files_come_in_pages_that_fit():
    chat = Chat(Memory(32_000))
    files = [pdf(7, "a.pdf"), pdf(60, "long.pdf"), pdf(7, "b.pdf")]
    chat.conversation = Conversation([User(files), Assistant("Seen.")])
    await chat.turn(User("Hello?"))
    await chat.recall("m0")
    assert names_in(chat.sent) == ["a.pdf"]
    assert '"long.pdf" cannot be shown: it is too large' in chat.sent[-1].text
    await chat.recall("m0", 2)
    assert names_in(chat.sent) == ["b.pdf"]


async def test_a_summarizer_that_refuses_files_reads_their_names():
    def summarize(request):
        if files_in(request):
            raise FileRefusedError("no images")
        return Assistant("They sent a photo.")

    config = SummarizerConfig(triggers=[trigger_summary_on_fraction(0.9)])
    chat = Chat(Memory(8000, summarizer=Summarizer(ScriptedModel([summarize] * 3), config)))
    await chat.turn(User([picture("good.png"), picture("bad.png")]))
    await chat.turn(User("Hello?"))
    await chat.turn(User("Thanks."))
    compacted = await chat.memory.compact(chat.conversation)
    assert "They sent a photo." in compacted.window[0].text


async def test_fit_reads_files_away_from_the_event_loop(monkeypatch):
    threads, read = [], _files._read
    monkeypatch.setattr(_files, "_read", lambda f: threads.append(threading.get_ident()) or read(f))
    chat = Chat()
    await chat.turn(User([pdf(1, "first.pdf")], pinned=True))
    chat.conversation = await chat.memory.compact(chat.conversation)
    await chat.turn(User([pdf(1, "second.pdf")]))
    assert threads and threading.get_ident() not in threads
