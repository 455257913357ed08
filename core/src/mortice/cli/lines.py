"""The JSON Lines files that `mortice generate` reads and writes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import msgspec

from mortice.cli.terminal import plain
from mortice.errors import MorticeError, RequestError
from mortice.request import Completion, SamplingParams

MAX_LINE = 32 * 2**20
_PARAMETERS = {field.name for field in fields(SamplingParams)}


class _Subject(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    id: Any = None


class _Numbered(msgspec.Struct):
    line: int


@dataclass(frozen=True)
class Parser:
    defaults: SamplingParams
    opening: list[dict[str, str]]
    chat: bool

    def wrap(self, prompt: str | list[int]) -> Any:
        return [*self.opening, {"role": "user", "content": prompt}] if self.chat else prompt

    def parse(self, line: str) -> tuple[Any, Any, SamplingParams]:
        """A line's id, its prompt or messages, and its parameters."""
        if len(line) > MAX_LINE:
            raise RequestError(f"It is longer than {MAX_LINE:,} characters.")
        try:
            # Tables are exported with a null for each empty cell, and often with 16.0 for 16.
            row = msgspec.json.decode(line, type=dict[str, Any])
            row = {key.lower(): value for key, value in row.items() if value is not None}
            own = {name: row.pop(name) for name in _PARAMETERS & row.keys()}
            subject = msgspec.convert(row, _Subject)
            params = msgspec.convert(vars(self.defaults) | own, SamplingParams, strict=False, str_keys=True)
        except UnicodeError:
            raise RequestError("It is not UTF-8 text.") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"{str(error)[:300].rstrip('.')}.") from None
        if subject.prompt is not None and subject.messages is None:
            return subject.id, self.wrap(subject.prompt), params
        if subject.prompt is None and subject.messages:
            has_own = subject.messages[0].get("role") in ("system", "developer")
            return subject.id, ([] if has_own else self.opening) + subject.messages, params
        raise RequestError('It needs either "prompt" or "messages".')


def result(number: int, id: Any, completion: Completion) -> bytes:
    record = {
        "line": number,
        "id": id,
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "prompt_tokens": len(completion.prompt_token_ids),
        "token_ids": completion.token_ids,
        "logprobs": completion.logprobs or None,
        "prompt_logprobs": completion.prompt_logprobs or None,
    }
    encoded = msgspec.json.encode({key: value for key, value in record.items() if value is not None})
    return f"{plain(encoded.decode())}\n".encode()


def open_input(path: Path) -> TextIO:
    source: int | Path = sys.stdin.fileno() if str(path) == "-" else path
    try:
        # Bytes that are not UTF-8 should spoil their own line and no other.
        return open(source, encoding="utf-8-sig", errors="surrogateescape")  # noqa: PTH123
    except OSError as error:
        raise MorticeError(f"Cannot read {path}: {error.strerror}.") from None


def numbered(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. One that is too long is cut, just past the limit."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        rest = line
        while len(rest) > MAX_LINE and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE + 1)
        if len(line) > MAX_LINE or not line.isspace():
            yield number, line


def count(file: TextIO) -> int | None:
    if not file.seekable():
        return None
    start, total = file.tell(), sum(1 for _ in numbered(file))
    file.seek(start)
    return total


@contextmanager
def open_output(path: Path | None, resume: bool) -> Iterator[tuple[BinaryIO, set[int]]]:
    """Where results go, and the numbers of the lines that have one there."""
    if path is None:
        yield sys.stdout.buffer, set()
        return
    try:
        has_results = path.is_file() and path.stat().st_size > 0
        if has_results and not resume:
            raise MorticeError(f"{path} is not empty: remove it, or go on from it with --resume.")
        done = _keep_finished(path) if has_results else set()
        file = path.open("ab")
    except OSError as error:
        raise MorticeError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield file, done
    finally:
        with suppress(OSError):  # each result is flushed, so a full disk has been reported
            file.close()


def _keep_finished(path: Path) -> set[int]:
    """A last result that was only half written is dropped, and done again."""
    done = set()
    with path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and line.startswith(b'{"line":'[: len(line)]):
                file.truncate(file.tell() - len(line))
            elif not line.isspace():
                try:
                    done.add(msgspec.json.decode(line, type=_Numbered).line)
                except (msgspec.DecodeError, UnicodeError):
                    raise MorticeError(f"Line {number} of {path} is not a result to resume from.") from None
    return done
