"""Checks Mortice on the GPU in this machine, offline, and gathers the results in one JSON report."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import click

ROOT = Path(__file__).parents[1]
MODELS = sorted((ROOT / "tools/models").iterdir())
JOBS = min(12, os.cpu_count() or 1)
Result = dict[str, Any]


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=subprocess.PIPE, text=True)


def mortice_json(*arguments: object) -> Result:
    done = python("-m", "mortice", *arguments, "--json")
    return {"ok": done.returncode == 0, **json.loads(done.stdout or "{}")}


def conformance(plugin: str, *flags: str) -> Result:
    done = mortice_json("conformance", "--device", "cuda", "--plugin", plugin, "--jobs", JOBS, *flags)
    return {"ok": done["ok"], **done.get("plugins", {}).get(plugin, {})}


def flashinfer(*flags: str) -> Result:
    python("plugins/attention_flashinfer/precompile.py", *flags)
    return conformance("flashinfer", *flags)


def parity() -> Result:
    """The ops against torch's, and every family against transformers, with and without graphs."""
    parallel = ["--numprocesses", JOBS] if util.find_spec("xdist") else []
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        files = "tests/test_ops.py", "tests/test_families.py"
        done = python(
            "-m", "pytest", "-q", "--tb=short", *parallel, "-k", "on_a_gpu", *files, "--junitxml", report.name
        )
        click.echo(done.stdout, err=True)
        cases = {
            case.attrib["name"]: [child.tag for child in case]
            for case in ElementTree.parse(report).iter("testcase")
        }
    others = {name: outcome for name, outcome in cases.items() if outcome}
    return {"ok": done.returncode == 0 and not others, "passed": len(cases) - len(others), "others": others}


def attention() -> Result:
    results = {model.name: mortice_json("bench", "attention", model) for model in MODELS}
    return {"ok": all(result["ok"] for result in results.values()), **results}


def speed() -> Result:
    from mortice import LLM, SamplingParams
    from mortice.bench.limits import measure_bandwidth
    from mortice.bench.offline import run
    from mortice.bench.workload import Workload
    from mortice.planning.devices import local_device

    single = Workload(requests=1, prompt_tokens=(128, 128), output_tokens=(512, 512))
    batch = Workload(requests=256, prompt_tokens=(100, 1024), output_tokens=(100, 1024), temperature=0.6)
    results: Result = {"ok": True, "bandwidth": measure_bandwidth(local_device("cuda"))}
    for model in MODELS:
        LLM(str(model), load_format="dummy").close()  # fills the compiler's cache
        start = time.perf_counter()
        with LLM(str(model), load_format="dummy") as llm:
            llm.generate([1], SamplingParams(max_tokens=1))
            figures: Result = {
                "plugins": llm.plan.plugins,
                "notes": llm.plan.notes,
                "warm_start": time.perf_counter() - start,
            }
            rates = sorted(run(llm, single)["output_tokens_per_second"] for _ in range(3))
            description, weights = llm.plan.facts.description, llm.plan.memory.weights
            # A step reads one row of an embedding that is not also the head.
            unread = 0 if description.tied_head else 2 * description.vocab_size * description.hidden_size
            figures |= {
                "single": rates[1],
                "share_of_bandwidth": rates[1] * (weights - unread) / results["bandwidth"],
            }
            results[model.name] = figures | {"batch": run(llm, batch)["output_tokens_per_second"]}
    return results


PARTS: dict[str, Callable[[], Result]] = {
    "sdpa": partial(conformance, "sdpa"),
    "triton": partial(conformance, "triton"),
    "xformers": partial(conformance, "xformers"),
    "flashinfer": partial(flashinfer, "--plugin-option", "prefill=fa2"),
    # fa3's modules are the slowest to compile, so it is sampled.
    "flashinfer-fa3": partial(flashinfer, "--case", "model/*/bfloat16", "--case", "mixed/*/bfloat16"),
    "parity": parity,
    "attention": attention,
    "speed": speed,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--report",
    type=click.Path(path_type=Path),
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
    failed = []
    for name in parts or PARTS:
        start = time.perf_counter()
        result = PARTS[name]() | {"seconds": time.perf_counter() - start, "machine": machine}
        earlier = json.loads(report.read_text()) if report.exists() else {}
        report.write_text(json.dumps(earlier | {name: result}, indent=1))
        click.echo(f"{name}: {'ok' if result['ok'] else 'FAILED'} in {result['seconds']:.0f} s")
        failed += [] if result["ok"] else [name]
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
