"""How models mark their reasoning and their tool calls."""

from dataclasses import dataclass

from mortice.errors import RequestError

THINKING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
ARGUMENTS, CALL_ID = "[ARGS]", "[CALL_ID]"


@dataclass(frozen=True)
class ToolFormat:
    opening: str
    one: str
    """In Lark, what follows the opening marker where there is one `call`."""
    many: str
    closing: str = ""
    key: str | None = "arguments"
    """A call is an object with its name and this. `None`: it is `name[ARGS]{...}`."""
    bare: bool = False
    """A reply may begin with a call that has no opening marker."""


HERMES = ToolFormat(
    "<tool_call>",
    one=r'"\n" call "\n" closing',
    many=r'"\n" call "\n" closing ("\n" opening "\n" call "\n" closing)*',
    closing="</tool_call>",
)
LLAMA = ToolFormat("<|python_tag|>", one="call", many='call ("; " call)*', key="parameters", bare=True)
MISTRAL_LIST = ToolFormat("[TOOL_CALLS]", one='" "? "[" call "]"', many='" "? "[" call (/, ?/ call)* "]"')
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", one="call", many="call (opening call)*", key=None)


def tool_format(name: str, template: str) -> ToolFormat:
    """`name` is the setting."""
    if "tools" not in template:
        raise RequestError(
            "This model's chat template does not show it tools: serve it with a --chat-template that does.",
            "tools",
        )
    if name == "auto":
        name = _format_of(template)
    mistral = MISTRAL_NAMED if ARGUMENTS in template else MISTRAL_LIST
    return {"hermes": HERMES, "llama": LLAMA, "mistral": mistral}[name]


def _format_of(template: str) -> str:
    # Qwen3-Coder and GLM have Hermes' markers around something other than JSON.
    if HERMES.opening in template and "<function=" not in template and "<arg_key>" not in template:
        return "hermes"
    if MISTRAL_LIST.opening in template:
        return "mistral"
    if "ipython" in template and '"parameters"' in template:
        return "llama"
    raise RequestError(
        "This model's chat template has none of the tool formats hermes, llama and mistral. "
        "If it writes one of them, serve it with --tool-format.",
        "tools",
    )


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """What one reply may hold beside its answer."""

    thinking: tuple[str, str] | None = None
    """The markers around its reasoning, which comes first or not at all."""
    begins_thinking: bool = False
    """The prompt has written the first of them."""
    calls: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()
    parallel_calls: bool = True
    calls_follow_text: bool = True
    """Not so with a constrained answer, which may well quote a marker."""
    marker_ids: frozenset[int] = frozenset()
    """Special tokens that must be kept in the text, for the parser to see."""

    @property
    def markers(self) -> list[str]:
        calls = [self.calls.opening, self.calls.closing, ARGUMENTS, CALL_ID] if self.calls else []
        return [*(self.thinking or ()), *calls]


PLAIN = Syntax()
