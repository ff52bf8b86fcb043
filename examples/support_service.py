"""A support agent behind a web service, for several tenants. docs/serving.md explains it.

export SUPPORT_KEYS='{"key-1": "acme", "key-2": "globex"}'   # each tenant's secret key
export SUPPORT_DATABASE=postgresql://app@localhost/app       # the default is the file support.db
uvicorn --app-dir examples --factory support_service:create_app --workers 2
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from decimal import Decimal
from typing import Annotated

from attrs import asdict, frozen
from fastapi import Body, Depends, FastAPI, HTTPException, Path
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from simulated_support import support_model

from loom import LoomError
from loom.agent import (
    AgentState,
    LimitError,
    Limits,
    agent_tool,
    approve,
    ask,
    build_agent,
    deny,
    fact_tools,
)
from loom.graph import Events, Graph, ThreadMovedError, ThreadPendingError
from loom.llm import Model
from loom.memory import Memory, Summarizer, SummarizerConfig, trigger_summary_on_fraction
from loom.storage import Database, open_database
from loom.stream import ModelStarted, Paused, ReplyDiscarded, TextDelta
from loom.tool import ToolContext, tool

Name = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]  # No slash, which separates a thread's parts.
Cents = Annotated[int, Field(gt=0, le=50_000)]
Pay = Callable[[str, str, int], Awaitable[None]]


@frozen
class Customer:
    """Whom a request is for. Tools get this as their deps, and the model cannot change it."""

    tenant: str
    id: str

    @property
    def facts(self) -> tuple[str, ...]:
        return "facts", self.tenant, self.id

    def thread(self, case: str) -> str:
        return f"{self.tenant}/{self.id}/{case}"


class Review(BaseModel, extra="forbid"):
    """A reviewer's answer to the pause `pause`. `args` replaces the model's arguments."""

    pause: str
    approved: bool
    args: dict[str, str | int] | None = None


async def print_payment(tenant: str, order: str, cents: int) -> None:
    print(f"Simulated payment: {cents} cents for order {order!r} of {tenant}.", flush=True)


def build_support(model: Model, pay: Pay, db: Database) -> Graph[AgentState]:
    @tool(approval=True)
    async def refund(order: str, cents: Cents, context: ToolContext) -> str:
        """Pay some or all of an order's price back to the customer."""
        await pay(context.deps(Customer).tenant, order, cents)
        return f"Refunded {cents} cents of order {order}."

    summaries = SummarizerConfig(triggers=[trigger_summary_on_fraction(0.8)])
    billing = agent_tool(model, name="billing", description="Handles refunds.", tools=[refund])
    return build_agent(
        model,
        name="support",
        instructions="You support a shop's customers. Save facts about them. Billing does refunds.",
        tools=[billing, *fact_tools(db.store, lambda context: context.deps(Customer).facts)],
        memory=Memory(budget=4000, summarizer=Summarizer(model, summaries)),
        limits=Limits(cost=Decimal("0.50")),
        checkpointer=db.checkpointer,
    )


async def relay(
    run: AbstractAsyncContextManager[Events[AgentState]],
) -> AsyncIterator[ServerSentEvent]:
    """Turn a run's events into those that a customer may see."""
    reply = ""
    try:
        async with run as events:
            async for event in events:
                match event:
                    case ModelStarted(node="support"):  # Not "support/billing", the sub-agent.
                        reply = ""
                    case TextDelta(node="support"):
                        reply += event.text
                        yield ServerSentEvent(event="text", data=event.text)
                    case ReplyDiscarded(node="support"):  # The client removes this text again.
                        yield ServerSentEvent(event="discard", data=reply)
                    case Paused():
                        yield ServerSentEvent(event="paused", data=event.id)
        yield ServerSentEvent(event="done", data="")
    except ThreadPendingError:
        yield ServerSentEvent(event="error", data="awaiting_review")
    except ThreadMovedError:  # Another reviewer was quicker.
        yield ServerSentEvent(event="error", data="no_such_pause")
    except LimitError:
        yield ServerSentEvent(event="error", data="spend_cap")
    except LoomError:  # Its text may quote the provider, so it goes to the log alone.
        logging.exception("A run failed.")
        yield ServerSentEvent(event="error", data="failed")


def create_app(model: Model | None = None, pay: Pay = print_payment) -> FastAPI:
    tenants: dict[str, str] = json.loads(os.environ["SUPPORT_KEYS"])
    db = open_database(os.environ.get("SUPPORT_DATABASE", "support.db"))
    agent = build_support(model or support_model(), pay, db)
    runs = asyncio.TaskGroup()  # Runs belong to the worker, so they outlive their requests.

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with db, runs:
            yield

    async def identify(
        customer: Name, key: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]
    ) -> Customer:
        if key.credentials not in tenants:
            raise HTTPException(401, "Unknown key.")
        return Customer(tenants[key.credentials], customer)

    app, known = FastAPI(lifespan=lifespan), Depends(identify)

    @app.post("/customers/{customer}/cases/{case}/messages", response_class=EventSourceResponse)
    async def say(
        who: Annotated[Customer, known],
        case: Name,
        text: Annotated[str, Body(embed=True, min_length=1, max_length=4000)],
    ) -> AsyncIterator[ServerSentEvent]:
        run = agent.stream(ask(text), thread=who.thread(case), deps=who, task_group=runs)
        async for event in relay(run):
            yield event

    @app.get("/customers/{customer}/cases/{case}")
    async def show(who: Annotated[Customer, known], case: Name) -> dict[str, object]:
        if (snapshot := await agent.load(who.thread(case))) is None:
            raise HTTPException(404, "No such case.")
        return {
            "answer": snapshot.state.outputs.get("support"),
            "done": snapshot.done,
            "pauses": {pause.id: pause.value for pause in snapshot.interrupts},
            "usage": asdict(snapshot.state.usage),
        }

    @app.post("/customers/{customer}/cases/{case}/review", response_class=EventSourceResponse)
    async def decide(
        who: Annotated[Customer, known], case: Name, review: Review
    ) -> AsyncIterator[ServerSentEvent]:
        thread = who.thread(case)
        seen = await agent.load(thread)
        if seen is None or [pause.id for pause in seen.interrupts] != [review.pause]:
            yield ServerSentEvent(event="error", data="no_such_pause")
            return
        (pause,) = seen.interrupts
        answer = approve(pause, args=review.args) if review.approved else deny(pause)
        run = agent.stream_resume(thread, answer, at=seen.location, deps=who, task_group=runs)
        async for event in relay(run):
            yield event

    @app.delete("/customers/{customer}", status_code=204)
    async def erase(who: Annotated[Customer, known]) -> None:
        # Threads go first: deleting one waits for its run, which may still save a fact.
        await db.checkpointer.delete_threads(who.thread(""))
        await db.store.delete_all(who.facts)

    return app
