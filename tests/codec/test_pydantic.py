import enum
import subprocess
import sys
from datetime import datetime
from typing import Any, Generic, TypeVar

import attrs
import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field

from loom.codec import Codec, CodecError, decode, dumps, encode, loads

T = TypeVar("T")


class Size(enum.StrEnum):
    SMALL = "s"
    LARGE = "l"


class Line(BaseModel):
    sku: str = Field(alias="SKU")
    count: pydantic.PositiveInt = 1


class Cart(BaseModel):
    lines: list[Line] = []
    parent: "Cart | None" = None
    notes: dict[str, Any] = {}


class Rich(BaseModel):
    model_config = ConfigDict(extra="allow", use_enum_values=True, frozen=True)

    url: pydantic.HttpUrl
    when: pydantic.AwareDatetime
    anything: pydantic.JsonValue
    given: Size
    default: Size = Size.SMALL


class Page(BaseModel, Generic[T]):
    items: list[T]


class Doubling(BaseModel):
    value: int

    @pydantic.field_validator("value")
    @classmethod
    def double(cls, value):
        return 2 * value


@attrs.frozen
class State:
    cart: Cart


@pytest.mark.parametrize(
    "value",
    [
        State(Cart(lines=[Line(SKU="a")], parent=Cart(), notes={"pair": (1, 2)})),
        Rich(
            url="https://a.example/b", when="2024-01-01T10:00+02:00", anything=[1], given="l", x=1
        ),
        Page[datetime](items=[datetime(2024, 1, 1)]),
        pydantic.RootModel[list[int]]([1]),
        Doubling(value=1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_model_comes_back_equal(value):
    assert decode(loads(dumps(encode(value, type(value)))), type(value)) == value
    assert Codec(type(value)).copy(value) == value


def test_a_model_changed_in_place_saves_only_the_change():
    codec, state = Codec(State), State(Cart(lines=[Line(SKU="a")]))
    _, before = codec.write(state, None)
    state.cart.lines.append(Line(SKU="b"))
    patch, _ = codec.write(state, before)
    assert patch == {"cart": {"lines": ["+", [{"sku": "b", "count": 1}]]}}
    assert codec.read(patch, before).value == state


def test_a_bad_value_in_a_model_is_named_by_its_path():
    state = State(Cart(lines=[Line(SKU="a")]))
    state.cart.lines[0].count = "many"
    with pytest.raises(CodecError, match=r"State\.cart\.lines\[0\]\.count: expected int"):
        encode(state, State)


@pytest.mark.parametrize("hint", [pydantic.SecretStr, pydantic.ImportString])
def test_secrets_and_imports_are_refused(hint):
    with pytest.raises(CodecError, match=r"Holder\.thing: .* cannot be stored"):
        Codec(pydantic.create_model("Holder", thing=(hint, ...)))


def test_loading_does_not_import_what_the_data_names():
    holder = pydantic.create_model("Holder", thing=(pydantic.ImportString[Any], ...))
    assert decode({"thing": "os.getcwd"}, holder).thing == "os.getcwd"


def test_a_program_without_models_does_not_import_pydantic():
    code = (
        "import sys, loom.codec, loom.message as m; loom.codec.encode(m.User('a'), m.Message);"
        "sys.exit('pydantic' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
