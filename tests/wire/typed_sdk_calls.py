"""Checked by mypy, not run. The converters' results must need no cast."""

from typing import Any, assert_type

from openai import OpenAI

from loom.message import (
    Message,
    from_openai,
    from_openai_responses,
    to_openai,
    to_openai_responses,
)


def ask(sdk: OpenAI, history: list[Message]) -> None:
    completion = sdk.chat.completions.create(model="m", messages=to_openai(history))
    history += from_openai([completion])
    response = sdk.responses.create(model="m", input=to_openai_responses(history))
    history += from_openai_responses([response])
    assert_type(to_openai(history)[0], dict[str, Any])
