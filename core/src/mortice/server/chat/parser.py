"""Divides a reply's text, as it comes, into reasoning, answer and tool calls.

It is an ordinary recursive descent whose steps are generators: each yields when it needs more text.
So where the text was split cannot bear on the result. What turns out to be no call stays text.
"""

import re
from collections.abc import Generator
from contextlib import suppress
from typing import Literal, TypeVar

import msgspec

from mortice.server.chat.syntax import ARGUMENTS, CALL_ID, Syntax, ToolFormat
from mortice.server.detokenizer import unfinished_start

T = TypeVar("T")
Step = Generator[None, None, T]
Kind = Literal["reasoning", "text", "call"]
Piece = tuple[Kind | Literal["arguments"], str]
"""A `call` holds the tool's name, and is followed by its `arguments`."""
_SPACES, _NEWLINES, _WORD = re.compile(r"\s*"), re.compile(r"\n*"), re.compile(r"[\w.:-]*")
_ARGUMENT_KEYS, _OTHER_KEYS = ("arguments", "parameters"), ("name", "type", "id")


def _string(text: str) -> str | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=str)
    return None


class Parser:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._text, self._ended = "", False
        self._kept = self._at = 0
        """The text from `_kept` to `_at` has been read, but neither passed on nor dropped."""
        self._pieces: list[Piece] = []
        self._calls_read = 0
        self.thinking = syntax.begins_thinking
        self._steps = self._reply()

    def add(self, text: str, last: bool = False) -> list[Piece]:
        self._text, self._ended = self._text[self._kept :] + text, last
        self._kept, self._at = 0, self._at - self._kept
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Step[None]:
        syntax, form = self._syntax, self._syntax.calls
        if syntax.thinking:
            yield from self._reasoning(*syntax.thinking)
        if form:
            yield from self._skip(_SPACES)
            if (yield from self._take(form.opening)) or (form.bare and (yield from self._sees("{"))):
                yield from self._calls(form)
            while syntax.calls_follow_text and (yield from self._pass_until("text", form.opening)):
                yield from self._calls(form)
        while True:
            self._at = len(self._text)
            self._pass("text")
            yield

    def _reasoning(self, opening: str, closing: str) -> Step[None]:
        yield from self._skip(_SPACES)
        if not ((yield from self._take(opening)) or self.thinking):
            return
        self.thinking = True
        yield from self._drop(_SPACES)
        yield from self._pass_until("reasoning", closing)
        self.thinking = False
        yield from self._drop(_NEWLINES)

    def _calls(self, form: ToolFormat) -> Step[None]:
        """What follows an opening marker."""
        yield from self._skip(_SPACES)
        listed = yield from self._take("[")
        while (yield from self._call(form)):
            yield from self._drop(_SPACES)
            if (yield from self._take(",")) or (yield from self._take(";")):
                yield from self._drop(_SPACES)
            if not (yield from self._sees("{")):
                for end in "]" * listed, form.closing:
                    yield from self._take(end)
                    yield from self._drop(_SPACES)
                return

    def _call(self, form: ToolFormat) -> Step[bool]:
        yield from self._skip(_SPACES)
        if (yield from self._take("{")):
            return (yield from self._object_call())
        name = yield from self._skip(_WORD)
        if form.key is not None or name not in self._syntax.tool_names:
            return False
        if (yield from self._take(CALL_ID)):
            yield from self._skip(_WORD)
        if not ((yield from self._take(ARGUMENTS)) and (yield from self._sees("{"))):
            return False
        self._open(name)
        yield from self._value(passed_on=True)
        return True

    def _object_call(self) -> Step[bool]:
        """Arguments are passed on as they come, unless they come before the name or as a string."""
        name, arguments, opened = None, "{}", False
        while True:
            yield from self._skip(_SPACES)
            key = _string((yield from self._value()))
            yield from self._skip(_SPACES)
            if key not in _ARGUMENT_KEYS + _OTHER_KEYS or not (yield from self._take(":")):
                return opened
            yield from self._skip(_SPACES)
            if key in _ARGUMENT_KEYS and name and not opened and (yield from self._sees("{")):
                self._open(name)
                opened = True
                yield from self._value(passed_on=True)
            elif key in _ARGUMENT_KEYS:
                value = yield from self._value()
                arguments = _string(value) or value
            elif key != "name":
                yield from self._value()
            elif (name := _string((yield from self._value()))) not in self._syntax.tool_names:
                return opened
            yield from self._skip(_SPACES)
            if not (yield from self._take(",")):
                break
        if (yield from self._take("}")) and name and not opened and arguments.startswith("{"):
            self._open(name)
            self._emit("arguments", arguments)
            return True
        return opened

    def _value(self, passed_on: bool = False) -> Step[str]:
        """Read to the end of a JSON value, going by its quotes and brackets alone."""
        start, depth, quoted, escaped = self._at - self._kept, 0, False, False
        while True:
            if self._at == len(self._text):
                if self._ended:
                    break
                if passed_on:
                    self._pass("arguments")
                yield
                continue
            character = self._text[self._at]
            if not (quoted or depth) and character in ",]}":
                break
            self._at += 1
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                quoted, depth = character == '"', depth + (character in "[{") - (character in "]}")
            if not (quoted or depth) and character in '"]}':
                break
        value = self._text[self._kept + start : self._at]
        if passed_on:
            self._pass("arguments")
        return value

    def _pass_until(self, kind: Kind, marker: str) -> Step[bool]:
        """Pass text on, and read past the marker. The white space before one is not part of the text."""
        while (found := self._text.find(marker, self._at)) < 0:
            if self._ended:
                self._at = len(self._text)
                self._pass(kind)
                return False
            self._at += unfinished_start(self._text[self._at :], [marker])
            self._pass(kind, but_spaces=True)
            yield
        self._at = found
        self._pass(kind, but_spaces=True)
        self._at += len(marker)
        return True

    def _sees(self, expected: str) -> Step[bool]:
        while not self._ended and (ahead := self._text[self._at : self._at + len(expected)]) != expected:
            if not expected.startswith(ahead):
                break
            yield
        return self._text.startswith(expected, self._at)

    def _take(self, expected: str) -> Step[bool]:
        seen = yield from self._sees(expected)
        self._at += len(expected) * seen
        return seen

    def _skip(self, run: re.Pattern[str]) -> Step[str]:
        start = self._at - self._kept
        while True:
            match = run.match(self._text, self._at)
            self._at = match.end() if match else self._at
            if self._at < len(self._text) or self._ended:
                return self._text[self._kept + start : self._at]
            yield

    def _drop(self, run: re.Pattern[str]) -> Step[None]:
        """Forget what has been read, and a run of characters after it."""
        yield from self._skip(run)
        self._kept = self._at

    def _open(self, name: str) -> None:
        self._kept, self._calls_read = self._at, self._calls_read + 1
        self._emit("call", name)

    def _pass(self, kind: Kind | Literal["arguments"], but_spaces: bool = False) -> None:
        text = self._text[self._kept : self._at]
        text = text.rstrip() if but_spaces else text
        self._kept += len(text)
        self._emit(kind, text)

    def _emit(self, kind: Kind | Literal["arguments"], text: str) -> None:
        if text and (self._syntax.parallel_calls or self._calls_read <= 1):
            self._pieces.append((kind, text))
