"""A scenario's inputs and right answer, and the committed file that pins both.

Whole outputs would take a hundred megabytes. The file holds a digest of the inputs, every
log-sum-exp, and output vectors spread evenly over the scenario. The reference supplies the vectors
between them, once it has reproduced all of that.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mortice.errors import MorticeError
from mortice.plugin import CONTRACT_VERSION, AttentionLayer
from mortice.plugin.memory import torch_dtype
from mortice.plugin.trial import Trial
from mortice_conformance.case import Scenario
from mortice_conformance.catalogue import common_cases

PATH = Path(__file__).parent / "data" / f"goldens-v{CONTRACT_VERSION}.safetensors"
KEPT_VALUES = 4096


@dataclass(frozen=True)
class Solved:
    trials: list[list[Trial]]
    """By step, then by layer."""
    out: Tensor
    """[queries, heads, head dim] in float64, for all the trials in that order."""
    lse: Tensor

    def kept_rows(self) -> Tensor:
        vectors = self.lse.numel()
        count = min(vectors, KEPT_VALUES // self.out.shape[-1])
        return torch.arange(count) * (vectors - 1) // max(1, count - 1)

    def golden(self) -> dict[str, Tensor]:
        digest = hashlib.sha256()
        for trial in (trial for step in self.trials for trial in step):
            for tensor in (*trial.queries, *trial.keys, *trial.values):
                digest.update(tensor.numpy().astype("<f4").tobytes())
        return {
            "inputs": torch.tensor(list(digest.digest()), dtype=torch.uint8),
            "output": self.out.flatten(0, 1)[self.kept_rows()].float(),
            "log-sum-exp": self.lse.float().contiguous(),
        }


def _other_layer(layer: AttentionLayer) -> AttentionLayer:
    slopes, sinks = (x if x is None else x.flip(0) for x in (layer.alibi_slopes, layer.sinks))
    return AttentionLayer(
        alibi_slopes=slopes, sinks=sinks, key_scale=layer.value_scale, value_scale=layer.key_scale
    )


def solve(scenario: Scenario) -> Solved:
    """Draw the inputs and run the reference."""
    first = Trial.draw(scenario.spec, [(1, 1)]).layer
    layers = [_other_layer(first) if index % 2 else first for index in range(scenario.layers)]

    def refine(x: Tensor) -> Tensor:
        """Thirds have no end in binary, so they fill whatever dtype they are rounded to."""
        return (x.double() * 2 / 3).to(torch_dtype(scenario.exact_in)).float() if scenario.exact_in else x

    def draw(step: int, layer: int) -> Trial:
        trial = Trial.draw(scenario.spec, scenario.steps[step], seed=step * len(layers) + layer)
        return replace(
            trial,
            queries=[refine(x) * scenario.magnitude for x in trial.queries],
            keys=[refine(x) * scenario.magnitude for x in trial.keys],
            values=[refine(x) for x in trial.values],
            layer=layers[layer],
        ).sharing(scenario.shared_prefix)

    trials = [[draw(step, layer) for layer in range(len(layers))] for step in range(len(scenario.steps))]
    outs, lses = zip(*(trial.expected() for step in trials for trial in step), strict=True)
    return Solved(trials, torch.cat(outs), torch.cat(lses))


@cache
def _stored() -> dict[str, Tensor]:
    if not PATH.exists():
        raise MorticeError(f"The golden outputs, {PATH}, are missing: reinstall mortice-conformance.")
    return load_file(PATH)


def _disagreement(name: str, solved: Solved) -> str | None:
    for part, made in solved.golden().items():
        stored = _stored().get(f"{name}:{part}")
        if stored is None:
            return f"{name} has no golden {part}"
        # Sums in another order may round to the neighbouring float32.
        if stored.shape != made.shape or not torch.allclose(made, stored, rtol=2**-22, atol=1e-12):
            return f"{name} does not reproduce its golden {part}"
    return None


@lru_cache(maxsize=32)
def pinned(scenario: Scenario) -> Solved:
    """The inputs and the answer that a plugin is held to."""
    solved = solve(scenario)
    if scenario.has_golden:
        if disagreement := _disagreement(scenario.name, solved):
            raise MorticeError(f"The suite is at fault, and not the plugin: {disagreement}.")
        solved.out.flatten(0, 1)[solved.kept_rows()] = _stored()[f"{scenario.name}:output"].double()
        solved.lse.copy_(_stored()[f"{scenario.name}:log-sum-exp"])
    return solved


def scenarios() -> dict[str, Scenario]:
    return {case.scenario.name: case.scenario for case in common_cases()}


def verify() -> list[str]:
    """Every way in which the file differs from what this machine makes."""
    wanted = scenarios()
    unused = sorted({key.partition(":")[0] for key in _stored()} - set(wanted))
    found = (_disagreement(name, solve(scenario)) for name, scenario in wanted.items())
    return [*filter(None, found), *(f"{name} has a golden but no case" for name in unused)]


def regenerate() -> None:
    tensors = {
        f"{name}:{part}": tensor
        for name, scenario in scenarios().items()
        for part, tensor in solve(scenario).golden().items()
    }
    save_file(tensors, PATH)
    _stored.cache_clear()
