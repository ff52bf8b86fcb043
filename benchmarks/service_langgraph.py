"""examples/support_service.py written on LangGraph, for benchmarks/service.py to time.

It takes LangGraph's fastest options: a hand-written graph of async nodes in place of
`create_agent`, and the custom stream in place of a chat model's callbacks. It also does less than
the Loom service, since it never counts tokens or compacts, and locks no thread.
"""

import asyncio
import json
import operator
import os
import re
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, TypedDict

from fastapi import Body, Depends, FastAPI, HTTPException, Path
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.postgres.aio import AsyncPostgresStore
from langgraph.store.sqlite.aio import AsyncSqliteStore
from langgraph.types import Command, interrupt
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool
from simulated_support import GREETING

Name = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]
MAX_TOKENS = 3_000_000


class State(TypedDict):
    messages: Annotated[list, operator.add]
    tokens: int


def simulated_reply(window: list) -> AIMessage:
    def call(name: str, /, **args) -> AIMessage:
        return AIMessage("", tool_calls=[{"id": uuid.uuid4().hex, "name": name, "args": args}])

    last = window[-1]
    if last.type == "tool":
        return AIMessage(last.content)
    if last.content.startswith("Refund"):
        return call("billing", request=last.content)
    if router := re.match(r"My router is (.+)\.", last.content):
        return call("save_fact", name="router", value=router[1])
    return AIMessage(GREETING)


def result(call: dict, text: str) -> dict:
    return {"messages": [ToolMessage(text, tool_call_id=call["id"])]}


def build_support(first_word: float, next_word: float, saver, store):
    async def support(state: State, runtime: Runtime) -> Command:
        if state["tokens"] > MAX_TOKENS:
            raise OverflowError("The spend cap is reached.")
        facts = [
            f"{item.key}: {item.value['text']}" for item in await store.asearch(runtime.context)
        ]
        window = [SystemMessage("\n".join(["You support customers.", *facts])), *state["messages"]]
        reply = simulated_reply(window)
        await asyncio.sleep(first_word)
        for word in re.findall(r"\S+\s*", reply.content):
            runtime.stream_writer(word)
            await asyncio.sleep(next_word)
        tokens = state["tokens"] + sum(len(message.content) for message in window) // 4
        following = reply.tool_calls[0]["name"] if reply.tool_calls else END
        return Command(update={"messages": [reply], "tokens": tokens}, goto=following)

    async def save_fact(state: State, runtime: Runtime) -> dict:
        (call,) = state["messages"][-1].tool_calls
        await store.aput(runtime.context, call["args"]["name"], {"text": call["args"]["value"]})
        return result(call, "Saved.")

    async def refund(state: State) -> dict:
        (call,) = state["messages"][-1].tool_calls
        args = {"order": re.search(r"\d+", call["args"]["request"])[0], "cents": 4900}
        review = interrupt(args)
        if not review["approved"]:
            return result(call, "Denied.")
        args = review.get("args") or args
        return result(call, f"Refunded {args['cents']} cents of order {args['order']}.")

    refunds = StateGraph(State).add_node(refund).set_entry_point("refund").compile()

    async def billing(state: State) -> dict:
        done = await refunds.ainvoke({"messages": state["messages"][-1:]})
        return {"messages": done["messages"][-1:]}

    builder = StateGraph(State).add_node(support).add_node(save_fact).add_node(billing)
    builder.add_edge("save_fact", "support").add_edge("billing", "support")
    return builder.set_entry_point("support").compile(saver, store=store)


async def open_storage(address: str, stack: AsyncExitStack):
    enter = stack.enter_async_context
    if "://" in address:
        options = {"autocommit": True, "row_factory": dict_row, "prepare_threshold": 0}
        pool = await enter(AsyncConnectionPool(address, min_size=5, kwargs=options, open=False))
        saver, store = AsyncPostgresSaver(pool), AsyncPostgresStore(pool)
    else:  # Two files, so that the two never wait for each other's lock.
        saver = await enter(AsyncSqliteSaver.from_conn_string(address))
        store = await enter(AsyncSqliteStore.from_conn_string(f"{address}.store"))
    await saver.setup()
    await store.setup()
    return saver, store


def create_app(first_word: float, next_word: float, durability: str) -> FastAPI:
    tenants = json.loads(os.environ["SUPPORT_KEYS"])

    @asynccontextmanager
    async def lifespan(app: FastAPI):
        async with AsyncExitStack() as stack:
            saver, store = await open_storage(os.environ["SUPPORT_DATABASE"], stack)
            app.state.graph = build_support(first_word, next_word, saver, store)
            yield

    async def identify(
        customer: Name, key: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]
    ) -> tuple[str, str]:
        if key.credentials not in tenants:
            raise HTTPException(401, "Unknown key.")
        return tenants[key.credentials], customer

    async def relay(given: object, who: tuple[str, str], case: str):
        config = {"configurable": {"thread_id": "/".join([*who, case])}}
        async for mode, value in app.state.graph.astream(
            given, config, context=who, stream_mode=["custom", "updates"], durability=durability
        ):
            if mode == "custom":
                yield ServerSentEvent(event="text", data=value)
            elif "__interrupt__" in value:
                yield ServerSentEvent(event="paused", data=value["__interrupt__"][0].id)
        yield ServerSentEvent(event="done", data="")

    app, known = FastAPI(lifespan=lifespan), Depends(identify)

    @app.post("/customers/{customer}/cases/{case}/messages", response_class=EventSourceResponse)
    async def say(
        who: Annotated[tuple, known],
        case: Name,
        text: Annotated[str, Body(embed=True, min_length=1, max_length=4000)],
    ):
        async for event in relay({"messages": [HumanMessage(text)], "tokens": 0}, who, case):
            yield event

    @app.post("/customers/{customer}/cases/{case}/review", response_class=EventSourceResponse)
    async def decide(who: Annotated[tuple, known], case: Name, review: dict):
        async for event in relay(Command(resume={review["pause"]: review}), who, case):
            yield event

    return app
