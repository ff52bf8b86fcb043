"""The option `thinking`, in the form that each model accepts.

Models are known by their names. One that is not recognised is sent the option as it was given.
"""

import re

from loom.errors import ConfigError
from loom.wire import Wire

_SMALLEST_CLAUDE_BUDGET = 1024
# What each effort stands for, on models that take only a number of tokens.
_BUDGETS = {
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 22_000,
    "max": 22_000,
}
_ALWAYS_THINKS = re.compile(
    r"claude-(fable|mythos|opus-5-[5-9]|sonnet-5-[6-9])"
    r"|gemini-(2\.5|[3-9][\d.]*)-pro"
    r"|^(o\d|gpt-5(-mini|-nano|-codex|-20|$)|gpt-5[\d.]*-pro|gpt-6[\d.]*-astra|gpt-6\.[12]-sol)"
)
_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?")


def check_can_stop_thinking(model: str, thinking: str | int | None) -> None:
    """Raise ConfigError if `thinking` turns off what `model` always does."""
    if thinking in ("none", 0) and _ALWAYS_THINKS.search(model):
        raise ConfigError(
            f"{model} always thinks, so it refuses thinking={thinking!r}. "
            'Use thinking="low", or another model.'
        )


def claude_thinking(model: str, thinking: str | int | None, max_tokens: int | None) -> Wire:
    """Give the fields of an Anthropic request. Raises ConfigError if `model` cannot comply."""
    if thinking is None:
        return {}
    found = _CLAUDE_VERSION.search(model)
    version = (int(found[1]), int(found[2] or 0)) if found else None
    if thinking in ("none", 0):
        return {"thinking": {"type": "between_tools" if "sonnet-5-5" in model else "disabled"}}
    if version and version < (3, 7):
        raise ConfigError(f"{model} cannot think. Leave out thinking=.")
    if isinstance(thinking, int):
        if version and version >= (4, 7):
            raise ConfigError(f'{model} takes thinking as an effort such as "low", not a number.')
        if version and thinking < _SMALLEST_CLAUDE_BUDGET:
            raise ConfigError(f"{model} needs at least {_SMALLEST_CLAUDE_BUDGET} thinking tokens.")
        return {"thinking": {"type": "enabled", "budget_tokens": thinking}}
    if version and version < (4, 6):
        budget = _budget_for(model, thinking)
        if max_tokens:  # Leave room for the answer.
            budget = max(min(budget, max_tokens // 2), _SMALLEST_CLAUDE_BUDGET)
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}
    effort = "low" if thinking == "minimal" else thinking
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}


def gemini_thinking(model: str, thinking: str | int | None) -> Wire:
    """Give Gemini's `thinkingConfig`. Raises ConfigError if `model` cannot comply."""
    if thinking is None:
        return {}
    if thinking in ("none", 0):
        return {"thinkingBudget": 0}
    if isinstance(thinking, str) and "gemini-2.5" in model:
        thinking = _budget_for(model, thinking)
    key = "thinkingBudget" if isinstance(thinking, int) else "thinkingLevel"
    return {key: thinking, "includeThoughts": True}


def _budget_for(model: str, effort: str) -> int:
    if effort not in _BUDGETS:
        raise ConfigError(
            f"For {model}, thinking is a number of tokens or one of none, {', '.join(_BUDGETS)}, "
            f"not {effort!r}."
        )
    return _BUDGETS[effort]
