"""A model that turns to another when the first one fails."""

import logging
from collections.abc import Sequence

from loom.errors import ConfigError
from loom.llm._errors import InvalidRequestError, ModelError
from loom.llm._model import Model, call_model, name_of
from loom.message import Assistant, Message, ToolSpec

logger = logging.getLogger("loom.llm")


class Fallback:
    """Asks `primary`, and asks `secondary` after a failure that another model could avoid.

    Those are outages, rate limits, used-up credit, refused keys, unknown models and failed or
    broken replies. Any other `InvalidRequestError`, such as an overflow, is raised at once, so
    that the caller can mend the request. Each call starts with `primary`, and waits for its
    retries. For a third model, pass another `Fallback` as `secondary`.

    Raises:
        ConfigError: if either argument is not a model.
    """

    delegates = True

    def __init__(self, primary: Model, secondary: Model) -> None:
        for model in (primary, secondary):
            if not callable(getattr(model, "invoke", None)):
                raise ConfigError(
                    f"Fallback takes two models, not a {type(model).__name__}. "
                    'Make one with connect("provider:model").'
                )
        self.primary = primary
        self.secondary = secondary
        self.name = f"{name_of(primary)} or {name_of(secondary)}"

    def __repr__(self) -> str:
        return f"Fallback({self.primary!r}, {self.secondary!r})"

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        """Return the first reply. If `primary` had begun to stream, `ReplyDiscarded` is emitted.

        Raises:
            ModelError: `secondary`'s if both fail, with `primary`'s as its context.
        """
        try:
            return await call_model(self.primary, messages, tools)
        except ModelError as error:
            if isinstance(error, InvalidRequestError) and error.status != 404:
                raise
            # The error's own words may quote the conversation, so only its class is logged.
            logger.warning(
                "%s failed with %s, so %s is asked.",
                name_of(self.primary),
                type(error).__name__,
                name_of(self.secondary),
            )
            return await call_model(self.secondary, messages, tools)
