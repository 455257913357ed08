"""Reads what the front needs of a checkpoint: its facts, tokenizer and defaults."""

import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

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
        with ProcessPoolExecutor(1, get_context("spawn")) as child:  # scaled RoPE needs torch, for one
            facts = child.submit(_facts, checkpoint, settings).result()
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


def _facts(checkpoint: Checkpoint, settings: Settings) -> ModelFacts:
    return ModelFacts.read(checkpoint.config(), Registry(settings.plugins))
