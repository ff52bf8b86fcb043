"""Checked by mypy, not run. An unused ignore is an error, so each one proves a rejection."""

from typing import assert_type

from loom.tool import Tool, tool


@tool
def double(n: int) -> int:
    return 2 * n


@tool(cache=True)
async def greet(name: str) -> str:
    return name


async def use() -> list[Tool]:
    assert_type(double(2), int)
    assert_type(await greet(name="Al"), str)
    double("2")  # type: ignore[arg-type]
    await greet()  # type: ignore[call-arg]
    return [double, greet]
