"""Any exception as a status and a message, which each dialect then puts in its own shape."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from mortice.errors import MorticeError, RequestError

log = logging.getLogger("mortice")
Json = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, headers=error.headers)
        if isinstance(error, RequestError):
            return cls(400, str(error), error.param)
        if isinstance(error, MorticeError):
            # The supervisor has done the retrying. OpenAI's and Anthropic's clients heed this header.
            return cls(500, str(error), headers={"X-Should-Retry": "false"})
        log.error("A request failed.", exc_info=error)
        return cls(500, "The server failed on this request; its log says why.")


ErrorShape = Callable[[Failure], tuple[int, Json]]
"""The status and the body."""


def openai_error(failure: Failure) -> tuple[int, Json]:
    """Also the shape of routes that belong to no dialect."""
    by_class = "invalid_request_error" if failure.status < 500 else "server_error"
    kind = "rate_limit_error" if failure.status == 429 else by_class
    return failure.status, {
        "error": {"message": failure.message, "type": kind, "param": failure.param, "code": None}
    }
