"""Choosing the error class for what a provider answered."""

import json
import re

from loom.llm._errors import (
    AuthenticationError,
    ContextOverflowError,
    InvalidRequestError,
    ModelError,
    QuotaError,
    RateLimitError,
    ServerError,
)

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|prompt is too long|number of tokens allowed"
    r"|max(imum)? (context|prompt) length|exceeds? (the )?(available )?context"
    r"|reduce the length of the messages|no user query found",
    re.IGNORECASE,
)
_QUOTA = re.compile(
    r"insufficient_quota|(spend|usage|billing_hard)_limit_(reached|exceeded)|billing_error"
    r"|credit.balance|reached your specified [\w ]*usage limits|PerDay"
)
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid|API key expired")
_RETRY_DELAY = re.compile(r'"retryDelay": "([\d.]+)s"')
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


def error_from(
    source: str, body: object, status: int | None = None, retry_after: float | None = None
) -> ModelError:
    """Make the error for a failed response's `body`, or with no `status` for a stream's event.

    `source` names the client, and `retry_after` is the wait that the response's headers ask for.
    """
    if isinstance(body, list) and body:
        body = body[0]
    details = (body.get("error") or body) if isinstance(body, dict) else body
    if not isinstance(details, dict):
        details = {"message": details}
    whole = json.dumps(details, ensure_ascii=False)
    message = str(details.get("message") or details.get("detail") or whole)
    labels = [details.get(key) for key in ("code", "status", "type")]
    names = [label for label in labels if isinstance(label, str) and not label.isdigit()]
    code = names[0] if names else None
    status = status or _implied_status(labels[0], " ".join(names))
    label = ", ".join(str(part) for part in (status, code) if part)
    if retry_after is None and (delay := _RETRY_DELAY.search(whole)):
        retry_after = float(delay[1])
    return _error_class(status or 500, whole)(
        f"{source} answered{f' ({label})' if label else ''}: {message}",
        status=status,
        code=code,
        retry_after=retry_after,
    )


def _implied_status(code: object, names: str) -> int | None:
    if re.fullmatch(r"[45]\d\d", str(code)):
        return int(str(code))
    return next((status for name, status in _STATUSES.items() if name in names), None)


def _error_class(status: int, whole: str) -> type[ModelError]:
    if status == 402 or _QUOTA.search(whole):
        return QuotaError
    if status == 429:
        return RateLimitError
    if status in (401, 403) or _BAD_KEY.search(whole):
        return AuthenticationError
    if _OVERFLOW.search(whole):
        return ContextOverflowError
    return ServerError if status >= 500 or status in (408, 409) else InvalidRequestError
