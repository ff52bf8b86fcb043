"""The reading test: can a model that sees only the window give the recorded next call?"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve, frozen

from loom.memory import Memory
from loom.message import Assistant, Message, TokenCounter, ToolCall, ToolSpec
from loom.message.counting import DEFAULT_COUNTER
from loom.replay._policies import Policy, built_in
from loom.replay._replay import windows
from loom.replay._scoring import FREE_TEXT, looks_up


@frozen
class Recording:
    """A recorded conversation, with the schemas that went with its requests."""

    name: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()


@frozen
class Case:
    """A recorded call, and the window that each policy would have sent before it.

    Attributes:
        recording: The position of its recording among those that were sampled.
        index: The index there of the reply that made the call.
    """

    recording: int
    index: int
    call: ToolCall
    windows: Mapping[Policy, tuple[Message, ...]]


async def sample_cases(
    recordings: Sequence[Recording],
    policies: Iterable[Policy],
    *,
    budget: int,
    count: int,
    token_counter: TokenCounter = DEFAULT_COUNTER,
    seed: int = 0,
) -> list[Case]:
    """Choose up to `count` requests that come after both Memory and trim to half have compacted.

    Only a request whose reply is one call with arguments can be scored. Each recording gives one
    case before any gives a second, and calls that change something come before lookups. A case is
    dropped if one of `policies` cannot fit its window. The same arguments give the same cases.
    """
    memory, policies = Memory(budget, token_counter=token_counter), tuple(policies)
    candidates = [
        case
        for position, recording in enumerate(recordings)
        for case in await _candidates(position, recording, memory)
    ]

    def rank(case: Case) -> tuple[bool, float]:
        # Each case draws its own number, so a change to Memory leaves most of the sample as it was.
        draw = random.Random(f"{seed} {recordings[case.recording].name} {case.index}").random()
        return looks_up(case.call.name), draw

    rounds: defaultdict[int, list[Case]] = defaultdict(list)
    given: Counter[int] = Counter()
    for case in sorted(candidates, key=rank):
        rounds[given[case.recording]].append(case)
        given[case.recording] += 1
    chosen = [case for cases in rounds.values() for case in cases][:count]

    sent: defaultdict[tuple[int, int], dict[Policy, tuple[Message, ...]]] = defaultdict(dict)
    for position in {case.recording for case in chosen}:
        recording = recordings[position]
        indexes = {case.index for case in chosen if case.recording == position}
        for policy in policies:
            start = built_in(policy, memory, recording.tools)
            async for step in windows(recording.messages[: max(indexes) + 1], start):
                if step.index in indexes and step.window:
                    sent[position, step.index][policy] = step.window.messages
    cases = (evolve(case, windows=sent[case.recording, case.index]) for case in chosen)
    return [case for case in cases if len(case.windows) == len(policies)]


async def _candidates(position: int, recording: Recording, memory: Memory) -> list[Case]:
    """The requests of one recording that could be cases, as yet without their windows."""
    start = 0
    for policy in (Policy.TRIM_TO_HALF, Policy.MEMORY):
        steps = windows(recording.messages, built_in(policy, memory, recording.tools))
        cuts = [s.index async for s in steps if s.window and s.window.digest is not None]
        if not cuts:
            return []
        start = max(start, cuts[0])
    return [
        Case(position, index, reply.tool_calls[0], {})
        for index, reply in enumerate(recording.messages[start:], start)
        if type(reply) is Assistant
        and len(reply.tool_calls) == 1
        and reply.tool_calls[0].args.keys() - FREE_TEXT
    ]
