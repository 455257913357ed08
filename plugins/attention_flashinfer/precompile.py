"""Compiles, on all cores, the FlashInfer modules that conformance will ask for on this card."""

from collections import Counter

import click

from mortice.planning.devices import local_device
from mortice_attention_flashinfer import CAPABILITIES, modules, mortice_attention_backends
from mortice_attention_flashinfer.choice import Variant, choose
from mortice_conformance.declared import fit
from mortice_conformance.triage import choose_cases


@click.command(help=__doc__)
@click.option("--case", "patterns", multiple=True, metavar="GLOB", help="As for `mortice conformance`.")
@click.option("--plugin-option", "pairs", multiple=True, metavar="KEY=VALUE", help="Likewise.")
def precompile(patterns: tuple[str, ...], pairs: tuple[str, ...]) -> None:
    device = local_device("cuda")
    options = {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
    variants: set[Variant] = set()
    for case in choose_cases(mortice_attention_backends()[0], patterns):
        fitted, refusals = fit(case, CAPABILITIES, device)
        if not refusals:
            variants.update(choose(fitted.spec, device.compute_capability, options))
    counts = Counter(variant.kind for variant in variants)
    click.echo("Modules: " + ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())))
    # The slowest start first, so that no core is left idle at the end.
    modules.load(sorted(variants, key=lambda variant: (variant.kind != "fa3", -variant.head_dim)))


if __name__ == "__main__":
    precompile()
