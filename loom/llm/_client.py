"""What all clients share: options, keys, and the course of a call."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar, TypedDict, Unpack
from urllib.parse import urlsplit

from attrs import evolve, field, frozen

from loom.codec import JsonObject
from loom.errors import ConfigError
from loom.llm._errors import (
    AuthenticationError,
    BrokenReplyError,
    FileRefusedError,
    MissingKeyError,
    ModelError,
)
from loom.llm._failures import check_generation, find_refused_file
from loom.llm._model import check_with_observers, discarding_on_failure, reported, tell_observers
from loom.llm._thinking import check_can_stop_thinking
from loom.message import Assistant, Message, Text, Thinking, ToolSpec
from loom.message.history import checked_messages
from loom.stream import TextDelta, ThinkingDelta, emit, wants_text
from loom.wire import Wire, json_copy

if TYPE_CHECKING:
    import httpx

_SECRET = re.compile(r"(authorization|key|token)$", re.IGNORECASE)

# Providers that serve another's API, by the names that OpenTelemetry has for them, if any.
_DOMAINS = {
    ".cerebras.ai": "cerebras",
    ".deepseek.com": "deepseek",
    ".fireworks.ai": "fireworks",
    ".generativelanguage.googleapis.com": "gcp.gemini",
    ".groq.com": "groq",
    ".mistral.ai": "mistral_ai",
    ".moonshot.ai": "moonshot_ai",
    ".openai.azure.com": "azure.ai.openai",
    ".openrouter.ai": "openrouter",
    ".perplexity.ai": "perplexity",
    ".together.xyz": "together",
    ".x.ai": "x_ai",
}

LOOPBACK = ("localhost", "127.0.0.1", "::1")

CONTINUE = "Continue."
"""Sent as the user's turn to providers that reject a request without one at its end."""


class Options(TypedDict, total=False):
    """The keyword arguments that every client takes. docs/models.md gives their defaults.

    Attributes:
        api_key: The key. By default it comes from the provider's environment variable.
        base_url: The address of the server.
        client: The httpx client to send with. The caller closes it. By default Loom keeps its own
            connections open until the event loop ends.
        max_tokens: The limit on the reply's length.
        stop: Texts at which the model stops.
        thinking: An effort such as "low" or "none", or for some providers a number of tokens.
        extra: More request fields. Objects merge, `tools` add up, and None removes a field.
        headers: More HTTP headers.
        stream: Whether to stream. By default a call streams when a graph is listening.
        timeout: Seconds of silence before giving up.
        max_retries: How often to try again after a failure that may pass.
    """

    api_key: str | None
    base_url: str | None
    client: "httpx.AsyncClient | None"
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    stop: Sequence[str]
    thinking: str | int | None
    extra: JsonObject | None
    headers: Mapping[str, str] | None
    stream: bool | None
    timeout: float | None
    max_retries: int


def _strings(value: Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


@frozen(kw_only=True)
class Settings:
    """The options that shape a request, checked."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: list[str] = field(default=(), converter=_strings)
    thinking: str | int | None = None
    extra: Wire | None = field(default=None, converter=json_copy, repr=False)
    stream: bool | None = None
    timeout: float | None = None
    max_retries: int = 2

    def __attrs_post_init__(self) -> None:
        for name, value in (("max_tokens", self.max_tokens), ("timeout", self.timeout)):
            if value is not None and value <= 0:
                raise ConfigError(f"{name} must be more than 0, not {value}.")
        if self.max_retries < 0:
            raise ConfigError(f"max_retries must be 0 or more, not {self.max_retries}.")
        if isinstance(self.thinking, bool):
            raise ConfigError('thinking is an effort such as "low", or a number of tokens.')


class Assembly(ABC):
    """Rebuilds, from one provider's streamed events, the body that it would have sent whole."""

    def __init__(self) -> None:
        self.deltas: list[TextDelta | ThinkingDelta] = []
        self._pieces: dict[tuple[int, str], tuple[Wire, list[str]]] = {}

    @abstractmethod
    def add(self, event: Wire) -> None:
        """Take an event, and append to `deltas` what a listener should see of it."""

    @abstractmethod
    def body(self) -> Wire | None:
        """Return the whole reply, or None if the stream ended before the reply did."""

    def extend(self, target: Wire, key: str, piece: str) -> None:
        """Append `piece` to `target[key]`. It takes effect at `join`, so that time stays linear."""
        slot = (id(target), key)
        if slot not in self._pieces:
            self._pieces[slot] = (target, [target.get(key) or ""])
        self._pieces[slot][1].append(piece)

    def pieces(self, target: Wire, key: str) -> list[str]:
        """Give what `extend` has collected for `target[key]`."""
        return self._pieces.get((id(target), key), (target, []))[1]

    def join(self) -> None:
        """Write the texts that `extend` has collected."""
        for (_, key), (target, pieces) in self._pieces.items():
            target[key] = "".join(pieces)


class Client(ABC):
    """A model behind an HTTP API. `connect` makes one from a name.

    It takes the model's name and the keywords of `Options`. A provider's class sets the class
    variables below, and writes `_path`, `_request`, `_reply` and `_stop_word`.

    Attributes:
        name: The model's name.
        provider: Who serves it, judged by the address, or else whose API it speaks.
        server: The host and the port.

    Raises:
        MissingKeyError: if the server needs a key and none is given or in the environment.
        ConfigError: if an option is unknown, out of range, or not one that the provider has.
    """

    provider: str
    server: tuple[str, int]
    _default_url: ClassVar[str]
    _url_variable: ClassVar[str]  # The environment variable that overrides the address.
    _key_variables: ClassVar[tuple[str, ...]]
    _assembly: ClassVar[type[Assembly]]
    _key_hosts: ClassVar[tuple[str, ...]] = LOOPBACK  # Where else the environment's key may go.
    _needs_key: ClassVar[bool] = True

    def __init__(self, model: str, **options: Unpack[Options]) -> None:
        if not model:
            raise ConfigError(f"{type(self).__name__} needs the name of a model.")
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise ConfigError(
                f"{type(self).__name__} has no option {unknown[0]!r}. "
                "Other request fields go in extra={...}."
            )
        self.name = model
        given: Wire = dict(options)
        http_client = given.pop("client", None)
        base_url, key = given.pop("base_url", None), given.pop("api_key", None)
        self._base_url = self._address(
            base_url or os.environ.get(self._url_variable) or self._default_url
        )
        address = urlsplit(self._base_url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ConfigError("base_url must start with http:// or https://, and name a host.")
        self.server = (address.hostname, address.port or (443 if address.scheme == "https" else 80))
        self.provider = _provider_at(address.hostname) or self.provider
        self._is_official = address.hostname == urlsplit(self._default_url).hostname
        headers = dict(given.pop("headers", None) or {})
        own_keys = [v.rpartition(" ")[2] for name, v in headers.items() if _SECRET.search(name)]
        key = (self._find_key() if key is None else key).strip()
        self._has_key = bool(key or own_keys)
        self._secrets = [secret for secret in (key, *own_keys) if len(secret) >= 6]
        headers = {
            "content-type": "application/json",
            **self._auth_headers(key),
            **{name.lower(): value for name, value in headers.items()},
        }
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ConfigError(f"The key or value for the {name} header is not plain ASCII.")
        self._settings = Settings(**given)
        check_can_stop_thinking(model, self._settings.thinking)
        self._check(self._settings)
        # httpx is slow to import. It loads here, so that a program with no client never pays for
        # it, and a first call does not stall the event loop.
        from loom.llm._transport import Transport

        timeout, retries = self._settings.timeout, self._settings.max_retries
        self._transport = Transport(
            repr(self), self._base_url, headers, http_client, timeout, retries
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        """Send `messages` and return the model's reply, which may call `tools`.

        If a graph is listening, the reply's text is streamed to it as it comes.

        Raises:
            ModelError: if the call fails, after any retries. The subclass gives the cause.
            ConfigError: if there is no message, or a message or a tool is of the wrong type.
        """
        return await reported(self, lambda: self._invoke(_sendable(messages, tools), tools))

    async def count_tokens(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> int:
        """Ask the provider how many input tokens this request has.

        Raises:
            ModelError: if the call fails.
            ConfigError: if the provider has no endpoint for counting.
        """
        path, body, key = self._count_request(self._body(_sendable(messages, tools), tools, False))
        reply = await self._send(path, body)
        with self._reading():
            return int(reply[key])

    async def _invoke(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Assistant:
        stream = self._streams()
        request = self._body(messages, tools, stream)

        async def attempt() -> Assistant:
            check_with_observers()
            async with discarding_on_failure(self.name):
                return await self._generate(self._path(stream), request, messages, tools)

        try:
            return await self._transport.retrying(attempt)
        except FileRefusedError as error:
            error.file = find_refused_file(error, request, messages)
            raise

    async def _generate(
        self, path: str, request: Wire, messages: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> Assistant:
        """Make one attempt at a reply."""
        assembly = self._assembly()
        body = await self._send_once(path, request, assembly)
        with self._reading():
            reply = self._reply(body, messages, request)
            reason = self._stop_word(body) or ""
        reply = reply if reply.model else evolve(reply, model=self.name)
        try:
            await self._check_prompt_was_read(reply, messages, tools)
            check_generation(reply, str(reason), source=repr(self))
        except ModelError:
            tell_observers(self, reply)  # It is billed all the same.
            raise
        if not assembly.deltas and wants_text():  # An unstreamed reply is shown in one piece.
            for block in reply.content:
                if isinstance(block, Text | Thinking) and block.text:
                    await emit(
                        (TextDelta if isinstance(block, Text) else ThinkingDelta)(block.text)
                    )
        return reply

    async def _check_prompt_was_read(
        self, reply: Assistant, messages: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> None:
        """Raise ContextOverflowError if the server cut the prompt without saying so."""
        return

    def _body(self, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool) -> Wire:
        return _merged(
            self._request(messages, tools, stream), json_copy(self._settings.extra or {})
        )

    async def _send(self, path: str, body: Wire | None) -> Wire:
        """POST `body`, or GET if it is None, with retries, and return the answer."""
        return await self._transport.retrying(lambda: self._send_once(path, body, self._assembly()))

    async def _send_once(self, path: str, body: Wire | None, parts: Assembly) -> Wire:
        async def listener(event: Wire) -> None:
            seen = len(parts.deltas)
            with self._reading():
                parts.add(event)
            for delta in parts.deltas[seen:]:
                if delta.text:
                    await emit(delta)

        try:
            reply = await self._transport.send(path, body, listener)
        except ModelError as error:
            self._hide_secrets(error)
            if isinstance(error, AuthenticationError) and not self._has_key:
                error.args = (f"{error} No key was sent: pass this server's own as api_key=.",)
            raise
        if reply is None:
            with self._reading():
                parts.join()
                reply = parts.body()
        if reply is None:
            raise BrokenReplyError(f"{self!r} broke off before the end of its reply.")
        return reply

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn any failure to read the server's answer into a BrokenReplyError."""
        try:
            yield
        except ModelError as error:
            self._hide_secrets(error)
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            broken = BrokenReplyError(
                f"{self!r} sent a reply that is not in its API's form ({error!r}). "
                "Check base_url, and that the client suits the server."
            )
            broken.should_retry = False
            raise broken from error

    def _hide_secrets(self, error: ModelError) -> None:
        for secret in self._secrets:  # Some servers quote the key that they refuse.
            error.args = (str(error).replace(secret, "[hidden]"),)

    def _find_key(self) -> str:
        """Read the provider's key from the environment, unless the server is someone else's."""
        host = urlsplit(self._base_url).hostname
        own = filter(None, (self._default_url, os.environ.get(self._url_variable)))
        if host not in (*self._key_hosts, *(urlsplit(self._address(url)).hostname for url in own)):
            return ""
        for variable in self._key_variables:
            if key := os.environ.get(variable, "").strip():
                return key
        if host in LOOPBACK or not self._needs_key:
            return ""
        names = " or ".join(self._key_variables)
        raise MissingKeyError(f"{self!r} needs an API key. Set {names}, or pass api_key=.")

    def _auth_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def _address(self, url: str) -> str:
        """Complete a base URL that the user gave."""
        return url if urlsplit(url).path.strip("/") else url.rstrip("/") + "/v1"

    def _streams(self) -> bool:
        stream = self._settings.stream
        return wants_text() if stream is None else stream

    def _check(self, settings: Settings) -> None:
        """Raise ConfigError for settings that this provider does not have."""
        if isinstance(settings.thinking, int):
            raise ConfigError(f'{self!r} takes thinking as an effort such as "low", not a number.')

    def _count_request(self, body: Wire) -> tuple[str, Wire, str]:
        """Give the path and the body that count `body`'s tokens, and the answer's field."""
        raise ConfigError(
            f"{self!r} has no endpoint that counts tokens. "
            "Use a counter from loom.message, or a reply's usage."
        )

    @abstractmethod
    def _path(self, stream: bool) -> str:
        """Give the path of the endpoint, after the base URL."""

    @abstractmethod
    def _request(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool
    ) -> Wire:
        """Write the body of a request, without the fields of `extra`."""

    @abstractmethod
    def _reply(self, body: Wire, messages: Sequence[Message], request: Wire) -> Assistant:
        """Read `body`, the server's answer to `request`."""

    @abstractmethod
    def _stop_word(self, body: Wire) -> object:
        """Give the provider's own word for why the reply in `body` ended."""


def _provider_at(host: str) -> str | None:
    return next((name for domain, name in _DOMAINS.items() if f".{host}".endswith(domain)), None)


def _sendable(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
    for tool in tools:
        if not isinstance(tool, ToolSpec):
            raise ConfigError(
                f"tools holds a {type(tool).__name__}. Pass ToolSpecs or @tool functions; "
                'a provider\'s own tools go in extra={"tools": [...]}.'
            )
    sendable = [m for m in checked_messages(messages) if m.content or not isinstance(m, Assistant)]
    if not sendable:
        raise ConfigError("A model needs at least one message.")
    return sendable


def without_empty(**fields: object) -> Wire:
    """Make a JSON object of the fields that are neither None nor empty."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def _merged(body: Wire, extra: Wire) -> Wire:
    """Merge `extra` into `body`. Objects merge, `tools` add up, and None removes a field."""
    for key, value in extra.items():
        if value is None:
            body.pop(key, None)
        elif isinstance(value, dict) and isinstance(body.get(key), dict):
            body[key] = _merged(body[key], value)
        else:
            body[key] = [*body.get(key, ()), *value] if key == "tools" else value
    return body
