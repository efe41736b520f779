"""Errors in a shape that all those clients parse."""

from __future__ import annotations

from typing import Any

from manylane.serving.messages import FieldError
from manylane.serving.refusals import Refusal
from manylane.text.encoder import TextTooLongError
from manylane.text.prompts import PromptTooLongError

_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def describe(refusal: Refusal, error: Exception) -> dict[str, Any]:
    """OpenAI's clients read `error`, Cohere's `message`, and Jina's `detail`."""
    message, code = str(refusal), None if error.__cause__ else _CODES.get(refusal.status)
    if isinstance(error, PromptTooLongError | TextTooLongError):
        code = "context_length_exceeded"
    kind = "rate_limit_error" if refusal.status == 429 else "invalid_request_error"
    about = {
        "message": message,
        "type": "server_error" if refusal.status >= 500 else kind,
        "param": error.param if isinstance(error, FieldError) else None,
        "code": code,
    }
    return {"error": about, "message": message, "detail": message}
