"""Errors in OpenAI's shape."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from mortice.errors import MorticeError, RequestError
from mortice.server.replies import JsonReply

log = logging.getLogger("mortice")


def _invalid(error: RequestValidationError) -> RequestError:
    # Of a union's complaints, the deepest is about the form that was meant.
    first = error.errors()[0]
    deepest = max(
        (one for one in error.errors() if one["loc"][:2] == first["loc"][:2]), key=lambda one: len(one["loc"])
    )
    if first["type"] == "json_invalid":
        return RequestError(f"The body is not valid JSON: {first['ctx']['error']}.")
    if len(first["loc"]) < 2:
        return RequestError("The body must be a JSON object, sent as application/json.")
    name = str(first["loc"][1])[:80]
    if deepest["type"] == "extra_forbidden":
        return RequestError(f"The parameter {str(deepest['loc'][-1])[:80]!r} is not supported.", name)
    message = deepest["msg"].removeprefix("Value error, ")
    inner = f" ({deepest['loc'][-1]})" if deepest["type"] == "missing" and len(deepest["loc"]) > 2 else ""
    return RequestError(f"{name}: {message[0].lower()}{message[1:]}{inner}.", name)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    error = _invalid(error) if isinstance(error, RequestValidationError) else error
    status, message = 400 if isinstance(error, RequestError) else 500, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif not isinstance(error, MorticeError):
        log.error("A request failed.", exc_info=error)
        message = "The server failed on this request; its log says why."
    kind = "invalid_request_error" if status < 500 else "server_error"
    param = error.param if isinstance(error, RequestError) else None
    return status, {
        "error": {
            "message": _encodable(message),
            "type": kind,
            "param": param and _encodable(param),
            "code": None,
        }
    }


def _encodable(text: str) -> str:
    """What is quoted from a request may hold half of a surrogate pair."""
    return text.encode(errors="replace").decode()


def error_reply(error: Exception) -> JsonReply:
    status, body = describe(error)
    return JsonReply(body, status, getattr(error, "headers", None))
