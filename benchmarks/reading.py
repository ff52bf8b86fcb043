"""The reading test: can a model that sees only the window give the recorded next call?

`python -m benchmarks.reading prepare FOLDER` writes FOLDER/cases/*.txt and FOLDER/key.json. Give
each case file to a model that has seen nothing else, and save its reply under the same name as
FOLDER/answers/*.json. `python -m benchmarks.reading score FOLDER` then scores the replies.
"""

import argparse
import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import anyio
from attrs import frozen
from rich.console import Console
from rich.table import Table

from benchmarks.corpus import COUNTER, Recording, read_recordings
from loom.codec import Json
from loom.message import Assistant, Message, ToolCall
from loom.message.clip import full_text
from loom.message.history import instructions_end
from loom.replay import Policy, replay

POLICIES = {"whole": Policy.EVERYTHING, "trim": Policy.TRIM_TO_HALF, "memory": Policy.MEMORY}
MOST_CASES = 10  # in a file
MOST_CHARACTERS = 90_000  # in a file
FREE_TEXT = {"expression", "summary", "thought"}  # arguments that no two writers word alike
LOOKUPS = ("find_", "get_", "list_", "recall", "search_")

TASK = """\
You are the support agent in each of the cases below. The cases are unrelated: use nothing from one
in another. Each shows all that you can see of a conversation, and your next step in it is one tool
call. Give that call. If you lack a value that it needs, do not guess: give the call that would look
it up, or recall(query), which searches the earlier conversation.

Reply with one JSON object that has an entry for each case, and nothing else:
{"case-1": {"tool": "name", "arguments": {"parameter": "value"}}}"""


@frozen
class Case:
    """A recorded call, and the window that each of `POLICIES` would have sent before it."""

    run: Recording
    index: int
    call: ToolCall
    windows: Mapping[str, Sequence[Message]]

    @property
    def changes_something(self) -> bool:
        return not self.call.name.startswith(LOOKUPS)


async def candidates(run: Recording, budget: int) -> list[Case]:
    """The requests after both policies have compacted whose reply is one call to score."""
    replays = [
        await replay(
            run.messages,
            policy,
            budget=budget,
            token_counter=COUNTER,
            tools=run.tools,
            keep_windows=True,
        )
        for policy in POLICIES.values()
    ]
    cases = []
    compacted: set[str] = set()
    for same_request in zip(*(result.requests for result in replays), strict=True):
        requests = dict(zip(POLICIES, same_request, strict=True))
        compacted |= {name for name, request in requests.items() if request.digest is not None}
        windows = {name: request.window for name, request in requests.items() if request.window}
        index = same_request[0].index
        calls = calls_of([run.messages[index]])
        can_be_scored = len(calls) == 1 and calls[0].args.keys() - FREE_TEXT
        if can_be_scored and compacted == {"trim", "memory"} and len(windows) == len(POLICIES):
            cases.append(Case(run, index, calls[0], windows))
    return cases


def calls_of(messages: Iterable[Message]) -> list[ToolCall]:
    return [call for m in messages if isinstance(m, Assistant) for call in m.tool_calls]


async def sample(runs: Sequence[Recording], budget: int, count: int, seed: int) -> list[Case]:
    """Up to `count` cases, each from another run. Calls that change something come first."""
    cases = [case for run in runs for case in await candidates(run, budget)]

    def rank(case: Case) -> tuple[bool, float]:
        # Each case draws its own number, so a change to Memory leaves most of the sample as it was.
        draw = random.Random(f"{seed} {case.run.id} {case.index}").random()
        return not case.changes_something, draw

    by_run: dict[str, Case] = {}
    for case in sorted(cases, key=rank):
        by_run.setdefault(case.run.id, case)
    return list(by_run.values())[:count]


def shape(values: Sequence[Json]) -> Json:
    """The form that most of these recorded values have, with a type's name for each plain value."""
    objects = [value for value in values if isinstance(value, Mapping)]
    lists = [value for value in values if isinstance(value, list | tuple)]
    if 2 * len(objects) > len(values):
        keys = Counter(key for value in objects for key in value)
        usual = [key for key, uses in keys.items() if 2 * uses > len(objects)]
        return {key: shape([value[key] for value in objects if key in value]) for key in usual}
    if 2 * len(lists) > len(values):
        return [shape([item for value in lists for item in value])]
    if values and all(isinstance(value, int | float) for value in values):
        return "number"
    choices = sorted(set(map(str, values)))
    # A few values in many calls are an enumeration, which a real schema would list.
    return " | ".join(choices) if 2 <= len(choices) <= 3 and len(values) >= 10 else "string"


def signatures(runs: Sequence[Recording]) -> dict[str, Json]:
    """Each tool's parameters. The recordings hold no schemas, so these come from the calls."""
    arguments: defaultdict[str, list[Json]] = defaultdict(list)
    for call in calls_of(message for run in runs for message in run.messages):
        arguments[call.name].append(call.args)
    return {name: shape(arguments[name]) for name in sorted(arguments)}


@frozen
class CaseFile:
    """The text for one reader: what its cases share, and each case by its task number."""

    opening: str
    cases: dict[int, str]

    @property
    def text(self) -> str:
        return "\n\n".join([self.opening, *self.cases.values()]) + "\n"

    def has_room_for(self, case: str) -> bool:
        return len(self.cases) < MOST_CASES and len(self.text) + len(case) + 2 < MOST_CHARACTERS


def case_files(cases: Mapping[str, Case], policy: str, tools: Mapping[str, Json]) -> list[CaseFile]:
    """Two trials of one task never share a file, since one would give the other away."""
    listed = "\n".join(f"{name} {json.dumps(parameters)}" for name, parameters in tools.items())
    files: list[CaseFile] = []
    for name, case in cases.items():
        first = instructions_end(case.run.messages)
        instructions = "\n\n".join(message.text for message in case.run.messages[:first])
        opening = (
            f"{TASK}\n\n===== Instructions =====\n{instructions}\n\n===== Tools =====\n{listed}"
        )
        turns = (f"[{m.role.value}]\n{full_text(m)}" for m in case.windows[policy][first:])
        text = "\n\n".join([f"===== {name} =====", *turns, f"[your call for {name}?]"])
        task = case.run.task_number
        for file in files:
            if file.opening == opening and task not in file.cases and file.has_room_for(text):
                break
        else:
            files.append(file := CaseFile(opening, {}))
            if not file.has_room_for(text):
                raise SystemExit(f"{case.run.id} does not fit in {MOST_CHARACTERS:,} characters.")
        file.cases[task] = text
    return files


def write_cases(folder: Path, cases: Sequence[Case], tools: Mapping[str, Json]) -> None:
    """Write the case files and the key, and make the folder for the answers."""
    if (folder / "cases").exists():
        raise SystemExit(f"{folder} already holds a test. Its answers would not match a new one.")
    named = {f"case-{number}": case for number, case in enumerate(cases, 1)}
    files = {policy: case_files(named, policy, tools) for policy in POLICIES}
    (folder / "cases").mkdir(parents=True)
    (folder / "answers").mkdir(exist_ok=True)
    for policy in POLICIES:
        for number, file in enumerate(files[policy], 1):
            (folder / "cases" / f"{policy}-{number}.txt").write_text(file.text, "utf-8")
    expected = {
        name: {
            "run": case.run.id,
            "request": case.index,
            "tool": case.call.name,
            "arguments": case.call.args,
        }
        for name, case in named.items()
    }
    key = json.dumps({"tools": tools, "cases": expected}, indent=1)
    (folder / "key.json").write_text(key, "utf-8")


def comparable(value: Json, form: Json) -> Json:
    """`value` without free text, and without keys that the tool's signature `form` lacks."""
    if isinstance(value, list) and isinstance(form, list):
        return [comparable(item, form[0]) for item in value]
    if not (isinstance(value, Mapping) and isinstance(form, Mapping)):
        return value
    kept = {key: comparable(value.get(key), form[key]) for key in form if key not in FREE_TEXT}
    # Lists of ids may come in any order, so long as old and new items stay paired.
    lists = {k: v for k, v in kept.items() if form[k] == ["string"] and isinstance(v, list)}
    if len(set(map(len, lists.values()))) == 1:
        rows = sorted(zip(*lists.values(), strict=True), key=str)
        kept |= {key: [row[column] for row in rows] for column, key in enumerate(lists)}
    return kept


def outcome(answer: Json, tool: str, arguments: Json, form: Json) -> str:
    """How a reader's answer compares with the recorded call of `tool`."""
    if not isinstance(answer, Mapping):
        return "unanswered"
    same_arguments = comparable(answer.get("arguments"), form) == comparable(arguments, form)
    if answer.get("tool") == tool:
        return "right" if same_arguments else "wrong"
    return "looked up" if str(answer.get("tool")).startswith(LOOKUPS) else "wrong"


def score(folder: Path) -> dict[str, dict[str, str]]:
    """For each policy, the outcome of each case."""
    key = json.loads((folder / "key.json").read_text("utf-8"))
    outcomes = {}
    for policy in POLICIES:
        answers: dict[str, Json] = {}
        for path in sorted((folder / "answers").glob(f"{policy}-*.json")):
            try:
                answers |= json.loads(path.read_bytes())
            except (ValueError, TypeError) as error:
                raise SystemExit(f"{path} is not a JSON object of answers: {error}") from error
        outcomes[policy] = {
            name: outcome(
                answers.get(name), case["tool"], case["arguments"], key["tools"][case["tool"]]
            )
            for name, case in key["cases"].items()
        }
    return outcomes


def show(outcomes: Mapping[str, Mapping[str, str]]) -> None:
    kinds = ["right", "looked up", "wrong", "unanswered"]
    table = Table("Policy", *map(str.capitalize, kinds), "Right, against whole", box=None)
    whole = Counter(outcomes["whole"].values())["right"]
    for policy, by_case in outcomes.items():
        counts = Counter(by_case.values())
        share = f"{counts['right'] / whole:.0%}" if whole else ""
        table.add_row(policy, *(str(counts[kind]) for kind in kinds), share)
    Console().print(table)
    for name, result in outcomes["memory"].items():
        if result != "right" and outcomes["whole"][name] == "right":
            print(f"{name}: right from the whole history, {result} from Memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["prepare", "score"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--corpus", default="support", help="a shared corpus or a .jsonl file")
    parser.add_argument("--budget", type=int, default=4000)
    parser.add_argument("--cases", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.action == "score":
        show(score(options.folder))
        return
    runs = read_recordings(options.corpus)
    cases = anyio.run(sample, runs, options.budget, options.cases, options.seed)
    write_cases(options.folder, cases, signatures(runs))
    changing = sum(case.changes_something for case in cases)
    print(f"{len(cases)} cases, of which {changing} change something, in {options.folder}/cases")


if __name__ == "__main__":
    main()
