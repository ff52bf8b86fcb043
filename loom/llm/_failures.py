"""Choosing the error class for what a provider answered. Most say it only in prose."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from loom.llm._errors import (
    AuthenticationError,
    ContextOverflowError,
    FailedGenerationError,
    FileRefusedError,
    InvalidRequestError,
    ModelError,
    ModerationError,
    QuotaError,
    RateLimitError,
    RequestTooLargeError,
    ServerError,
)
from loom.message import Assistant, Audio, Block, Document, Image, Media, Message, StopReason, Text
from loom.wire import Wire
from loom.wire.openai_chat import is_reasoning

_LONGEST_TEXT = 4000  # Characters that are read of an error. Some quote the whole request.


def _any_of(*wordings: str) -> re.Pattern[str]:
    return re.compile("|".join(wordings), re.IGNORECASE)


_OVERFLOW = _any_of(
    r"context.?(length|window|size|limit)?.?(exceed|overflow)",  # OpenAI, LiteLLM, MiniMax
    r"(exceed|longer than|greater than|larger than)[\w' ]{0,40}context",  # llama.cpp, Together
    r"max(imum)? (context|prompt|model) length",  # vLLM, Mistral, xAI
    r"(prompt|input) (is )?too long",  # Anthropic, Bedrock
    r"number of tokens allowed",  # Gemini
    r"reduce the length of the messages",  # Groq
    r"exceeded model token limit",  # Kimi
    r"prompt exceeds max length",  # Z.ai
    r"range of input length",  # DashScope
    r"too many tokens: ",  # Cohere. Bedrock's "Too many tokens, please wait" is a rate limit.
    r"(prompt token count|input tokens?)[\w ]{0,20} exceeds? the",  # Copilot, OpenAI
    r"no user query found",  # Ollama, once it has dropped the question
)
# One request is above the account's limit for a whole minute, so waiting cannot help.
_ABOVE_RATE = _any_of(r"request too large for .{0,200}tokens per min")
_TOO_LARGE = _any_of(
    r"request_too_large",
    r"(request|payload|entity|body) (is )?too large",
    r"request (exceeds the maximum|payload size exceeds|body size exceed)",
    r"total (image|file|referenced files?) (size|bytes)",
)
_FILE = r"(image|pdf|document|audio|video|file|media|mime)"
_REFUSED_FILE = _any_of(
    rf"(invalid|unsupported|corrupt\w*|too (many|much))[ _](input |base64 )?{_FILE}",
    rf"(not|unable to|failed to|n't) (process|decode|load|read|download|fetch)[\w ]{{0,20}}{_FILE}",
    rf"\b{_FILE}s?\b[\w ]{{0,30}}(exceed|too (large|small|big)|not (a )?valid|not supported)",
    rf"(not|n't) support [\w ]{{0,10}}{_FILE}|support image input|valid image|image_parse_error",
    r"\.(image|document|pdf)\.source|[.`]image_url|image_url is only|file_data|inline_?data",
    r"file you uploaded is|\.input_audio",
    r"pdf pages|document has no pages|password.protected|(error|timeout) while downloading",
    r"image does not match|input image may contain|at most \d+ image|not a multimodal model",
)
_FAILED_GENERATION = _any_of(r"tool_use_failed|failed_generation|error parsing tool call")
_MODERATION = _any_of(r"flagged|content_filter|content_policy|content management policy")
_QUOTA = _any_of(
    r"insufficient[ _](quota|balance|credits|funds)|exceeded_current_quota|credit.balance",
    r"(spend|usage|billing_hard)_limit_(reached|exceeded)|billing_error",
    r"reached your specified [\w ]{0,20}usage limits|PerDay|used all available credits",
)
_BAD_KEY = _any_of(r"API_KEY_INVALID|API key not valid|API key expired")
# Stop reasons. A reply that ends for one of them is no answer, whatever text it has.
_FILLED_CONTEXT = _any_of(r"model_context_window_exceeded|model_length")
_GAVE_UP = _any_of(
    r"malformed|missing_thought_signature|unexpected_tool_call|too_many_tool_calls|^other$",
    r"insufficient_system_resource|schema_enforcement_failed|error|abort|cancel",
)
_RETRY_DELAY = re.compile(r'"retryDelay": "(\d+(?:\.\d+)?)s"')
# Such as messages.0.content.1.image, input[2].content[0] or contents[1].parts[0].
_POSITION = re.compile(
    r"\b(?:messages|input|contents)[.\[]+\d{1,9}\]?(?:\.(?:content|parts|output)[.\[]+\d{1,9}\]?)+"
)
_KINDS: dict[type[Media], re.Pattern[str]] = {
    Image: _any_of("image"),
    Audio: _any_of("audio"),
    Document: _any_of("pdf|document|video"),
}
# An error inside a stream has no HTTP status, so its code stands for one.
_STATUSES = {
    "authentication": 401,
    "invalid_api_key": 401,
    "permission": 403,
    "rate_limit": 429,
    "too_many_requests": 429,
    "invalid": 400,
    "not_found": 404,
    "too_large": 413,
}


def classify_response(
    status: int | None, body: object, *, source: str = "The provider"
) -> ModelError:
    """Make the error that Loom's clients raise for a failed response.

    Args:
        status: The HTTP status, or None for an error inside a stream.
        body: The response's body, as text, bytes or parsed JSON.
        source: Who answered, for the error's message.
    """
    details = _details_of(body)
    labels = [details.get(key) for key in ("code", "status", "type")]
    names = [label for label in labels if isinstance(label, str) and not label.isdigit()]
    code = names[0] if names else None
    status = status or _implied_status(labels[0], " ".join(names))
    message = _message_of(details)
    # These fields quote the user or the model, whose words must not decide the class.
    own = {k: v for k, v in details.items() if k not in ("failed_generation", "metadata")}
    text = f"{message} {json.dumps(own, ensure_ascii=False, default=str)[:_LONGEST_TEXT]}"
    label = ", ".join(str(part) for part in (status, code) if part)
    delay = _RETRY_DELAY.search(text)
    error = _error_class(status, text)(
        f"{source} answered{f' ({label})' if label else ''}: {message}",
        status=status,
        code=code,
        retry_after=float(delay[1]) if delay else None,
    )
    if isinstance(error, FileRefusedError):
        kinds = [kind for kind, wording in _KINDS.items() if wording.search(text)]
        error.kind = kinds[0] if len(kinds) == 1 else None
        if position := _POSITION.search(text):
            steps = re.findall(r"\w+", position[0])
            error.position = tuple(int(step) if step.isdigit() else step for step in steps)
    return error


def classify_error(error: BaseException) -> ModelError | None:
    """Translate another SDK's exception into the error that Loom's clients would have raised.

    It reads the exceptions of the providers' SDKs, httpx, LangChain and Pydantic AI, and those
    that were raised from one. A ModelError is returned as it is. The result is None if the
    exception holds no answer from a provider.
    """
    chain = list(_causes(error))
    for cause in chain:
        if isinstance(cause, ModelError):
            return cause
        if answer := _answer_in(cause):
            return classify_response(*answer)
    # Some wrappers keep only the provider's words, or say it with the name of their class.
    for cause in chain:
        if _OVERFLOW.search(f"{type(cause).__name__} {str(cause)[:_LONGEST_TEXT]}"):
            return ContextOverflowError(str(cause))
    return None


def check_generation(reply: Assistant, reason: str, *, source: str) -> None:
    """Raise the error for a reply that came with a status of 200 and is no answer.

    `reason` is the provider's own word for why it stopped.
    """
    if reason == "queued":  # The caller asked OpenAI for a background job. A retry starts another.
        return
    if _FILLED_CONTEXT.search(reason):
        raise ContextOverflowError(
            f"{source} filled its context window before the end of its reply.", code=reason
        )
    if _GAVE_UP.search(reason):
        raise FailedGenerationError(f"{source} gave up on its reply ({reason}).", code=reason)
    explains_itself = (StopReason.MAX_TOKENS, StopReason.REFUSAL, StopReason.PAUSE)
    if reply.stop_reason not in explains_itself and not any(map(_says_something, reply.content)):
        raise FailedGenerationError(
            f"{source} gave an empty reply ({reason or 'no stop reason'}).", code=reason or None
        )


def _says_something(block: Block) -> bool:
    return bool(block.text.strip()) if isinstance(block, Text) else not is_reasoning(block)


def find_refused_file(
    error: FileRefusedError, request: Wire, messages: Sequence[Message]
) -> Media | None:
    """Find the block of `messages` that `error` points to, by its position in `request` or URL."""
    files = [block for message in messages for block in message.content if isinstance(block, Media)]
    texts = list(_strings_in(_part_at(request, error.position)))
    for file in files:
        payload = file.data or file.url
        if payload and any(text.endswith(payload) for text in texts):
            return file
    quoted = [file for file in files if file.url and file.url in str(error)]
    return max(quoted, key=lambda file: len(file.url or ""), default=None)


def _part_at(request: Wire, position: tuple[str | int, ...]) -> object:
    part = request
    try:
        for step in position:
            part = part[step]  # type: ignore[index]  # Objects and arrays alternate.
    except (LookupError, TypeError):
        return None
    return part if position else None


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _answer_in(error: BaseException) -> tuple[int | None, object] | None:
    """Find the status and the body that an SDK's exception holds."""
    response = getattr(error, "response", None)
    if isinstance(response, dict) and "Error" in response:  # boto3
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status, response["Error"].get("Message")
    body = getattr(error, "body", None) or getattr(error, "details", None)
    body = body if isinstance(body, dict | list | str | bytes) else None
    for holder, name in ((error, "status_code"), (error, "code"), (response, "status_code")):
        status = getattr(holder, name, None)
        if isinstance(status, int) and 400 <= status < 600:
            with suppress(RuntimeError):  # httpx has no text for a stream that was not read.
                body = body or getattr(response, "text", None)
            return status, body or str(error)
    return (None, body) if isinstance(body, dict) else None


def _details_of(body: object) -> Wire:
    """Unwrap the object that describes the error."""
    if isinstance(body, bytes):
        body = body.decode(errors="replace")
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and isinstance(body.get("error"), str) and body.get("message"):
        return body
    details = (body.get("error") or body) if isinstance(body, dict) else body
    return details if isinstance(details, dict) else {"message": details}


def _message_of(details: Wire) -> str:
    """Give the provider's words, with the cause that a gateway such as OpenRouter passes on."""
    message = str(details.get("message") or details.get("detail") or details)
    metadata = details.get("metadata")
    if isinstance(metadata, dict) and (cause := metadata.get("raw") or metadata.get("reasons")):
        message += f": {cause}"
    return message[:_LONGEST_TEXT]


def _implied_status(code: object, names: str) -> int | None:
    if re.fullmatch(r"[45]\d\d", str(code)):
        return int(str(code))
    return next((status for name, status in _STATUSES.items() if name in names), None)


def _error_class(status: int | None, text: str) -> type[ModelError]:
    is_servers_fault = status is None or status >= 500 or status in (408, 409)
    # The first that applies is the one.
    rules: list[tuple[object, type[ModelError]]] = [
        (status == 402 or _QUOTA.search(text), QuotaError),
        (_ABOVE_RATE.search(text), ContextOverflowError),
        (status == 429, RateLimitError),
        (status == 403 and _MODERATION.search(text), ModerationError),
        (status in (401, 403) or _BAD_KEY.search(text), AuthenticationError),
        (_FAILED_GENERATION.search(text), FailedGenerationError),
        (_OVERFLOW.search(text), ContextOverflowError),
        (status == 413 or _TOO_LARGE.search(text), RequestTooLargeError),
        # Local servers answer 500 to a file that they cannot read.
        ((status or 500) <= 500 and _REFUSED_FILE.search(text), FileRefusedError),
        (is_servers_fault, ServerError),
        (_MODERATION.search(text), ModerationError),
    ]
    return next((kind for applies, kind in rules if applies), InvalidRequestError)
