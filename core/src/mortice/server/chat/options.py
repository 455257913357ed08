"""What a chat request asks for beside its messages and its sampling."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from mortice.errors import RequestError

MAX_TOOLS = 512
MAX_TOOL_BYTES = 2**20
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False
    """Its arguments follow `parameters` even where the model is free to choose."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.:-]{1,128}", self.name, re.ASCII):
            raise RequestError(
                f"A tool's name is up to 128 letters, digits and _.:-, not {self.name[:80]!r}.", "tools"
            )
        if self.schema["type"] != "object":
            raise RequestError(f"The parameters of {self.name} must have the type object.", "tools")

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", **(self.parameters or NO_PARAMETERS)}

    def for_template(self) -> dict[str, Any]:
        parameters = self.schema | {"properties": self.schema.get("properties", {})}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    named_tool: str | None = None
    """The reply is one call of this tool."""
    parallel_calls: bool = True
    tool_format: str = "auto"
    thinking: bool | None = None
    thinking_budget: int | None = None
    """Most tokens of reasoning."""
    effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if len(msgspec.json.encode(self.tools)) > MAX_TOOL_BYTES:
            raise RequestError(f"The tools take more than {MAX_TOOL_BYTES >> 20} MiB.", "tools")
        if len(names) < len(self.tools):
            raise RequestError("Two tools have the same name.", "tools")
        if self.named_tool is not None and self.named_tool not in names:
            raise RequestError(
                f"tool_choice names {self.named_tool[:80]!r}, which is not in tools.", "tool_choice"
            )
        if self.must_call and not names:
            raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")

    @property
    def offered(self) -> Sequence[Tool]:
        """The tools that the model is told of."""
        return () if self.tool_choice == "none" else self.tools

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.offered if self.named_tool in (None, tool.name)]

    @property
    def is_constrained(self) -> bool:
        return self.must_call or bool(self.thinking_budget) or any(tool.strict for tool in self.callable)

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.named_tool is not None
