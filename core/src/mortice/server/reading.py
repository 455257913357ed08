"""Reads what the front needs of a checkpoint: its facts, tokenizer and defaults."""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import redirect_stdout, suppress

from mortice.errors import MorticeError
from mortice.planning.facts import ModelFacts
from mortice.planning.plan import check_names
from mortice.registry import Registry
from mortice.server.admission import Admission
from mortice.server.checkpoint import Checkpoint
from mortice.server.launcher import Launcher
from mortice.server.tokenizer import Tokenizer
from mortice.settings import Settings, read_text_file


def read_model(settings: Settings, own_process: bool) -> tuple[Launcher, Admission, Tokenizer | None]:
    """`own_process` means that no other code in this process will want transformers' models."""
    registry = Registry(settings.plugins)
    check_names(settings, registry)
    template = None if settings.chat_template is None else read_text_file(settings.chat_template)
    checkpoint = Checkpoint(settings)
    lean = own_process and not settings.trust_remote_code and _is_text_only(checkpoint, registry)
    if lean:
        _import_transformers_without_torch()
    config, defaults = checkpoint.config(), checkpoint.generation_defaults()
    try:
        facts = ModelFacts.read(config, registry, settings.trust_remote_code)
    except MorticeError:
        if not lean:
            raise
        facts = _facts_from_a_child(checkpoint, settings)
    loaded = checkpoint.tokenizer()
    images = checkpoint.images(registry.families[facts.family], config, loaded)
    tokenizer = None if loaded is None else Tokenizer(loaded, template, images)
    eos_ids = (
        defaults.get("eos_token_id", getattr(config, "eos_token_id", None)),
        tokenizer.eos_token_id if tokenizer else None,
    )
    admission = Admission(facts.description.vocab_size, defaults, eos_ids, settings.max_input_tokens)
    return Launcher(settings, registry, checkpoint, facts), admission, tokenizer


def _is_text_only(checkpoint: Checkpoint, registry: Registry) -> bool:
    with suppress(ValueError, LookupError, TypeError):  # transformers will say what is wrong
        kind = json.loads(read_text_file(checkpoint.folder / "config.json"))["model_type"]
        return registry.families[kind].build_image_processor is None
    return False


def _import_transformers_without_torch() -> None:
    """Configs and tokenizers do not need it, and it would cost the front a second and 240 MB."""
    if "torch" not in sys.modules:
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import transformers  # noqa: F401
        finally:
            del sys.modules["torch"]


def _facts_from_a_child(checkpoint: Checkpoint, settings: Settings) -> ModelFacts:
    """For a description that needs torch after all, as scaled RoPE and the fallback do."""
    command, question = [sys.executable, "-P", "-m", __name__], pickle.dumps((checkpoint, settings.plugins))
    done = subprocess.run(command, input=question, stdout=subprocess.PIPE, process_group=0)
    if done.returncode:
        raise MorticeError(f"The process that read the config ended with status {done.returncode}.")
    answer: ModelFacts | MorticeError = pickle.loads(done.stdout)
    if isinstance(answer, MorticeError):
        raise answer
    return answer


def _answer() -> None:
    checkpoint, plugins = pickle.load(sys.stdin.buffer)
    answer: ModelFacts | MorticeError
    try:
        with redirect_stdout(sys.stderr):
            answer = ModelFacts.read(checkpoint.config(), Registry(plugins))
    except MorticeError as error:
        answer = error
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly if the front was interrupted
    pickle.dump(answer, sys.stdout.buffer)


if __name__ == "__main__":
    _answer()
