"""Errors whose message is written for the user, and is shown without a stack trace."""


class MorticeError(Exception):
    """Something the user can put right, said in a sentence."""


class RequestError(MorticeError, ValueError):
    """A request that cannot be served as it stands. Other requests are unharmed."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(MorticeError):
    """A valid request that the engine failed to finish."""


class ProbeFailure(Exception):
    """A kernel gave a wrong answer when it was tried."""


def one_line(error: BaseException) -> str:
    """Somebody else's exception as one line of a message of ours."""
    lines = str(error).strip().splitlines()
    if isinstance(error, MorticeError | ProbeFailure):
        return " ".join(lines)
    if len(lines) > 1 and lines[0].endswith(":"):
        lines[0] += " " + lines[1].strip()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
