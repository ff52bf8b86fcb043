"""Choosing the files to give up after a provider has refused a request. There is no I/O here.

A provider seldom says which file it means, so recovery is a short list of guesses, the least
costly first. Each guess is undone when the next is tried, and the one that succeeds stays.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from math import ceil
from typing import Literal

from attrs import evolve, frozen

from loom.llm import (
    FileRefusedError,
    InvalidRequestError,
    ModelError,
    RequestTooLargeError,
    classify_error,
)
from loom.memory._files.limits import ShownFile, first_to_go, shown_files, total_size, withholding
from loom.memory._layout import Layout, Reason, Trial, Withheld
from loom.message import Image, Media, Message, file_facts
from loom.message.history import find_request

_GROUPS = 4  # With up to this many new files, the refused one is found exactly.
# Claude's limits on one file.
_LONGEST_SIDE = 8000
_LARGEST_IMAGE = 5 * 2**20
_MOST_PAGES = 100


@frozen
class _Guess:
    """Files to leave out.

    Attributes:
        byte_limit: The most bytes of files that later requests should hold.
        is_certain: The provider pointed to them, so a later guess does not bring them back.
    """

    files: Sequence[ShownFile]
    byte_limit: int | None = None
    is_certain: bool = False


def diagnosis(log: Sequence[Message], layout: Layout, error: Exception) -> ModelError | None:
    """What `error` means, as one of Loom's errors.

    A provider may refuse a file in words that Loom does not know. So if a rejected request holds
    a file from an earlier turn that also got no reply, that file is suspected.
    """
    cause = classify_error(error)
    if type(cause) is not InvalidRequestError:
        return cause
    request, trial = find_request(log) or 0, layout.trial
    is_searching = trial and (trial.at, trial.fault) == (layout.number(len(log)), "file")
    if is_searching or any(f.is_new and f.position < request for f in shown_files(log, layout)):
        return FileRefusedError(str(cause))
    return cause


def next_guess(
    log: Sequence[Message], layout: Layout, error: FileRefusedError | RequestTooLargeError
) -> Layout | None:
    """The layout to try after `error`, or None if no guess is left."""
    fault: Literal["file", "size"] = "file" if isinstance(error, FileRefusedError) else "size"
    now, trial, tried = layout.number(len(log)), layout.trial, tuple[str, ...]()
    if trial and (trial.at, trial.fault) == (now, fault):
        standing = tuple(entry for entry in layout.withheld if entry not in trial.withheld)
        layout, tried = evolve(layout, withheld=standing, byte_limit=trial.byte_limit), trial.tried
    files = shown_files(log, layout)
    if isinstance(error, FileRefusedError):
        guesses = _culprits(files, error, patient=len(tried) < _GROUPS)
    else:
        guesses = _savings(first_to_go(log, files))
    for guess in guesses:
        name = _name_of(guess)
        if not guess.files or name in tried:
            continue
        if fault == "size":
            entries = tuple(file.withheld("room") for file in guess.files)
        else:
            entries = _blamed(guess.files, files, through=now - 1)
        to_undo = () if guess.is_certain else entries
        return evolve(
            withholding(log, layout, entries),
            trial=Trial(now, fault, (*tried, name), to_undo, layout.byte_limit),
            byte_limit=guess.byte_limit or layout.byte_limit,
        )
    return None


def _name_of(guess: _Guess) -> str:
    files = sorted((file.number, file.facts.fingerprint) for file in guess.files)
    return sha256(repr(files).encode()).hexdigest()[:12]


def _accepted(files: Sequence[ShownFile]) -> set[str]:
    """The fingerprints of the files that a model has replied to."""
    return {file.facts.fingerprint for file in files if not file.is_new}


def _blamed(
    going: Sequence[ShownFile], files: Sequence[ShownFile], through: int
) -> tuple[Withheld, ...]:
    """Entries for the files of a guess. Only a file that is blamed alone is given up for good."""
    fingerprints = sorted({file.facts.fingerprint for file in going})
    is_proven = len(fingerprints) == 1 and fingerprints[0] not in _accepted(files)
    reason: Reason = "refused" if is_proven else "suspect"
    return tuple(Withheld(fingerprint, reason, through) for fingerprint in fingerprints)


def _culprits(
    files: Sequence[ShownFile], error: FileRefusedError, *, patient: bool
) -> Iterator[_Guess]:
    """Guesses at the files that a provider cannot take.

    A provider may refuse them all, and point to one at a time. That is followed while `patient`.
    """
    accepted = _accepted(files)
    untried = [file for file in files if file.facts.fingerprint not in accepted]
    # With no new file, a link has expired or the model has changed.
    candidates = untried or list(files)
    of_kind = [file for file in files if type(file.block) is error.kind]
    suspects = [file for file in candidates if file in of_kind] or of_kind or candidates

    if named := [file for file in files if _is_named(file.block, error)]:
        yield _Guess(named if patient else [*named, *suspects], is_certain=True)
    faulty = [file for file in candidates if _looks_faulty(file)]
    yield _Guess(faulty if len(faulty) < len(candidates) else ())
    step = ceil(len(suspects) / _GROUPS) or 1
    for start in range(0, len(suspects), step):
        yield _Guess(suspects[start : start + step])
    yield _Guess(suspects)
    yield _Guess(untried)
    yield _Guess([file for file in files if not file.facts.size])
    yield _Guess([file for file in files if file.facts.fingerprint in accepted])
    yield _Guess(files)


def _is_named(file: Media, error: FileRefusedError) -> bool:
    if error.file is not None:
        return file_facts(file).fingerprint == file_facts(error.file).fingerprint
    return file.url is not None and file.url in (
        word.strip("'\".,()") for word in str(error).split()
    )


def _looks_faulty(file: ShownFile) -> bool:
    facts, block = file.facts, file.block
    if not facts.size:
        return False
    if isinstance(block, Image):
        return not facts.pixels or max(facts.pixels) > _LONGEST_SIDE or facts.size > _LARGEST_IMAGE
    return block.media_type == "application/pdf" and not 0 < (facts.pages or 0) <= _MOST_PAGES


def _savings(files: Sequence[ShownFile]) -> Iterator[_Guess]:
    """Guesses at the files that make a request too large. `files` has the first to go first."""
    total = total_size(files)
    old = [file for file in files if not file.is_new and file.facts.size]
    new = sorted((file for file in files if file.is_new), key=lambda file: -file.facts.size)
    for target in (total // 2, total // 4, 0):
        going = _until(old, total, target)
        yield _Guess(going, byte_limit=max(total - total_size(going), target))
    # The new files are too large even alone, so the old ones may have been no trouble.
    yield _Guess(new[:1])
    for target in (total_size(new) // 2, total_size(new) // 4):
        yield _Guess([*old, *_until(new, total_size(new), target)])
    yield _Guess(files)


def _until(files: Sequence[ShownFile], total: int, target: int) -> Sequence[ShownFile]:
    """As many of the first files as must go for `total` bytes to come down to `target`."""
    for count, file in enumerate(files):
        if total <= target:
            return files[:count]
        total -= file.facts.size
    return files
