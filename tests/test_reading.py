import json

import pytest

from benchmarks import reading
from benchmarks.corpus import Recording
from loom.message import Assistant, System, ToolCall, ToolResult, User
from loom.message.counting import DEFAULT_COUNTER


def recording(number):
    messages = [System("Be kind."), User("Swap my lamp.")]
    calls = [("get_page", {"page": page}) for page in range(8)]
    for name, args in [*calls, ("swap", {"order": f"secret{number}", "summary": "A swap."})]:
        messages += [Assistant([ToolCall("c", name, args)]), ToolResult("Some words. " * 60, "c")]
    return Recording(f"run-{number}", number // 2, tuple(messages), (), ())


async def test_cases_are_written_without_their_answers_and_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "COUNTER", DEFAULT_COUNTER)
    runs = [recording(number) for number in range(6)]
    cases = await reading.sample(runs, budget=1000, count=4, seed=1)
    assert len({case.run.id for case in cases}) == 4
    assert {case.call.name for case in cases} == {"swap"}

    reading.write_cases(tmp_path, cases, reading.signatures(runs))
    texts = [path.read_text("utf-8") for path in (tmp_path / "cases").glob("memory-*.txt")]
    assert len(texts) == 2  # Four runs of three tasks include two trials of one.
    assert sum(text.count("===== case-") for text in texts) == 4
    assert all(text.count("Be kind.") == 1 and "secret" not in text for text in texts)

    answers = {
        "case-1": {"tool": "swap", "arguments": {**cases[0].call.args, "summary": "Other words."}},
        "case-2": {"tool": "swap", "arguments": {"order": "a guess"}},
        "case-3": {"tool": "get_page", "arguments": {"page": 1}},
    }
    (tmp_path / "answers" / "memory-1.json").write_text(json.dumps(answers))
    outcomes = reading.score(tmp_path)
    assert list(outcomes["memory"].values()) == ["right", "wrong", "looked up", "unanswered"]
    assert set(outcomes["whole"].values()) == {"unanswered"}


@pytest.mark.parametrize(("new", "expected"), [(["y", "x"], "right"), (["x", "y"], "wrong")])
def test_lists_of_ids_may_be_reordered_only_together(new, expected):
    recorded = {"old": ["a", "b"], "new": ["x", "y"]}
    answer = {"tool": "swap", "arguments": {"old": ["b", "a"], "new": new}}
    assert (
        reading.outcome(answer, "swap", recorded, {"old": ["string"], "new": ["string"]})
        == expected
    )
