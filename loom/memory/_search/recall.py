"""What a model's `recall` tool answers.

Only Loom's labels start a line. Every quoted line starts with "> ", so that no text can pass for
another speaker's.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from anyio import to_thread

from loom.memory._conversation import Conversation
from loom.memory._digest.quotes import Kind, Quote, best_pieces
from loom.memory._digest.sources import Numbered
from loom.memory._files.recalled import RecalledFiles, recalled_files
from loom.memory._inner_calls import InnerCall
from loom.memory._ledger import reference
from loom.memory._search.words import Match, search_words
from loom.memory._window import has_files
from loom.message import (
    Assistant,
    Block,
    BudgetError,
    FileTooLargeError,
    Media,
    Message,
    Opaque,
    Text,
    ToolResult,
    User,
)
from loom.message.clip import block_text
from loom.message.counting import estimate_tokens
from loom.message.history import exchange_start
from loom.text import iter_terms

if TYPE_CHECKING:
    from loom.memory._memory import Memory

RECALL_DESCRIPTION = (
    "Read earlier messages of this conversation that were clipped or are no longer shown. "
    "Give a reference such as m12 to read that message whole, or words or an identifier to search."
)
"""The description to give a model for a `recall` tool of your own."""

_NO_SUCH_PAGE = "There is no page"
_FILES_SHARE = 0.85  # of the room; a compaction would clip a result with much more
_MATCHES = 12
_INNER_MATCHES = 3  # for each message
_CANDIDATES = 4 * _MATCHES  # Earlier searches are among them, and are then left out.
_LEAST_PAGE_TOKENS = 50
_LEAST_PAGE_CHARACTERS = 160  # Half a page is longer than any label, so no label is cut.
_LEAST_MATCH_TOKENS = 120
_LONGEST_END = 160  # characters
_FRAGMENT_REACH = 150  # characters on each side of a match
_WORDS_TO_LOCATE = 8
# Where a page may end, best first: before a label, then after a line, a sentence or a word.
_PAGE_ENDS = ("\n[", "\n", ". ", "。", " ")


def recall_page(
    conversation: Conversation, query: str, page: int = 1, *, tokens: int = 1000
) -> str:
    """The answer for a `recall` tool, as text. It searches by words, in the calling thread.

    Args:
        conversation: What to search.
        query: A reference such as "m12", which gives that message whole, or words to search for.
        page: Which page of a long answer to give, counting from 1.
        tokens: About how large a page is.
    """
    is_search = conversation.referenced(query) is None
    found = search_words(conversation.messages, query, _CANDIDATES) if is_search else []
    return _answer(conversation, found, query, page, tokens)


async def recall_blocks(
    memory: "Memory", conversation: Conversation, query: str, page: int = 1, *, tokens: int = 1000
) -> tuple[Block, ...]:
    """As `recall_page`, but with `memory`'s search, and without holding up the event loop.

    The pages of a reference are followed by that message's images, recordings and documents, as
    many on each as `memory`'s budget has room for. They are not counted in `tokens`.
    """
    named = conversation.referenced(query)
    found = await memory.matches(conversation, query, limit=_CANDIDATES) if named is None else ()
    text = await to_thread.run_sync(_answer, conversation, found, query, page, tokens)
    if not named or not has_files([named[0][1]]):
        return (Text(text),)
    files = await to_thread.run_sync(_files_of, memory, conversation, named[0], text)
    is_file_page = 1 <= page <= len(files.groups)
    lines, group = [text], files.groups[page - 1] if is_file_page else ()
    if is_file_page and text.startswith(_NO_SUCH_PAGE):
        lines = [f"[More files of {reference(named[0][0])}.]"]
    if page == 1 or (is_file_page and not group):
        lines += files.remarks
    if is_file_page and page < len(files.groups):
        lines.append(f"[Ask for page {page + 1} to see more of its files.]")
    return (Text("\n".join(lines)), *group)


def _files_of(
    memory: "Memory", conversation: Conversation, named: Numbered, page: str
) -> RecalledFiles:
    layout, (number, message) = conversation.view.layout, named
    try:
        room = memory.budget - memory.least(conversation, instructions=layout.instructions)
    except (BudgetError, FileTooLargeError):
        room = 0
    room = int(room * _FILES_SHARE) - estimate_tokens(page)
    position = layout.position(number) or 0
    return recalled_files(layout, position, message, memory.token_counter, room)


def _answer(
    conversation: Conversation, found: Sequence[Match], query: str, page: int, tokens: int
) -> str:
    named = conversation.referenced(query)
    if named is None:
        matches = [match for match in found if not _is_recall(conversation, match.position)]
        room = max(tokens // 6, _LEAST_MATCH_TOKENS)
        passages = []
        for match in matches[:_MATCHES]:
            ((number, message),) = conversation.numbered([match.position])
            wanted = query if match.strength else match.passage or query
            passages += _excerpts(number, message, wanted, room)
        text = "\n".join(passages) or "Nothing in this conversation matches."
    else:
        passages = [
            _passage(number, author, text)
            for number, message in named
            for author, text in (_texts_by_author(message) | _inner_texts(message)).items()
        ]
        text = "\n".join(passages) or "That message was removed from this conversation."
    return _page(text, page, tokens)


def _is_recall(conversation: Conversation, position: int) -> bool:
    """Whether this is an earlier search or its answer, which would match every later one."""
    log = conversation.messages
    message, caller = log[position], log[exchange_start(log, position)]
    calls = caller.tool_calls if isinstance(caller, Assistant) else ()
    if isinstance(message, ToolResult):
        calls = tuple(call for call in calls if call.id == message.call_id)
    return bool(calls) and all(call.name == "recall" for call in calls)


def _texts_by_author(message: Message) -> dict[str, str]:
    """What the speaker said, apart from what they attached, which someone else may have written."""
    speaker = message.role.value
    if isinstance(message, User) and message.note:
        speaker = "note"
    elif isinstance(message, ToolResult) and message.is_error:
        speaker = "tool error"
    texts: dict[str, list[str]] = {}
    for block in message.content:
        if text := block_text(block):
            author = "attachment" if isinstance(block, Media | Opaque) else speaker
            texts.setdefault(author, []).append(text)
    return {author: "\n".join(parts) for author, parts in texts.items()} or {speaker: ""}


def _inner_texts(message: Message) -> dict[str, str]:
    """The calls that a tool made to other tools, each under a label of its own."""
    calls = enumerate(InnerCall.all_in(message), 1)
    return {f"tool, inner call {count}": call.text for count, call in calls}


def _best_inner_texts(message: Message, query: str) -> dict[str, str]:
    """The inner calls that hold the query itself, or else the rarest of its terms."""
    texts, wanted = _inner_texts(message), set(iter_terms(query))
    shared = {label: wanted.intersection(iter_terms(text)) for label, text in texts.items()}
    holders = Counter(term for found in shared.values() for term in found)
    scores = {
        label: (bool(_locate(texts[label], query.strip())), sum(1 / holders[t] for t in found))
        for label, found in shared.items()
    }
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:_INNER_MATCHES]
    return {label: texts[label] for label in best if any(scores[label])}


def _passage(number: int, label: str, text: str) -> str:
    # splitlines knows every character that can start a new line, such as \r and U+2028.
    return "\n> ".join([f"[{reference(number)} {label}]", *text.splitlines()])


def _excerpts(number: int, message: Message, query: str, tokens: int) -> list[str]:
    """The parts of a message that match `query`. A match by meaning shares no word with it."""
    texts = _texts_by_author(message) | _best_inner_texts(message, query)
    if len(texts) > 1:
        texts = {author: text for author, text in texts.items() if _mentions(text, query)} or texts
    return [_excerpt(number, author, text, query, tokens) for author, text in texts.items()]


def _excerpt(number: int, author: str, text: str, query: str, tokens: int) -> str:
    """The whole sentences, lines or records that match best, unless those are too long to quote."""
    quote = Quote(number, Kind.OTHER, author, text)
    chosen = best_pieces(quote, query, tokens)
    hit = _locate(text, query.strip())
    if not hit and not _mentions(quote.excerpt(chosen), query):
        hit = next(_locate_words(text, query), None)
    if hit and len(chosen) < len(quote.pieces):
        # Those pieces were chosen by whole terms. They may be near misses, such as other paths in
        # the same folder, and may lack the piece that holds a part of an identifier.
        wanted = hit[0].casefold()
        holders = [i for i, piece in enumerate(quote.pieces) if wanted in piece.text.casefold()]
        if holders:
            chosen = quote.with_needs(chosen.intersection(holders) or holders[:1])
    if chosen:
        # The two ends of a text often say how a call went, or what the rest was pasted for.
        ends = {0: quote.pieces[0], len(quote.pieces) - 1: quote.pieces[-1]}
        chosen |= {
            i
            for i, end in ends.items()
            if len(end.text) <= _LONGEST_END and end.parent is None and not end.is_row
        }
    shown = quote.excerpt(chosen)
    if chosen and estimate_tokens(shown) <= 2 * tokens:
        return _passage(number, author, shown)
    middle = hit.start() if hit else 0
    start, end = max(middle - _FRAGMENT_REACH, 0), middle + 2 * _FRAGMENT_REACH
    fragment = "… " * (start > 0) + text[start:end] + " …" * (end < len(text))
    return _passage(number, f"{author}, cut from a longer passage", fragment)


def _mentions(text: str, query: str) -> bool:
    return not set(iter_terms(query)).isdisjoint(iter_terms(text))


def _locate(text: str, phrase: str) -> re.Match[str] | None:
    return re.search(re.escape(phrase[:_FRAGMENT_REACH]), text, re.IGNORECASE)


def _locate_words(text: str, query: str) -> Iterator[re.Match[str]]:
    """Where the query's terms are in `text`. The longest say most, so they come first."""
    longest = sorted(dict.fromkeys(iter_terms(query)), key=len, reverse=True)[:_WORDS_TO_LOCATE]
    return filter(None, (_locate(text, term) for term in longest))


def _page(text: str, page: int, tokens: int) -> str:
    """One page of `text`, which holds labels and quoted lines."""
    ends = list(_page_ends(text, max(tokens, _LEAST_PAGE_TOKENS)))
    if not 1 <= page <= len(ends):
        return f"{_NO_SUCH_PAGE} {page}. The pages are 1 to {len(ends)}."
    if len(ends) == 1:
        return text
    start = ends[page - 2] if page > 1 else 0
    shown = text[start : ends[page - 1]]
    if page > 1 and not shown.startswith("\n["):
        label_start = text.rfind("\n[", 0, start) + 1
        label = text[label_start : text.index("]", label_start)]
        mid_line = not shown.startswith("\n")
        shown = (
            f"{label}, continued mid-line]\n> {shown}"
            if mid_line
            else f"{label}, continued]{shown}"
        )
    more = f" Ask for page {page + 1} to read on." if page < len(ends) else ""
    return f"{shown.lstrip()}\n[Page {page} of {len(ends)}.{more}]"


def _page_ends(text: str, tokens: int) -> Iterator[int]:
    """Where each page stops. A line break there belongs to the next page."""
    step = max(len(text) // 50, 200)
    sample = "".join(text[at : at + 200] for at in range(0, len(text), step))
    size = max(tokens * len(sample) // estimate_tokens(sample), _LEAST_PAGE_CHARACTERS)
    start = 0
    while len(text) - start > size:
        least, most = start + size // 2, start + size
        start = most
        for mark in _PAGE_ENDS:
            if (at := text.rfind(mark, least, most)) >= 0:
                start = at if mark.startswith("\n") else at + len(mark)
                break
        yield start
    yield len(text)
