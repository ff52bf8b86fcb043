"""One run of an agent: the model and its tools in turn, saved at each step."""

from loom import tracing
from loom.agent._answer import (
    AFTER_EMPTY_REPLY,
    AFTER_SURPRISE,
    AFTER_TEXT,
    FINAL_ANSWER,
    MAX_CORRECTIONS,
    arguments_for,
    ends_turn,
    latest_calls,
    no_answer,
)
from loom.agent._briefing import Briefer
from loom.agent._errors import MaxIterationsError
from loom.agent._runner import CallRunner, went_as_asked
from loom.agent._settings import Settings
from loom.agent._usage import NO_USAGE
from loom.codec import JsonObject
from loom.llm import ModelError, call_model, observing_calls
from loom.message import Assistant, StopReason, User
from loom.message.history import is_empty

# Providers reject a request that ends on a finished reply, such as another node's.
_HANDOVER = User("[The step above has ended. Go on as your instructions say.]", note="context")


class Loop:
    """Calls the model, and the tools that it asks for, until it answers or a call must wait."""

    def __init__(self, name: str, settings: Settings, calls: CallRunner) -> None:
        self._name, self._settings, self._calls, self._work = name, settings, calls, calls.work
        self._briefer = Briefer(calls)
        self._briefing_tools = {tool.name: tool for tool in settings.tools if tool.briefing}
        self._corrections = 0

    async def run(self) -> str | JsonObject:
        """Return the model's answer, or the question with which to ask for an approval."""
        meter = self._work.meter
        attributes: tracing.Attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": self._name,
        }
        with (
            tracing.span(f"invoke_agent {self._name}", attributes),
            observing_calls(before=meter.check, after=meter.count),
        ):
            try:
                return await self._take_turns()
            except Exception:
                await self._save_if_billed()
                raise

    async def _take_turns(self) -> str | JsonObject:
        work, calls, limit = self._work, self._calls, self._settings.max_iterations
        is_typed = self._settings.output_type is not None
        if question := await calls.run_waiting():
            return question
        if is_typed and work.resumed and (answer := self._typed_answer()):
            return answer
        if work.seen.messages and ends_turn(work.seen.messages[-1]):
            calls.append(_HANDOVER)
        await self._briefer.brief(self._briefing_tools.values())

        for _ in range(limit):
            reply = await self._ask_model()
            if ends_turn(reply) and is_empty(reply):
                self._correct(reply, "its replies were empty", AFTER_EMPTY_REPLY)
                continue
            calls.append(reply)
            if ends_turn(reply):
                if not is_typed:
                    return reply.text
                self._correct(reply, f"it did not call {FINAL_ANSWER}", AFTER_TEXT)
                continue

            await work.save()
            if question := await calls.run(reply.tool_calls):
                return question
            called = [call.name for call in reply.tool_calls]
            if is_typed and FINAL_ANSWER in called:
                if answer := self._typed_answer():
                    return answer
                self._correct(reply, f"its calls to {FINAL_ANSWER} were not accepted")
            if self._briefing_tools:
                await self._briefer.brief(filter(None, map(self._briefing_tools.get, called)))

        raise MaxIterationsError(
            f"The model gave no answer in {limit} calls. Resume the thread to allow as many "
            "again, or raise max_iterations."
        )

    async def _ask_model(self) -> Assistant:
        """Fit the conversation and send it. After a refused file or size, send less."""
        work, scope = self._work, self._work.scope
        fitted, window = await scope.window(work.seen)
        work.keep_fitted(fitted)
        await self._save_if_billed()  # A summary is paid for once, whatever happens next.
        while True:
            try:
                reply = await call_model(self._settings.model, window, scope.tools)
                break
            except ModelError as error:
                fitted, window = await scope.recover(fitted, error)
        work.keep_fitted(fitted)
        work.meter.estimate(window, reply, scope.memory.token_counter)
        work.meter.check_prices()
        return reply

    def _typed_answer(self) -> str | None:
        """The JSON text of the answer that the last exchange gave, if it gave one that stands."""
        exchange = latest_calls(self._work.seen.messages)
        valid = [c for c, result in exchange if c.name == FINAL_ANSWER and not result.is_error]
        if not valid:
            return None
        # The model wrote its answer before it saw the results of the calls beside it.
        if not went_as_asked(result for call, result in exchange if call.name != FINAL_ANSWER):
            self._calls.append(AFTER_SURPRISE)
            return None
        return arguments_for(self._settings.output_type).json_of(valid[-1])

    def _correct(self, reply: Assistant, problem: str, note: User | None = None) -> None:
        """Give the model another chance after a reply that is no answer, or raise."""
        self._corrections += 1
        hopeless = reply.stop_reason in (StopReason.REFUSAL, StopReason.MAX_TOKENS)
        if self._corrections > MAX_CORRECTIONS or (hopeless and not reply.tool_calls):
            raise no_answer(reply, problem)
        if note:
            self._calls.append(note)

    async def _save_if_billed(self) -> None:
        if self._work.meter.unsaved is not NO_USAGE:
            await self._work.save()
