import dataclasses
import datetime
import enum
import functools
import inspect
import json
import subprocess
import sys
import threading
from typing import Annotated, Literal

import anyio
import attrs
import pydantic
import pytest

from loom.errors import ConfigError
from loom.message import Image, Text, ToolCall, ToolResult, ToolSpec, User
from loom.tool import Tool, ToolContext, ToolError, tool
from tests.support import ROOT


async def run(made, /, **args):
    return await made.run(ToolCall("c1", made.name, args), ToolContext("c1"))


class Cabin(enum.Enum):
    ECONOMY = "economy"


class Passenger(pydantic.BaseModel):
    name: str
    born: datetime.date


@dataclasses.dataclass
class Seat:
    row: int


@attrs.frozen
class Booking:
    seat: Seat
    cabin: Cabin


@tool(cache=True)
async def fare(
    city: str,
    seats: Annotated[int, pydantic.Field(gt=0)] = 1,
    currency: Literal["EUR", "USD"] = "EUR",
) -> str:
    """The fare to a city.

    Taxes are included.

    Args:
        city: Where to.
    """
    return f"{city} {seats * 100} {currency}"


def test_schema_comes_from_hints_and_docstring():
    assert isinstance(fare, Tool) and isinstance(fare, ToolSpec)
    assert (fare.name, fare.description) == ("fare", "The fare to a city.\n\nTaxes are included.")
    assert fare.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["city"],
        "properties": {
            "city": {"type": "string", "description": "Where to."},
            "seats": {"type": "integer", "default": 1, "exclusiveMinimum": 0},
            "currency": {"type": "string", "default": "EUR", "enum": ["EUR", "USD"]},
        },
    }
    assert (fare.cache, fare.changes_things, fare.approval) == (True, False, False)


def test_options_replace_the_defaults():
    made = tool(name="pay", description="Pays.", approval=True, timeout=3)(lambda: None)
    assert (made.name, made.description, made.approval, made.timeout) == ("pay", "Pays.", True, 3)
    assert made.changes_things
    assert len({made, fare}) == 2


async def test_the_function_stays_callable():
    assert await fare("Oslo", seats=2) == "Oslo 200 EUR"
    assert list(inspect.signature(fare).parameters) == ["city", "seats", "currency"]
    assert await run(fare, city="Oslo", seats="2") == ToolResult("Oslo 200 EUR", "c1")


async def test_arguments_arrive_as_their_declared_types():
    @tool
    async def book(who: "list[Passenger]", /, seat: Seat, cabin: Cabin, _json: int = 0):
        return who[0].born.year, Booking(seat, cabin), _json

    who = [{"name": "Al", "born": "1990-01-02"}]
    result = await run(book, who=who, seat={"row": 4}, cabin="economy", _json=7)
    assert json.loads(result.text) == [1990, {"seat": {"row": 4}, "cabin": "economy"}, 7]


async def test_bad_arguments_are_each_named_and_the_tool_does_not_run():
    result = await run(fare, seats=0, town="x" * 100_000)
    assert result.is_error and len(result.text) < 500
    for expected in ("did not run", "city: required", "seats: Input should be greater", "town: no"):
        assert expected in result.text


async def test_malformed_arguments_do_not_run_a_tool_that_needs_none():
    ran = []
    made = tool(lambda: ran.append(1), name="wipe")
    result = await made.run(ToolCall("c", "wipe", malformed_args='{"all": tr'), ToolContext("c"))
    assert result.is_error and '{"all": tr' in result.text and not ran


async def test_a_tool_cannot_edit_the_recorded_call():
    made = tool(lambda rows: rows[0].clear(), name="edit")
    call = ToolCall("c", "edit", {"rows": [[1]]})
    assert not (await made.run(call, ToolContext("c"))).is_error
    assert call.args == {"rows": [[1]]}


async def test_context_is_injected_and_the_model_cannot_supply_it():
    @tool
    def where(context: ToolContext, again: ToolContext | None = None):
        return [context.thread, again.messages[0].text]

    assert where.parameters["properties"] == {}
    context = ToolContext("c", "case-1", [User("hi")])
    assert (await where.run(ToolCall("c", "where"), context)).text == '["case-1","hi"]'
    assert (await run(where, context={"thread": "other"})).is_error


async def test_what_a_partial_binds_is_hidden_from_the_model():
    async def orders(status: str, customer: str):
        return f"{customer} {status}"

    made = tool(functools.partial(orders, customer="c7"))
    assert list(made.parameters["properties"]) == ["status"]
    assert (await run(made, status="open")).text == "c7 open"
    assert (await run(made, status="open", customer="c8")).is_error


async def test_methods_callable_objects_and_wrapped_functions_work():
    class Shop:
        async def __call__(self, n: int):
            return n + 1

        def stock(self, n: int):
            return n + 2

    @functools.wraps(fare.function)
    def logged(*args, **kwargs):
        return fare(*args, **kwargs)

    assert (await run(tool(Shop()), n=1)).text == "2"
    assert (await run(tool(Shop().stock), n=1)).text == "3"
    assert (await run(tool(logged), city="Rome")).text == "Rome 100 EUR"


async def test_a_plain_function_runs_in_another_thread():
    result = await run(tool(lambda: threading.get_ident(), name="ident"))
    assert int(result.text) != threading.get_ident()


PICTURE = Image(url="https://example.com/a.png")


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, "null"),
        ([], "[]"),
        (["a", "é"], '["a","é"]'),
        ({"on": datetime.date(2027, 1, 2)}, '{"on":"2027-01-02"}'),
        (Passenger(name="Al", born="1990-01-02"), '{"name":"Al","born":"1990-01-02"}'),
        ("bad \udc80 name", "bad \\udc80 name"),
        (b"\xff", "b'\\xff'"),
        (PICTURE, [PICTURE]),
        (["Here:", PICTURE], [Text("Here:"), PICTURE]),
        (ToolResult("made", "other"), "made"),
    ],
    ids=lambda value: ascii(value),
)
async def test_returned_values_become_results(value, content):
    assert await run(tool(lambda: value, name="give")) == ToolResult(content, "c1")


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (KeyError("zed"), "fail failed with KeyError: 'zed'"),
        (ExceptionGroup("tasks", [ValueError()]), "fail failed with ValueError"),
        (ToolError("No such order."), "No such order."),
    ],
)
async def test_an_exception_becomes_an_error_result(error, text):
    @tool
    async def fail():
        raise error

    assert await run(fail) == ToolResult(text, "c1", is_error=True)


@pytest.mark.parametrize("read_only", [True, False])
async def test_a_timeout_leaves_the_outcome_of_a_change_unknown(read_only):
    release = threading.Event()

    async def wait():
        await anyio.sleep_forever()

    async def times_out_inside():
        raise TimeoutError

    def block():
        release.wait()

    for function in (wait, block, times_out_inside):
        result = await run(tool(function, timeout=0.01, read_only=read_only))
        assert result.is_error
        assert ("outcome unknown" in result.text) is not read_only
    release.set()


async def test_cancellation_is_not_swallowed():
    with anyio.move_on_after(0.01) as scope:
        await run(tool(anyio.sleep_forever, timeout=60))
    assert scope.cancelled_caught


def takes_a_lock(lock: anyio.Lock): ...
def takes_any_keywords(**options): ...
def takes_unknown(x: "Missing"): ...  # noqa: F821
def unbound(self): ...
def yields():
    yield


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (takes_a_lock, {}, "no JSON schema.*Lock"),
        (takes_any_keywords, {}, r"\*\*options"),
        (takes_unknown, {}, "Missing"),
        (unbound, {}, "Bind it first"),
        (yields, {}, "yields"),
        (lambda: 1, {}, "name="),
        (lambda: 1, {"name": "ok", "timeout": 0}, "timeout"),
        ("a_name", {}, "by keyword"),
    ],
)
def test_mistakes_are_refused_at_definition(function, options, message):
    with pytest.raises(ConfigError, match=message):
        tool(function, **options)


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, loom.tool; print({'pydantic', 'mcp', 'docstring_parser'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_mypy_sees_the_functions_own_types():
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "tests/tool/typed_tools.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@attrs.frozen
class Trip:
    """One leg, and those after it."""

    booking: Booking
    _bags: int = attrs.field(default=1, validator=attrs.validators.lt(4))
    then: tuple["Trip", ...] = ()
    tags: list[str] = attrs.field(factory=list)
    price: int = attrs.field(init=False, default=0)


async def test_attrs_classes_are_parameters_too():
    booking = Booking(Seat(3), next(iter(Cabin)))
    got = []

    @tool
    def book(context: ToolContext, trips: list[Trip] | None, usual: Booking = booking) -> None:
        got.extend([*trips, usual])

    schema = book.parameters["$defs"]["Trip"]
    assert list(schema["properties"]) == ["booking", "bags", "then", "tags"]
    assert (schema["required"], schema["description"]) == (["booking"], Trip.__doc__)
    leg = {"booking": {"seat": {"row": 3}, "cabin": booking.cabin.value}}
    await run(book, trips=[{**leg, "bags": 2, "then": [leg]}])
    assert got == [Trip(booking, 2, (Trip(booking),)), booking]
    for wrong, cause in (({"bags": 9}, "must be < 4"), ({"price": 1}, "trips.0.price: no such")):
        result = await run(book, trips=[{**leg, **wrong}])
        assert result.is_error and cause in result.text
