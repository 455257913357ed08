"""An engine inside the test's own process, which starts in a fraction of the time of a real one."""

from pathlib import Path

import torch
import transformers

from mortice import Completion
from mortice.engine.messages import Request, Start
from mortice.engine.probe import prove_attention, prove_ops
from mortice.engine.startup import build_engine, load_worker
from mortice.models.ranks import Ranks
from mortice.planning.devices import local_device
from mortice.planning.facts import ModelFacts
from mortice.planning.plan import make_plan
from mortice.registry import Registry
from mortice.settings import Settings

SMALL = {"max_batch_tokens": 64, "kv_cache_tokens": 2048, "max_sequences": 16, "device": "cpu"}


@torch.inference_mode()
def engine_for(folder, **settings):
    """Keyword arguments are the server's settings. The engine gets a `plan` attribute."""
    settings, registry = Settings.load(model=str(folder), **SMALL | settings), Registry()
    facts = ModelFacts.read(transformers.AutoConfig.from_pretrained(folder), registry)
    plan = make_plan(facts, [local_device(settings.device)], settings, registry)
    assert plan.servable, plan.problems
    start = Start(plan, None, {}, settings.scheduler, settings.prefix_cache, 0, settings.speculation)
    kernels = prove_attention(start, registry, lambda stage: None)
    ops = prove_ops(plan, kernels, lambda stage: None)
    files = None if settings.load_format == "dummy" else sorted(map(str, Path(folder).glob("*.safetensors")))
    loaded = load_worker(plan, files, kernels, ops, registry, Ranks())
    engine, _ = build_engine(start, *loaded, ops, registry, lambda stage: None)
    engine.plan = plan
    return engine


@torch.inference_mode()
def complete(engine, requests, vocabulary=None):
    """A completion with no text for each request."""
    completions = {request.id: Completion(request.prompt) for request in requests}
    for progress in engine.run(requests, vocabulary):
        completion = completions[progress.id]
        completion.token_ids += [] if progress.token is None else [progress.token]
        completion.logprobs += filter(None, [progress.logprobs])
        completion.prompt_logprobs += progress.prompt_logprobs or []
        completion.finish_reason, completion.cached_tokens = progress.finish, progress.cached_tokens
    return list(completions.values())


def scored(prompts, max_tokens=24, **more):
    """Sampled requests that report every log-probability, for `tiny.logprob_errors`."""
    fields = {"temperature": 1.0, "logprobs": 0, "prompt_logprobs": 0} | more
    return [
        Request(id=i, seed=i, prompt=one, max_tokens=max_tokens, **fields) for i, one in enumerate(prompts)
    ]
