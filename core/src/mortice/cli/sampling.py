"""The flags that `generate` and `chat` share."""

from typing import Any

import click

from mortice.cli.options import F
from mortice.request import SamplingParams
from mortice.settings import flag

_FROM_CHECKPOINT = "Unset: as in the checkpoint's generation_config.json."
_OPTIONS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "Most tokens of output. Unset: the checkpoint's, or all that fit."},
    "temperature": {"type": float, "help": f"0 is greedy. {_FROM_CHECKPOINT}"},
    "top_k": {"type": int, "help": _FROM_CHECKPOINT},
    "top_p": {"type": float, "help": _FROM_CHECKPOINT},
    "min_p": {"type": float, "help": _FROM_CHECKPOINT},
    "repetition_penalty": {"type": float, "help": _FROM_CHECKPOINT},
    "seed": {"type": int, "help": "Unset: a new one for each prompt."},
    "stop": {"multiple": True, "help": "Text that ends the output. Repeatable."},
}


def sampling_options(command: F) -> F:
    for name, option in reversed(_OPTIONS.items()):
        command = click.option(flag(name), **option)(command)
    return click.option("--system", help="A system message, to go before the user's.")(command)


def take_sampling(flags: dict[str, Any]) -> SamplingParams:
    return SamplingParams(**{name: flags.pop(name) for name in _OPTIONS})


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
