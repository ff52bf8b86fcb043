"""Which error a provider's answer means, and whether trying again can help."""

import json
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from random import uniform

from loom.llm._errors import (
    AuthenticationError,
    ContextOverflowError,
    InvalidRequestError,
    ModelError,
    QuotaError,
    RateLimitError,
    ServerError,
    TransportError,
)

LONGEST_WAIT = 120.0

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
    source: str, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ModelError:
    """The error for a failed response's body or, with no `status`, for an event of a stream."""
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
    return _kind(status or 500, whole)(
        f"{source} answered{f' ({label})' if label else ''}: {message}",
        status=status,
        code=code,
        retry_after=_retry_after(headers or {}, whole),
    )


def _implied_status(code: object, names: str) -> int | None:
    if re.fullmatch(r"[45]\d\d", str(code)):
        return int(str(code))
    return next((status for name, status in _STATUSES.items() if name in names), None)


def _kind(status: int, whole: str) -> type[ModelError]:
    if status == 402 or _QUOTA.search(whole):
        return QuotaError
    if status == 429:
        return RateLimitError
    if status in (401, 403) or _BAD_KEY.search(whole):
        return AuthenticationError
    if _OVERFLOW.search(whole):
        return ContextOverflowError
    return ServerError if status >= 500 or status in (408, 409) else InvalidRequestError


def _retry_after(headers: Mapping[str, str], whole: str) -> float | None:
    for name, scale in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d*)?", value := headers.get(name, "").strip()):
            return float(value) * scale
    if date := parsedate_tz(headers.get("retry-after", "")):
        return max(0.0, mktime_tz(date) - time.time())
    return float(delay[1]) if (delay := _RETRY_DELAY.search(whole)) else None


def wait_before_retry(error: ModelError, attempt: int, advice: str | None) -> float | None:
    """Seconds to wait, or None to give up. `advice` is the x-should-retry header."""
    passing = isinstance(error, RateLimitError | ServerError | TransportError) or advice == "true"
    if not passing or advice == "false" or isinstance(error, QuotaError | ContextOverflowError):
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_WAIT else None
    return min(0.5 * 2.0 ** min(attempt, 4), 8.0) * uniform(0.75, 1.0)
