"""`loom replay --model`: the user's own model gives its next step from each policy's window."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import anyio
from attrs import evolve, frozen

from loom.cli._errors import CommandError
from loom.cli._report import Answers
from loom.cli._terminal import confirm, counted, printable, progress_bar
from loom.codec import Json, JsonObject
from loom.llm import AuthenticationError, ModelError, QuotaError, TransportError, connect
from loom.memory import RECALL_DESCRIPTION, Conversation, Memory
from loom.message import Message, Thinking, TokenCounter, ToolCall, ToolSpec, count_tokens
from loom.replay import Outcome, Policy, Recording, sample_cases, score_answer, signatures

_CONCURRENCY = 4
_FATAL = (AuthenticationError, QuotaError, TransportError)
_RECALL = ToolSpec(
    "recall",
    RECALL_DESCRIPTION,
    {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
)


@frozen
class ModelOptions:
    """The options that go with `--model`."""

    name: str
    samples: int
    max_tokens: int
    yes: bool


@frozen
class _Question:
    """One request to the model, and the call that it should answer with."""

    budget: int
    policy: Policy
    window: Sequence[Message]
    tools: Sequence[ToolSpec]
    recorded: ToolCall


class Examiner:
    """Puts sampled requests to a model. It reads the model's calls, and runs none of them.

    Attributes:
        failure: Why the answers are incomplete, if the model could not be reached or never replied.

    Raises:
        ConfigError: if the model's name is wrong or its key is missing.
    """

    def __init__(
        self, options: ModelOptions, recordings: Sequence[Recording], counter: TokenCounter
    ) -> None:
        self.failure: ModelError | None = None
        self._options = options
        self._model = connect(options.name, max_tokens=options.max_tokens)
        self._recordings = recordings
        self._counter = counter
        self._signatures = signatures(m for recording in recordings for m in recording.messages)

    def examine(self, budgets: Sequence[int], policies: Sequence[Policy]) -> dict[int, Answers]:
        """Say what will be sent, ask the user, and then ask the model at each budget."""
        questions = anyio.run(self._questions, budgets, policies)
        if questions:
            self._get_consent(questions)
        outcomes = anyio.run(self._ask_all, questions)
        answers = {
            b: Answers(self._options.name, {p: Counter() for p in policies}) for b in budgets
        }
        for question, outcome in zip(questions, outcomes, strict=True):
            answers[question.budget].outcomes[question.policy][outcome] += 1
        return answers

    async def _questions(
        self, budgets: Sequence[int], policies: Sequence[Policy]
    ) -> list[_Question]:
        questions = []
        for budget in budgets:
            cases = await sample_cases(
                self._recordings,
                policies,
                budget=budget,
                count=self._options.samples,
                token_counter=self._counter,
            )
            for case in cases:
                tools = self._tools(self._recordings[case.recording])
                questions += [
                    _Question(budget, policy, _without_thinking(window), tools, case.call)
                    for policy, window in case.windows.items()
                ]
        return questions

    def _tools(self, recording: Recording) -> list[ToolSpec]:
        """The recorded schemas, others made from the calls, and `recall`, which digests mention."""
        tools = {tool.name: tool for tool in recording.tools}
        for name in signatures(recording.messages):
            tools.setdefault(name, ToolSpec(name, "", _schema(self._signatures[name])))
        tools.setdefault(_RECALL.name, _RECALL)
        return list(tools.values())

    def _get_consent(self, questions: Sequence[_Question]) -> None:
        measure = Memory(1, token_counter=self._counter).measure
        tokens = sum(
            count_tokens(q.window, self._counter) + measure(Conversation(), tools=q.tools)
            for q in questions
        )
        plan = (
            f"This sends {counted(len(questions), 'request')} with about {tokens:,} tokens of the "
            f"transcript to {self._options.name}. No tool is run."
        )
        print(printable(plan), file=sys.stderr)
        if not (self._options.yes or confirm("Send them?", err=True)):
            raise CommandError("Nothing was sent. To send without a question, pass --yes.")

    async def _ask_all(self, questions: Sequence[_Question]) -> list[Outcome | None]:
        outcomes: list[Outcome | None] = [None] * len(questions)
        errors: list[ModelError] = []
        waiting = iter(enumerate(questions))

        async def work(waiting: Iterator[tuple[int, _Question]]) -> None:
            for number, question in waiting:
                try:
                    outcomes[number] = await self._ask(question)
                except _FATAL as error:
                    self.failure = error
                    workers.cancel_scope.cancel()
                    return
                except ModelError as error:
                    errors.append(error)
                bar.advance(task)

        with progress_bar() as bar:
            task = bar.add_task("Asking the model", total=len(questions))
            async with anyio.create_task_group() as workers:
                for _ in range(_CONCURRENCY):
                    workers.start_soon(work, waiting)
        if errors and not any(outcomes):
            self.failure = self.failure or errors[0]
        elif errors:
            warning = f"{counted(len(errors), 'request')} failed. The first: {errors[0]}"
            print(printable(warning), file=sys.stderr)
        return outcomes

    async def _ask(self, question: _Question) -> Outcome:
        reply = await self._model.invoke(question.window, tools=question.tools)
        signature = self._signatures[question.recorded.name]
        return score_answer(reply.tool_calls, question.recorded, signature)


def _without_thinking(window: Sequence[Message]) -> list[Message]:
    """Recorded thinking was signed for other requests, and perhaps by another model."""
    return [
        evolve(message, content=[block for block in message.content if type(block) is not Thinking])
        for message in window
    ]


def _schema(form: Json) -> JsonObject:
    """The JSON schema of a form that `signatures` found."""
    if isinstance(form, Mapping):
        return {"type": "object", "properties": {key: _schema(form[key]) for key in form}}
    if isinstance(form, list):
        return {"type": "array", "items": _schema(form[0])}
    # The values of an enumeration are not listed, since a later call may be where they come from.
    return {"type": form if form in ("number", "boolean") else "string"}
