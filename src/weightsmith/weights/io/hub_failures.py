"""Telling why a request to the Hub failed, without repeating a secret."""

from __future__ import annotations

import re
from typing import Any

from huggingface_hub import constants


def causes(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def response_of(error: Exception) -> Any:
    responses = (getattr(link, "response", None) for link in causes(error))
    return next((response for response in responses if response is not None), None)


def status_of(error: Exception) -> int | None:
    return getattr(response_of(error), "status_code", None)


def described(error: Exception) -> str:
    """Describe a failure without quoting it, as its text can hold a token or a signed URL."""
    status = status_of(error)
    if status == 429:
        return "HTTP 429, too many requests"
    if status:
        return f"HTTP {status}"
    if isinstance(error, EOFError) or "Consistency check failed" in str(error):
        return "it ended early"
    reasons = (link.strerror for link in reversed(causes(error)) if isinstance(link, OSError))
    return next((text for text in reasons if isinstance(text, str)), type(error).__name__)


def endpoint() -> str:
    """The Hub's address for messages, without any password in it."""
    return re.sub(r"//[^/]*@", "//", constants.ENDPOINT)
