"""An inverted index of a growing log: for each term, the messages that hold it."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from struct import Struct
from threading import RLock
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from loom.codec import Lineage, Log
from loom.memory._inner_calls import searched_text
from loom.message import Message
from loom.text import iter_terms

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

# A posting is one number: a message's position times this, plus how often it holds the term.
_COUNTS = 16
_POSTING = Struct("I")
# The terms are spread over many dicts, because one large dict holds the GIL while it grows.
_SHARDS = 64


Numbers: TypeAlias = "NDArray[numpy.int64]"


class Postings(NamedTuple):
    """The positions of the messages that hold one term, in order, and how often each does."""

    positions: Numbers
    counts: Numbers


class Index:
    """The terms of a log's messages. Hold `lock` while you use it.

    Logs of different lengths share one index, so each reader says how many messages it can see.
    The data is kept in bytes and arrays, which are small and which the garbage collector skips.
    """

    def __init__(self) -> None:
        self.lock = RLock()
        self._shards: defaultdict[int, dict[str, bytes | bytearray]] = defaultdict(dict)
        self._vocabulary = bytearray(b"\n")  # Each term on a line, in order of first use.
        self._terms_before = array("q", [0])  # By position: the terms in all earlier messages.

    def __len__(self) -> int:
        return len(self._terms_before) - 1

    def add(self, message: Message) -> None:
        """Index the log's next message."""
        position = len(self)
        counts = Counter(iter_terms(searched_text(message)))
        once = _POSTING.pack(position * _COUNTS + 1)
        for term, count in counts.items():
            posting = _POSTING.pack(position * _COUNTS + min(count, _COUNTS - 1))
            shard = self._shards[hash(term) % _SHARDS]
            earlier = shard.get(term)
            if earlier is None:
                # Most identifiers never come again, so those of one message share their bytes.
                shard[term] = once if count == 1 else posting
                self._vocabulary += f"{term}\n".encode()
            elif isinstance(earlier, bytearray):
                earlier += posting
            else:
                shard[term] = bytearray(earlier + posting)
        self._terms_before.append(self._terms_before[-1] + counts.total())

    def size(self, start: int, stop: int) -> int:
        """How many terms the messages from `start` up to `stop` hold, repeats included."""
        return self._terms_before[stop] - self._terms_before[start]

    def postings(self, term: str, length: int) -> Postings:
        """The messages that hold `term`, among the first `length`."""
        import numpy

        packed = bytes(self._shards[hash(term) % _SHARDS].get(term, b""))
        postings = numpy.frombuffer(packed, numpy.uint32).astype(numpy.int64)
        postings = postings[: postings.searchsorted(length * _COUNTS)]
        return Postings(postings // _COUNTS, postings % _COUNTS)

    def sizes(self, length: int) -> Numbers:
        """How many terms each of the first `length` messages holds."""
        import numpy

        totals: Numbers = numpy.frombuffer(self._terms_before[: length + 1], numpy.int64)
        return totals[1:] - totals[:-1]

    def terms_containing(self, part: str) -> Iterator[str]:
        """The longer terms that have `part` in them, in order of first use."""
        vocabulary, wanted, end = self._vocabulary, part.encode(), 0
        while (found := vocabulary.find(wanted, end)) >= 0:
            start, end = vocabulary.rfind(b"\n", 0, found) + 1, vocabulary.find(b"\n", found)
            if end - start > len(wanted):
                yield vocabulary[start:end].decode()


_indexes: WeakKeyDictionary[Lineage, Index] = WeakKeyDictionary()


def index_of(log: Log[Message]) -> Index:
    """The index that `log` shares with the logs it grew from. It may lack the newest messages."""
    return _indexes.setdefault(log.lineage, Index())
