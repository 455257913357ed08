"""A reply as blocks of reasoning, text and calls. Streams send the deltas, and whole replies the blocks."""

import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mortice.request import Completion
from mortice.server.chat.parser import Kind, Parser
from mortice.server.chat.syntax import Syntax


def _call_id() -> str:
    """Mistral's templates take back no other form."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass
class Block:
    kind: Kind
    number: int
    """Among the reply's blocks of its kind."""
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Delta(NamedTuple):
    block: Block
    text: str
    opens: bool
    """The block is new, so the one before it is complete."""


class Reply:
    def __init__(self, syntax: Syntax, prompt: Sequence[int]) -> None:
        self.completion = Completion(prompt)
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        """With its markers. This is exact if parts come a token at a time."""
        self._parser, self._counts = Parser(syntax), {"reasoning": 0, "text": 0, "call": 0}

    def add(self, part: Completion) -> list[Delta]:
        self.completion.extend(part)
        was_thinking, deltas = self._parser.thinking, []
        for kind, text in self._parser.add(part.text, last=part.finish_reason is not None):
            if kind == "call":
                deltas.append(Delta(self._open(kind, text, _call_id()), "", True))
                continue
            opens = False
            if kind != "arguments" and (opens := not self.blocks or self.blocks[-1].kind != kind):
                self._open(kind)
            self.blocks[-1].pieces.append(text)
            deltas.append(Delta(self.blocks[-1], text, opens))
        if was_thinking or self._parser.thinking:
            self.reasoning_tokens += len(part.token_ids)
        return deltas

    def _open(self, kind: Kind, name: str = "", call_id: str = "") -> Block:
        self.blocks.append(Block(kind, self._counts[kind], name, call_id))
        self._counts[kind] += 1
        return self.blocks[-1]

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"] | None:
        done = self.completion
        called = self._counts["call"] and done.finish_reason == "stop" and done.stop_string is None
        return "tool_calls" if called else done.finish_reason
