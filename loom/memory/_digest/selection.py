"""The pieces that have been chosen for a digest, and what they cost."""

from collections.abc import Iterable

from attrs import Factory, define

from loom.memory._digest.identifiers import identifiers, names_in
from loom.memory._digest.quotes import Quote
from loom.message.counting import estimate_tokens


@define
class Selection:
    """The pieces and names chosen so far, and the estimated tokens that they use."""

    used: int = 0
    chosen: dict[Quote, set[int]] = Factory(dict)
    names: list[str] = Factory(list)
    shown_identifiers: set[str] = Factory(set)
    _steps: list[tuple[Quote, set[int], int]] = Factory(list)

    @classmethod
    def beside(cls, staying: Iterable[Quote]) -> "Selection":
        """An empty selection, for a window that shows these quotes anyway."""
        in_sight = "\n".join(f"{quote.label} {quote.text}" for quote in staying)
        return cls(shown_identifiers={*identifiers(in_sight), *names_in(in_sight)})

    def missing(self, quote: Quote, indexes: Iterable[int]) -> set[int]:
        """The pieces to add, for these to be shown."""
        return quote.with_needs(indexes) - self.chosen.get(quote, set())

    def cost(self, quote: Quote, added: Iterable[int]) -> int:
        label = 0 if quote in self.chosen else quote.label_tokens
        return label + sum(quote.contents[index].tokens for index in added)

    def take(self, quote: Quote, indexes: Iterable[int], limit: float) -> bool:
        """Add these pieces if the total stays within `limit`, and say whether it did."""
        return self.add(quote, self.missing(quote, indexes), limit)

    def add(self, quote: Quote, added: set[int], limit: float) -> bool:
        """As `take`, for exactly these pieces. With none, the quote shows only its label."""
        cost = self.cost(quote, added)
        if self.used + cost > limit:
            return False
        self.used += cost
        for content in (quote.contents[index] for index in added):
            self.shown_identifiers.update(content.identifiers, content.names)
        if quote not in self.chosen:
            self.shown_identifiers.update(identifiers(quote.label), names_in(quote.label))
        self.chosen.setdefault(quote, set()).update(added)
        self._steps.append((quote, added, cost))
        return True

    def take_whole(self, quote: Quote, limit: float) -> bool:
        # Tokens are far shorter than this, so a huge text need not be split to be refused.
        may_fit = len(quote.text) <= 12 * (limit - self.used)
        return may_fit and self.take(quote, range(len(quote.pieces)), limit)

    def add_name(self, name: str, limit: float) -> int:
        """List `name` if the total stays within `limit`, and give the tokens that this took."""
        cost = name_tokens(name)
        if self.used + cost > limit:
            return 0
        self.used += cost
        self.names.append(name)
        return cost

    def give_back(self, tokens: float) -> None:
        """Undo the latest choices of pieces, and then of names, until they have freed `tokens`."""
        while self._steps and tokens > 0:
            quote, added, cost = self._steps.pop()
            if left := self.chosen.pop(quote, set()) - added:
                self.chosen[quote] = left
            tokens -= cost
        while self.names and tokens > 0:
            tokens -= name_tokens(self.names.pop())


def name_tokens(name: str) -> int:
    """The tokens that a name takes in a list."""
    return estimate_tokens(name) + 1
