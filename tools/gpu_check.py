"""Checks Mortice on the GPU in this machine, offline, and gathers the results in one JSON report."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import click

from mortice import LLM, SamplingParams
from mortice.bench.workload import Workload
from mortice.planning.devices import local_device
from mortice.registry import Registry

ROOT = Path(__file__).parents[1]
MODELS = sorted((ROOT / "tools/models").iterdir())
JOBS = min(12, os.cpu_count() or 1)
DEVICE = "cuda"
SINGLE = Workload(requests=1, prompt_tokens=(128, 128), output_tokens=(512, 512))
BATCHES = {
    "batch": Workload(requests=256, prompt_tokens=(100, 1024), output_tokens=(100, 1024), temperature=0.6),
    "shared_prefix": Workload(
        requests=256, prompt_tokens=(32, 128), output_tokens=(256, 256), shared_prefix=4096, temperature=0.6
    ),
}
# fa3's modules are the slowest to compile, and the plain decode kernel takes only some GQA groups.
SAMPLES = {
    "prefill=fa3": ("model/*/bfloat16", "mixed/*", "lse/*/bfloat16", "non-causal/*/bfloat16"),
    "decode=plain": tuple(
        f"{cases}/float16" for cases in ("decode/*", "window/*", "lse/*", "graphs/plain", "graphs/window")
    ),
}
Result = dict[str, Any]
"""Its `ok` is `None` if the part is not for this card."""


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=subprocess.PIPE, text=True)


def mortice_json(*arguments: object) -> Result:
    done = python("-m", "mortice", *arguments, "--json")
    return {"ok": done.returncode == 0, **json.loads(done.stdout or "{}")}


def attempt(check: Callable[[], Result]) -> Result:
    """A check that breaks has failed, and the others still run."""
    try:
        return check()
    except Exception as error:
        traceback.print_exc()
        return {"ok": False, "error": f"{type(error).__name__}: {error}"}


def for_each_model(check: Callable[[Path], Result]) -> Result:
    results = {model.name: attempt(partial(check, model)) for model in MODELS}
    return {"ok": all(result["ok"] for result in results.values()), **results}


def conformance(plugin: str, *flags: str) -> Result:
    supports, device = Registry().attention.choose(plugin).capabilities.supports, local_device(DEVICE)
    if not any(support.covers(device) for support in supports):
        return {"ok": None, "reason": f"{plugin} does not declare this card"}
    if plugin == "flashinfer":
        python("plugins/attention_flashinfer/precompile.py", *flags).check_returncode()
    done = mortice_json("conformance", "--device", DEVICE, "--plugin", plugin, "--jobs", JOBS, *flags)
    return {"ok": done["ok"], **done.get("plugins", {}).get(plugin, {})}


def flashinfer_sample(option: str, *flags: str) -> Result:
    cases = [f"--case={pattern}" for pattern in SAMPLES[option]]
    return conformance("flashinfer", f"--plugin-option={option}", *cases, *flags)


def flashinfer_fa3() -> Result:
    if local_device(DEVICE).compute_capability != 90:
        return {"ok": None, "reason": "fa3 needs sm90"}
    return flashinfer_sample("prefill=fa3")


def parity() -> Result:
    """Every test whose name says that it runs on a GPU."""
    parallel = ["--numprocesses", JOBS] if util.find_spec("xdist") else []
    # The other files import clients that an offline machine need not have.
    tests = [*ROOT.glob("tests/test_*.py"), *ROOT.glob("plugins/*/tests/test_*.py")]
    files = [file for file in sorted(tests) if "_on_a_gpu" in file.read_text()]
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        done = python(
            "-m", "pytest", "-q", "--tb=short", *parallel, "-k", "on_a_gpu", *files, "--junitxml", report.name
        )
        click.echo(done.stdout, err=True)
        cases = list(ElementTree.parse(report).iter("testcase"))
    outcomes = {
        outcome: [case.attrib["name"] for case in cases if any(child.tag in tags for child in case)]
        for outcome, tags in (("failed", ("failure", "error")), ("not_run", ("skipped",)))
    }
    passed = len(cases) - sum(map(len, outcomes.values()))
    return {"ok": done.returncode == 0 and passed > 0, "passed": passed, **outcomes}


def speed() -> Result:
    import torch

    from mortice.bench.limits import measure_bandwidth

    bandwidth = measure_bandwidth(local_device(DEVICE))
    torch.cuda.empty_cache()  # or the engines would find less memory
    return {
        "bandwidth": bandwidth,
        **(plain := for_each_model(partial(serve, bandwidth, None))),
        "int4": (packed := for_each_model(partial(serve, bandwidth, "int4"))),
        "ok": plain["ok"] and packed["ok"],
    }


def serve(bandwidth: float, quantization: str | None, model: Path) -> Result:
    """A quantised model is timed on one stream only."""
    from mortice.bench.offline import run

    def rate(load: Workload) -> float:
        return float(run(llm, load)["output_tokens_per_second"])

    # Random weights repeat themselves, so speculation would time their text and not the kernels.
    settings: Result = {"device": DEVICE, "quantization": quantization, "speculation": False}
    open_model = partial(LLM, str(model), load_format="dummy", **settings)
    if quantization is None:
        open_model().close()  # fills the compiler's cache
    start = time.perf_counter()
    with open_model() as llm:
        llm.generate([1], SamplingParams(max_tokens=1))
        figures: Result = {"start" if quantization else "warm_start": time.perf_counter() - start}
        figures["single"] = statistics.median(rate(SINGLE) for _ in range(3))
        description, weights = llm.plan.facts.description, llm.plan.memory.weights
        # A step reads one row of an embedding that is not also the head.
        unread = 0 if description.tied_head else 2 * description.vocab_size * description.hidden_size
        figures["share_of_bandwidth"] = figures["single"] * (weights - unread) / bandwidth
        if quantization is None:
            figures |= {name: rate(load) for name, load in BATCHES.items()}
        # Figures from a fall-back are not those of the path that is being checked.
        fell_back = any("Running without" in note for note in llm.plan.notes)
        return {"ok": not fell_back, "plugins": llm.plan.plugins, "notes": llm.plan.notes, **figures}


PARTS: dict[str, Callable[[], Result]] = {
    "sdpa": partial(conformance, "sdpa"),
    "triton": partial(conformance, "triton"),
    "xformers": partial(conformance, "xformers"),
    "flashinfer": partial(conformance, "flashinfer", "--plugin-option=prefill=fa2"),
    "flashinfer-fa3": flashinfer_fa3,
    "flashinfer-plain": partial(flashinfer_sample, "decode=plain", "--plugin-option=prefill=fa2"),
    "parity": parity,
    "attention": partial(for_each_model, partial(mortice_json, "bench", "attention")),
    "speed": speed,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    default="gpu-check.json",
    help="Other parts' results are kept.",
)
def main(parts: tuple[str, ...], report: Path) -> None:
    import torch

    if not torch.cuda.is_available():
        raise click.ClickException("torch sees no GPU, so nothing was run.")
    machine = {
        "gpu": torch.cuda.get_device_name(),
        **{name: metadata.version(name) for name in ("torch", "triton")},
    }
    try:
        results = json.loads(report.read_text()) if report.exists() else {}
        report.write_text(json.dumps(results, indent=1))
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Cannot keep the report in {report}: {error}") from error
    for name in parts or PARTS:
        start = time.perf_counter()
        result = results[name] = attempt(PARTS[name])
        result |= {"seconds": time.perf_counter() - start, "machine": machine}
        report.write_text(json.dumps(results, indent=1))
        verdict = {True: "ok", False: "FAILED", None: "not run"}[result["ok"]]
        click.echo(f"{name}: {verdict} in {result['seconds']:.0f} s")
    sys.exit(any(results[name]["ok"] is False for name in parts or PARTS))


if __name__ == "__main__":
    main()
