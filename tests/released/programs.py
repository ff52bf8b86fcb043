"""The programs that wrote the fixtures in `data`, and that go on from them in the tests.

They use only names that the first release's manual shows, so both versions of Loom can run them.
"""

import json
from collections import Counter

import anyio
from attrs import Factory, evolve, frozen

from loom.agent import build_agent
from loom.codec import Log
from loom.graph import END, START, Builder, Interrupt, Update, runtime
from loom.memory import Memory, Summarizer, SummarizerConfig, trigger_summary_on_token_count
from loom.message import Assistant, ToolCall, ToolResult
from loom.testing import ScriptedModel
from loom.tool import tool

BUDGET = 2500
INSTRUCTIONS = "You run the desk of a plant nursery."
PIN = "Never send seedlings by overnight freight."
SUMMARY = "The grower of account GR-5150 is checking trays of ferns."
SUMMARY_FACTS = {"account": "GR-5150"}
FACTS = {"greenhouse": "north wing", "discount": "12"}


@frozen
class Order:
    notes: tuple[str, ...] = ()
    events: Log[str] = Factory(Log)
    text: str = ""
    prices: dict[str, int] = Factory(dict)
    carrier: str = ""
    count: int = 0
    answer: str | None = None


@frozen
class Review:
    remarks: tuple[str, ...] = ()
    verdict: str | None = None


def note(text):
    return Update(lambda s: evolve(s, notes=(*s.notes, text)))


def answer(text):
    return Update(lambda s: evolve(s, answer=text))


def paragraph(number):
    return f"Bed {number}: water the ferns at dawn, and shade them by noon. Größe {number} 🌿\n"


class Graphs:
    """Each method builds one graph. `runs` counts the calls of every node, by its path."""

    def __init__(self, db, *, broken=False):
        self.runs = Counter()
        self._db, self._broken = db, broken

    def _builder(self, state, **nodes):
        builder = Builder(state).with_checkpointer(self._db.checkpointer)
        for name, node in nodes.items():
            builder.add_node(name, self._counted(node))
        return builder

    def _counted(self, function):
        async def node(state):
            self.runs[runtime().node] += 1
            result = function(state)
            return await result if hasattr(result, "__await__") else result

        return node

    def _fan_out(self, **branches):
        builder = self._builder(Order, **branches, join=lambda _: note("join"))
        for name in branches:
            builder.add_sequence(START, name, "join")
        return builder.add_edge("join", END).build()

    def parallel(self):
        """The middle branch pauses. Its siblings append, before and after it, and set fields."""

        def appends(name):
            return lambda _: Update(
                lambda s: evolve(
                    s, notes=(*s.notes, name), events=s.events.extended([name]), text=s.text + name
                )
            )

        def asks(state):
            if state.answer is None:
                return Interrupt({"question": "Pot size?"})
            return Update(lambda s: evolve(appends("asks")(s).apply(s), count=s.count + 10))

        return self._fan_out(
            first=appends("first"),
            sets=lambda _: Update(
                lambda s: evolve(s, carrier="barge", prices={**s.prices, "fern": 7})
            ),
            asks=asks,
            counts=lambda _: Update(
                lambda s: evolve(s, count=s.count + 1, prices={**s.prices, "moss": 3})
            ),
            last=appends("last"),
        )

    def subgraph(self):
        def decide(review):
            if review.verdict is None:
                return Interrupt({"question": "Accept the batch?"})
            return Update(lambda r: evolve(r, remarks=(*r.remarks, r.verdict)))

        def inspect(_):
            return Update(lambda r: evolve(r, remarks=(*r.remarks, "inspected")))

        inner = Builder(Review)
        inner.add_node("inspect", self._counted(inspect)).add_node("decide", self._counted(decide))
        inner.add_sequence(START, "inspect", "decide", END)
        outer = self._builder(Order, open=lambda _: note("open"), close=lambda _: note("close"))
        outer.add_subgraph(
            "review",
            inner.build(),
            enter=lambda order: Review(order.notes, order.answer),
            leave=lambda order, review: evolve(order, notes=review.remarks),
        )
        return outer.add_sequence(START, "open", "review", "close", END).build()

    def long_text(self):
        """Grows a text at its end, edits it in the middle, and pauses after 12 of 15 rounds."""

        def write(state):
            if state.count == 12 and state.answer is None:
                return Interrupt("Go on?")
            return Update(lambda s: evolve(s, text=revised(s.text, s.count), count=s.count + 1))

        builder = self._builder(Order, write=write).add_edge(START, "write")
        builder.add_route_edge("write", lambda s: s.count < 15, {True: "write", False: END})
        return builder.build()

    def failed(self):
        """The second node records an effect, and then fails if the graphs are `broken`."""

        async def charge(state):
            if "charged" not in state.notes:
                await runtime().save(note("charged"))
            if self._broken:
                raise OSError("The printer is off.")
            return note("receipt")

        builder = self._builder(Order, pack=lambda _: note("pack"), charge=charge)
        return builder.add_sequence(START, "pack", "charge", END).build()

    def failed_branch(self):
        async def fails(_):
            if self._broken:
                await anyio.sleep(0.1)
                raise OSError("The printer is off.")
            return note("fails")

        return self._fan_out(
            first=lambda _: note("first"), fails=fails, last=lambda _: note("last")
        )


def revised(text, round_number):
    added = "".join(paragraph(round_number * 10 + line) for line in range(10))
    return text.replace(paragraph(round_number * 3), f"Bed {round_number * 3} is bare.\n") + added


def tray_report(number):
    return json.dumps(
        {"tray": f"TR-{4000 + number}", "plant": "fern", "log": "Misted and turned. " * 25}
    )


def tray_call(number):
    return Assistant([ToolCall(f"c{number}", "check_tray", {"number": number})])


def exchange(number):
    return tray_call(number), ToolResult(tray_report(number), f"c{number}")


def summarizing_model(*, works=None):
    """A simulated summarizer. It fails whenever `works()` is false."""

    def reply(_):
        if works and not works():
            raise OSError("The summarizer is down.")
        return json.dumps({"summary": SUMMARY, "facts": SUMMARY_FACTS})

    return ScriptedModel([reply] * 200)


def memory(summarizing=None):
    if summarizing is None:
        return Memory(BUDGET)
    config = SummarizerConfig(
        triggers=[trigger_summary_on_token_count(BUDGET)], facts={"account": "the account number"}
    )
    return Memory(BUDGET, summarizer=Summarizer(summarizing, config))


class Desk:
    """An agent on a scripted model. `checked` and `shipped` record what its tools did."""

    def __init__(self, db, replies, summarizing=None):
        self.checked, self.shipped = [], []
        self.model = ScriptedModel(replies)

        @tool(read_only=True)
        async def check_tray(number: int) -> str:
            """Report on one tray."""
            self.checked.append(number)
            return tray_report(number)

        @tool(approval=True)
        async def ship(tray: str) -> str:
            """Send a tray to the grower."""
            self.shipped.append(tray)
            return f"Shipped {tray}."

        self.agent = build_agent(
            self.model,
            tools=[check_tray, ship],
            instructions=INSTRUCTIONS,
            memory=memory(summarizing),
            checkpointer=db.checkpointer,
        )
