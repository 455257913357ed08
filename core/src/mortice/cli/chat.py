"""`mortice chat`."""

import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

from mortice.cli.options import engine_options, load_settings
from mortice.cli.sampling import opening, sampling_options, take_sampling
from mortice.cli.terminal import show, tell
from mortice.errors import RequestError
from mortice.request import SamplingParams

if TYPE_CHECKING:
    from mortice.llm import LLM

KEYS = "Ctrl-C ends a reply, /clear forgets the conversation, and /exit or Ctrl-D leaves."


def _reply(llm: "LLM", messages: list[dict[str, str]], params: SamplingParams) -> str:
    """Shows the reply as it comes, and gives as much of it as came."""
    text, ending = "", "\n"
    with suppress(KeyboardInterrupt), closing(llm.stream(messages, params)) as parts:
        for part in parts:
            text += part.text
            show(part.text)
            if part.finish_reason == "length":
                ending = " [cut at the token limit]\n"
    show(ending)
    return text


def _converse(llm: "LLM", system: str | None, params: SamplingParams) -> None:
    history = opening(system)
    while True:
        try:
            said = input("\n> " if sys.stdin.isatty() else "").strip()
            if said == "/exit":
                return
            if said == "/clear":
                history = opening(system)
            elif said:
                asked = [*history, {"role": "user", "content": said}]
                history = [*asked, {"role": "assistant", "content": _reply(llm, asked, params)}]
        except RequestError as error:
            tell(f"Error: {error}")
            tell(f"That message was left out. {KEYS}")
        except KeyboardInterrupt:
            tell(f"\n{KEYS}")
        except EOFError:
            return


@click.command(epilog=KEYS)
@sampling_options
@engine_options
def chat(system: str | None, **flags: Any) -> None:
    """Talk to MODEL in the terminal."""
    params, settings = take_sampling(flags), load_settings(flags)

    from mortice.llm import LLM

    with LLM(**settings.model_dump()) as llm:
        if sys.stdin.isatty():
            import readline  # noqa: F401  # gives `input` editing and history

            tell(KEYS)
        _converse(llm, system, params)
