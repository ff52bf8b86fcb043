"""The store's word index, and ranking by BM25.

Every count is taken among the namespaces searched, so other tenants' values change no score. The
sums are of integers, so SQLite and PostgreSQL agree on them exactly.
"""

import math
from collections import Counter
from collections.abc import Mapping
from hashlib import blake2b
from itertools import islice

from loom.codec import Json
from loom.storage._driver import Sql, integer_rows
from loom.text import iter_terms

Terms = Mapping[int, int]
"""How often a text uses each term. A term is known by its 64-bit hash, which has a fixed size."""

MAX_TERMS = 20_000
"""How many of a text's words are indexed or searched for."""

MAX_MATCHES = 20_000
"""Once a query's rarer terms have this many matches, its commoner terms are not scored."""

TERMS_COST = 50
"""Finding a text's terms takes about this many times as long as decoding it."""

_WHOLE_QUERY = 1_000_000  # What the weights of a query's terms add up to.

# Only one worker can give an entry its length, and that one writes its terms.
_CLAIM = """
    UPDATE loom_entries SET length = given.b FROM ({INTEGER_ROWS}) AS given
    WHERE id = given.a AND length IS NULL RETURNING id"""
_INSERT = """
    INSERT INTO loom_terms SELECT given.b, namespace, id, given.c, length
    FROM ({INTEGER_ROWS}) AS given CROSS JOIN loom_entries WHERE id = given.a"""
_HAS_TERM = "term = given.a AND namespace >= :start AND namespace < :end"
_COUNT = f"""
    SELECT given.a, (SELECT count(*) FROM loom_terms WHERE {_HAS_TERM})
    FROM ({{INTEGER_ROWS}}) AS given"""
# BM25 with k1 = 1.2 and b = 0.75, in thousandths. `given.b` is the term's weight.
_SCORE = f"""
    SELECT entry, sum(given.b * uses * 2200 / (uses * 1000 + 300 + length * :slope / 1000)) AS score
    FROM ({{INTEGER_ROWS}}) AS given CROSS JOIN loom_terms WHERE {_HAS_TERM}
    GROUP BY entry ORDER BY score DESC, entry DESC LIMIT :limit"""


def text_of(key: str, data: Json) -> str:
    """What a search reads of a value: its key, and its field names, strings and numbers."""
    return f"{key}: {_flatten(data)}"


def _flatten(data: Json) -> str:
    if isinstance(data, dict):
        # The codec's tags, such as "$tuple", say nothing about the value.
        labels = ("" if name.startswith("$") else f"{name}: " for name in data)
        return "; ".join(map(str.__add__, labels, map(_flatten, data.values())))
    if isinstance(data, list):
        return ", ".join(map(_flatten, data))
    return "" if data is None else str(data)


def count_terms(text: str) -> Terms:
    counts = Counter(islice(iter_terms(text), MAX_TERMS))
    return {_hash(term): uses for term, uses in counts.items()}


def _hash(term: str) -> int:
    digest = blake2b(term.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def save_terms(sql: Sql, entries: Mapping[int, Terms]) -> None:
    """Index these entries, except any that were deleted or indexed meanwhile."""
    lengths = [(entry, sum(terms.values())) for entry, terms in entries.items()]
    claimed = sql(_CLAIM, integer_rows(lengths))
    rows = [(entry, term, uses) for (entry,) in claimed for term, uses in entries[entry].items()]
    if rows:
        sql(_INSERT, integer_rows(rows))


def rank_by_words(
    sql: Sql, span: Mapping[str, bytes], query: Terms, *, values: int, length: int, limit: int
) -> dict[int, float]:
    """Score the best entries. One of average length that has each term once scores 1.

    Args:
        sql: Runs the statements.
        span: The `start` and `end` of the namespaces to search.
        query: The terms to look for.
        values: How many searchable values those namespaces hold.
        length: How many terms those values have in all.
        limit: The most entries to return.
    """
    counts = sql(_COUNT, {**span, **integer_rows([[term] for term in query])})
    # Terms that no value has count too: matching "the" alone is a small part of a long question.
    rarity = {term: math.log1p((max(values - n, 0) + 0.5) / (n + 0.5)) for term, n in counts}
    scale = _WHOLE_QUERY / (sum(rarity.values()) or 1)
    weights: list[tuple[int, int]] = []
    matches = 0
    for count, term in sorted((count, term) for term, count in counts if count):
        matches += count
        if weights and matches > MAX_MATCHES:
            break
        weights.append((term, math.ceil(rarity[term] * scale)))
    if not weights:
        return {}
    given = {**integer_rows(weights), "slope": 900_000 * values // length, "limit": limit}
    return {entry: int(score) / _WHOLE_QUERY for entry, score in sql(_SCORE, {**span, **given})}
