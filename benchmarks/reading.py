"""The reading test: can a model that sees only the window give the recorded next call?

`python -m benchmarks.reading prepare FOLDER` writes FOLDER/cases/*.txt and FOLDER/key.json. Give
each case file to a model that has seen nothing else, and save its reply under the same name as
FOLDER/answers/*.json. `python -m benchmarks.reading score FOLDER` then scores the replies.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio
from attrs import frozen
from rich.console import Console
from rich.table import Table

from benchmarks.corpus import COUNTER, Recording, read_recordings
from loom import replay
from loom.codec import Json, JsonObject
from loom.message import Message, ToolCall
from loom.message.clip import full_text
from loom.message.history import instructions_end
from loom.replay import Outcome, Policy, looks_up, sample_cases, score_answer

POLICIES = {"whole": Policy.EVERYTHING, "trim": Policy.TRIM_TO_HALF, "memory": Policy.MEMORY}
MOST_CASES = 10  # in a file
MOST_CHARACTERS = 90_000  # in a file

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


async def sample(runs: Sequence[Recording], budget: int, count: int, seed: int) -> list[Case]:
    """Up to `count` cases, each from another run. `loom replay --model` samples the same way."""
    recordings = [replay.Recording(run.id, run.messages, run.tools) for run in runs]
    sampled = await sample_cases(
        recordings, POLICIES.values(), budget=budget, count=count, token_counter=COUNTER, seed=seed
    )
    by_run: dict[int, Case] = {}
    for case in sampled:
        windows = {name: case.windows[policy] for name, policy in POLICIES.items()}
        by_run.setdefault(
            case.recording, Case(runs[case.recording], case.index, case.call, windows)
        )
    return list(by_run.values())


def signatures(runs: Sequence[Recording]) -> dict[str, Json]:
    """Each tool's parameters. The recordings hold no schemas, so these come from the calls."""
    return replay.signatures(message for run in runs for message in run.messages)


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


def outcome(answer: Json, tool: str, arguments: JsonObject, form: Json) -> Outcome:
    """How a reader's answer compares with the recorded call of `tool`."""
    calls = []
    if isinstance(answer, Mapping):
        given = answer.get("arguments")
        calls = [ToolCall("", str(answer.get("tool")), given if isinstance(given, Mapping) else {})]
    return score_answer(calls, ToolCall("", tool, arguments), form)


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
    kinds = list(Outcome)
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
    changing = sum(not looks_up(case.call.name) for case in cases)
    print(f"{len(cases)} cases, of which {changing} change something, in {options.folder}/cases")


if __name__ == "__main__":
    main()
