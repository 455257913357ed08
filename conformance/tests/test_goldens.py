from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mortice.errors import MorticeError
from mortice.plugin import Capabilities, Feature, reference
from mortice_conformance import goldens
from mortice_conformance.catalogue import common_cases
from mortice_conformance.examine import HOST


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Goldens of a few scenarios, in a file that a test may spoil."""
    few = {name: one for name, one in goldens.scenarios().items() if name.startswith("sinks/")}
    monkeypatch.setattr(goldens, "scenarios", lambda: few)
    monkeypatch.setattr(goldens, "PATH", tmp_path / "goldens")
    goldens.regenerate()
    goldens.pinned.cache_clear()
    yield goldens.PATH
    goldens._stored.cache_clear()
    goldens.pinned.cache_clear()


def test_this_machine_reproduces_the_committed_goldens(invoke):
    assert invoke("--goldens", "verify").exit_code == 0
    assert goldens.PATH.stat().st_size < 10e6


@pytest.mark.parametrize("part", ["inputs", "output", "log-sum-exp"])
def test_a_changed_golden_is_found_and_regenerating_mends_it(invoke, copy, part):
    tensors = {name: tensor.clone() for name, tensor in load_file(copy).items()}
    tensors[f"sinks/verify:{part}"].view(-1)[-1] += 1 if part == "inputs" else 1e-5
    save_file(tensors, copy)
    assert (
        str(invoke("--goldens", "verify").exception) == f"sinks/verify does not reproduce its golden {part}."
    )
    assert invoke("--goldens", "regenerate").exit_code == 0


def test_a_changed_reference_is_not_held_against_a_plugin(copy, monkeypatch):
    attend = reference.attend
    monkeypatch.setattr(reference, "attend", lambda q, *others: attend(q * 1.0001, *others))
    with pytest.raises(MorticeError, match="The suite is at fault"):
        goldens.pinned(goldens.scenarios()["sinks/decode"])


def test_names_are_unique_and_each_scenario_has_one_meaning():
    cases = common_cases()
    assert len({case.name for case in cases}) == len(cases) >= 300
    assert len({case.scenario for case in cases}) == len(goldens.scenarios())


def test_paging_rounds_no_input():
    """Otherwise one golden could not serve three dtypes."""
    layouts = Capabilities(supports=())
    for case in common_cases():
        if case.dtype == "float32" or case.topic not in ("layers", "large-logits", "precision"):
            continue
        for trial in goldens.solve(case.scenario).trials[0]:
            paged = replace(trial, spec=case.spec).paged(layouts, HOST)
            assert torch.equal(paged.q.float(), torch.cat(trial.queries)), case.name
            keys = paged.k_cache[paged.batch.page_table[0]].flatten(0, 1)[: len(trial.keys[0])].float()
            assert torch.equal(keys * trial.layer.key_scale, trial.keys[0]), case.name


def test_every_pair_of_features_that_the_contract_allows_has_a_case():
    pairs = {case.spec.features for case in common_cases() if len(case.spec.features) == 2}
    assert len(pairs) == len(Feature) * (len(Feature) - 1) // 2 - 2
