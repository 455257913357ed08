"""`mortice generate`."""

import gc
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from mortice.cli.options import engine_options, load_settings
from mortice.cli.sampling import opening, sampling_options, take_sampling
from mortice.cli.terminal import show, tell

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.option("--input", "-i", "source", type=_FILE, help="A JSON Lines file of prompts, or - for stdin.")
@click.option("--output", "-o", type=_FILE, help="A new file for its results. Unset: standard output.")
@click.option("--resume", is_flag=True, help="Add to --output, and skip the lines that it has results for.")
@click.option("--chat", is_flag=True, help="Send each prompt as a user's message, through the chat template.")
@sampling_options
@engine_options
@click.argument("prompt", required=False)
def generate(
    prompt: str | None,
    source: Path | None,
    output: Path | None,
    resume: bool,
    chat: bool,
    system: str | None,
    **flags: Any,
) -> None:
    """Continue PROMPT with MODEL, or every line of --input. Exits with 1 if a line fails.

    A line is {"prompt": TEXT} or {"messages": [...]}, and may add an "id" and sampling parameters.
    """
    if (prompt is None) == (source is None):
        raise click.UsageError("After MODEL, give either a PROMPT or --input.")
    if (output and not source) or (resume and not output):
        raise click.UsageError("--resume needs --output, and --output needs --input.")
    params, settings = take_sampling(flags), load_settings(flags)

    from mortice.cli import batch, lines
    from mortice.llm import LLM

    parser = lines.Parser(params, opening(system), chat or system is not None)
    if source is None:
        with (
            LLM(**settings.model_dump()) as llm,
            closing(llm.stream(parser.wrap(str(prompt)), params)) as parts,
        ):
            for part in parts:
                show(part.text)
        show("\n")
        return

    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, signal.default_int_handler)
    with lines.open_input(source) as file, lines.open_output(output, resume) as (out, done):
        run = batch.Run(out, lines.count(file), done)
        try:
            with LLM(**settings.model_dump()) as llm:
                gc.freeze()  # or each full collection would walk all of transformers
                # Twice a step's worth, so that a request is always waiting for a free place.
                run.complete(llm, lines.numbered(file), parser, at_once=2 * settings.max_sequences)
        except KeyboardInterrupt:
            tell(f"Interrupted: {run.summary}" + (" --resume does the rest." if output else ""))
            sys.exit(130)
    tell(run.summary)
    sys.exit(1 if run.failed else 0)
