"""Constraints on the output, as llguidance's grammars. Each is checked here, and followed by the engine."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from mortice.errors import RequestError
from mortice.request import SamplingParams
from mortice.server.grammar_check import problem_with
from mortice.server.jsontext import read_json

MAX_GRAMMAR_BYTES = 2**18
Part = dict[str, Any]
"""One grammar of the list that llguidance takes. Others refer to it as `@name`."""
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""Where any white space is allowed, a model can write it for ever."""


def literal(text: str) -> str:
    """`text` in a Lark grammar."""
    return json.dumps(text, ensure_ascii=False)


def lark(*rules: str) -> Part:
    return {"lark_grammar": "\n".join(rules)}


def json_part(schema: Mapping[str, Any] | str, strict: bool = True) -> Part:
    """Unless `strict`, keywords that llguidance cannot enforce are passed over rather than refused."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not JSON: {error}.") from None
    _check_size(text)
    if not isinstance(read := read_json(text, "The schema"), dict):
        raise RequestError("The schema must be a JSON object.")
    return {
        "json_schema": read | {"x-guidance": _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}}
    }


def constraint_of(params: SamplingParams) -> Part | None:
    if params.json_schema is not None:
        return json_part(params.json_schema)
    if params.regex is not None:
        _check_size(params.regex)
        return lark(json.loads(LLMatcher.grammar_from_regex(params.regex))["grammars"][0]["lark_grammar"])
    if params.choice is not None:
        _check_size(" | ".join(params.choice))
        return lark("start: CHOICE", "CHOICE: " + " | ".join(map(literal, params.choice)))
    return None


def compile_grammar(parts: Mapping[str, Part]) -> str:
    """The first part is the whole. This may block for seconds."""
    grammar = json.dumps(
        {"grammars": [{"name": name} | part for name, part in parts.items()]}, ensure_ascii=False
    )
    _check_size(grammar)
    if problem := problem_with(grammar):
        raise RequestError(f"The constraint on the output cannot be used: {problem}")
    return sys.intern(grammar)  # a batch of prompts holds one copy


def _check_size(text: str) -> None:
    try:
        if len(text.encode()) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"The constraint on the output is larger than {MAX_GRAMMAR_BYTES >> 10} KiB.")
    except UnicodeEncodeError:
        raise RequestError("The constraint on the output has half of a surrogate pair.") from None
