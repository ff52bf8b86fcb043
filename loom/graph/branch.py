"""One line of work's view of the state, and how parallel branches' updates are merged."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Any, NoReturn

import attrs

from loom.graph.errors import NodeError, UpdateConflictError, blame

Change = Callable[[Any], Any]

_ABSENT = object()


def applied(change: Change, state: Any, node: str) -> Any:
    try:
        changed = change(state)
    except Exception as error:
        failure = blame(node, error)
        raise failure from failure.__cause__
    if type(changed) is not type(state):
        found, expected = type(changed).__name__, type(state).__name__
        raise NodeError(node, f"its Update gave a {found}, not a {expected}")
    return changed


class Branch:
    """A parallel branch keeps its `changes`, to apply them again after those of its siblings."""

    __slots__ = ("_memo", "changes", "fan", "node", "state")

    def __init__(self, state: Any, node: str | None = None) -> None:
        self.state = state
        self.node = node or ""
        self.changes: list[Change] | None = None if node is None else []
        self.fan: Fan | None = None
        self._memo = (state, 0, state)

    def apply(self, change: Change, node: str) -> None:
        self.state = applied(change, self.state, node)
        if self.changes is not None:
            self.changes.append(change)

    def current(self) -> Any:
        """The state, with what the branches under way have done so far."""
        return self.state if self.fan is None else self.fan.merged(self.state)

    def join(self) -> None:
        if self.fan is not None:
            self.state = self.fan.merged(self.state)
            if self.changes is not None:
                self.changes.append(self.fan.replayed)
            self.fan = None

    def replayed(self, state: Any) -> Any:
        assert self.changes is not None
        start, count, result = self._memo
        if start is not state:
            count, result = 0, state
        for change in self.changes[count:]:
            result = applied(change, result, self.node)
        self._memo = (state, len(self.changes), result)
        return result if self.fan is None else self.fan.replayed(result)


class Fan:
    """The branches of one step.

    `overwritten` maps each field that a branch set outright, before the step was paused or cut
    short, to its node. Its Update is gone, and this is what remains to find conflicts by.
    """

    def __init__(self, branches: Sequence[Branch], overwritten: Mapping[str, str]) -> None:
        self.branches = branches
        self.overwritten = overwritten

    def replayed(self, state: Any) -> Any:
        for branch in self.branches:
            state = branch.replayed(state)
        return state

    def merged(self, base: Any) -> Any:
        state = base
        earlier: list[Branch] = []
        for branch in self.branches:
            alone = branch.current()
            if alone is base:
                if not branch.changes:
                    continue
            elif self.overwritten:
                for field in set_outright(branch, base):
                    if self.overwritten.get(field, branch.node) != branch.node:
                        raise UpdateConflictError(field, [self.overwritten[field], branch.node])
            both = alone if state is base else branch.replayed(state)
            for path in _discarded(base, state, alone, both):
                _check_other_order(path, base, earlier, branch, both)
            state = both
            earlier.append(branch)
        return state


def set_outright(branch: Branch, base: Any) -> Iterator[str]:
    """The fields that the branch changes without reading them."""
    own = branch.current()
    for name, before in (members(base) or {}).items():
        after = getattr(own, name, before)
        if not equal(before, after):
            try:
                probe = copy(base)
                object.__setattr__(probe, name, _Unreadable())
                if equal(getattr(branch.replayed(probe), name), after):
                    yield name
            except Exception:
                continue


class _Unreadable:
    def __repr__(self, *_: object) -> NoReturn:
        raise TypeError("the update reads this field")

    __bool__ = __eq__ = __hash__ = __repr__


def _discarded(base: Any, first: Any, second: Any, both: Any) -> Iterator[tuple[Any, ...]]:
    """Paths where `both` is just what one side alone gives, though the other made a change."""
    if first is second or (first is base and both is second) or (second is base and both is first):
        return
    parts = [members(value) for value in (base, first, second, both)]
    if all(part is not None for part in parts) and type(first) is type(second) is type(both):
        old, a, b, ab = (part or {} for part in parts)
        for key in dict.fromkeys([*_differing(old, b), *_differing(a, ab)]):
            values = (part.get(key, _ABSENT) for part in (old, a, b, ab))
            yield from ((key, *path) for path in _discarded(*values))
    elif not equal(first, second) and (
        (equal(both, second) and not equal(first, base))
        or (equal(both, first) and not equal(second, base))
    ):
        yield ()


def _differing(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> list[Any]:
    changed = [key for key, value in b.items() if a.get(key, _ABSENT) is not value]
    return changed + [key for key in a if key not in b]


def _check_other_order(
    path: tuple[Any, ...], base: Any, earlier: list[Branch], last: Branch, both: Any
) -> None:
    if not equal(_at(Fan(earlier, {}).replayed(last.current()), path), _at(both, path)):
        rivals = [b.node for b in earlier if not equal(_at(b.current(), path), _at(base, path))]
        nodes = [*(rivals or [b.node for b in earlier]), last.node]
        raise UpdateConflictError(".".join(map(str, path)), nodes)


def members(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a dict, an attrs class or a dataclass. None for any other value."""
    if isinstance(value, dict):
        return value
    kind: Any = type(value)
    names = _field_names(kind)
    return {name: getattr(value, name, None) for name in names} if names else None


@lru_cache(maxsize=512)
def _field_names(cls: type) -> tuple[str, ...]:
    fields: Any = (
        attrs.fields(cls) if attrs.has(cls) else getattr(cls, "__dataclass_fields__", {}).values()
    )
    return tuple(field.name for field in fields if field.init)


def _at(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        value = (members(value) or {}).get(key, _ABSENT)
    return value


def equal(a: Any, b: Any) -> bool:
    try:
        return a is b or bool(a == b)
    except (TypeError, ValueError):  # Arrays, for one, have no single answer.
        return False
