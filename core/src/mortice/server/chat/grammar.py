"""The grammar of a whole reply: reasoning, which is free, and then an answer or tool calls."""

from mortice.errors import RequestError
from mortice.server.chat.options import ChatOptions
from mortice.server.chat.syntax import ARGUMENTS, Syntax, ToolFormat
from mortice.server.grammars import Part, compile_grammar, json_part, lark, literal
from mortice.server.tokenizer import Tokenizer

ANY = "/(?s:.*)/"
NO_OBJECT = r"/\s*([^\s{](?s:.*))?/"


def reply_grammar(
    tokenizer: Tokenizer, syntax: Syntax, options: ChatOptions, answer: Part | None
) -> str | None:
    """`None` where the model is free to write anything."""
    if not (answer or options.is_constrained):
        return None
    rules = _Rules(tokenizer)
    thinking = rules.thinking(syntax, options.thinking_budget)
    forms = []
    if not options.must_call:
        forms.append(rules.part("answer", answer) if answer else rules.free_text(syntax))
    if syntax.calls:
        after_text = not (answer or options.must_call or syntax.calls.bare)
        forms.append(rules.calls(syntax.calls, options, syntax.parallel_calls, after_text))
    start = f"start: {thinking} ({' | '.join(forms)})"
    return compile_grammar({"reply": lark(start, *rules.lines)} | rules.parts)


def _without(marker: str) -> str:
    return f"{ANY} & ~({ANY} {literal(marker)} {ANY})"


class _Rules:
    """Each method adds rules, and gives the Lark expression that uses them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.lines: list[str] = []
        self.parts: dict[str, Part] = {}

    def part(self, name: str, part: Part) -> str:
        self.parts[name] = part
        return f"@{name}"

    def _rule(self, name: str, body: str, options: str = "") -> str:
        self.lines.append(f"{name}{options}: {body}")
        return name

    def _token(self, marker: str) -> str | None:
        """llguidance lets no text match a special token, nor an added one in angle brackets."""
        id = self._tokenizer.added.get(marker)
        return (
            f"<[{id}]>"
            if id is not None and (id in self._tokenizer.special_ids or marker[0] == "<")
            else None
        )

    def _marker(self, marker: str) -> str:
        return self._token(marker) or literal(marker)

    def _text_up_to(self, name: str, marker: str, most_tokens: int | None = None, start: str = "") -> str:
        if (token := self._token(marker)) is None:
            if most_tokens:
                raise RequestError(
                    f"A budget needs {marker} to be one token, which here it is not.", "thinking"
                )
            return self._rule(name, f"{start} {ANY} {literal(marker)}", "[lazy]")
        # The parser reads text, so it would take the marker for real if it were spelled out.
        text = self._rule(name.upper(), f"{start} ({_without(marker)})")
        return f"{self._rule(name, text, f'[max_tokens={most_tokens}]' if most_tokens else '')} {token}"

    def thinking(self, syntax: Syntax, budget: int | None) -> str:
        if syntax.thinking is None:
            return ""
        opening, closing = syntax.thinking
        opener = "" if syntax.begins_thinking else self._marker(opening)
        # As a lexeme of its own, a marker in plain text would lose to the longer match of a free answer.
        within = "" if self._token(opening) else opener
        thought = self._text_up_to("thought", closing, budget, within)
        return rf"({'' if within else opener} {thought} /\n{{1,2}}/?)" + "?" * bool(opener)

    def free_text(self, syntax: Syntax) -> str:
        """Text in which the parser finds no call."""
        if (form := syntax.calls) is None:
            return ANY
        bare = [NO_OBJECT, *map(_without, (syntax.thinking or ())[1:])] if form.bare else []
        return self._rule("FREE", " & ".join([_without(form.opening), *bare]))

    def calls(self, form: ToolFormat, options: ChatOptions, parallel: bool, after_text: bool) -> str:
        each = []
        for number, tool in enumerate(options.callable):
            arguments = self.part(f"arguments{number}", json_part(tool.schema, tool.strict))
            if form.key is None:
                each.append(f"{literal(tool.name)} {self._marker(ARGUMENTS)} {arguments}")
            else:
                # In JSON's own lexemes, or the lexer would settle on a call where an answer begins alike.
                name, value, key = (literal(literal(text)) for text in ("name", tool.name, form.key))
                each.append(f'"{{" {name} /: ?/ {value} /, ?/ {key} /: ?/ {arguments} "}}"')
        self._rule("call", " | ".join(each))
        opening = self._rule("opening", self._marker(form.opening))
        self._rule("closing", self._marker(form.closing))
        first = self._text_up_to("lead", form.opening) if after_text else opening + "?" * form.bare
        return f"{first} {form.many if parallel else form.one}"
