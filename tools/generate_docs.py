"""Rewrites the parts of the docs that come from the code, between `<!-- NAME -->` and `<!-- /NAME -->`."""

import re
from pathlib import Path

from mortice.cli.options import choices_of, default_of
from mortice.cli.peers import ALIASES, INSTEAD, SGLANG_TOTAL_TOKENS
from mortice.cli.plugins import support_table
from mortice.registry import Registry
from mortice.settings import Settings, flag

ROOT = Path(__file__).parents[1]


def settings_table() -> str:
    rows = ["| Flag | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in Settings.model_fields.items():
        choices = ", ".join(f"`{choice}`" for choice in choices_of(field.annotation))
        shown = f"--[no-]{flag(name)[2:]}" if field.annotation is bool else flag(name)
        default = "" if field.is_required() else default_of(name)
        rows.append(f"| `{shown}` | {default} | {choices and f'One of {choices}. '}{field.description} |")
    return "\n".join(rows)


def aliases_table() -> str:
    rows = ["| Flag | Of | Is taken as | Difference |", "| --- | --- | --- | --- |"]
    order = list(Settings.model_fields)
    for alias in sorted([*ALIASES, SGLANG_TOTAL_TOKENS], key=lambda alias: order.index(alias.setting)):
        ours = flag(alias.setting)
        if alias.switch is False:
            ours = f"--no-{ours[2:]}"
        elif isinstance(alias.switch, str):
            ours += f" {alias.switch}"
        rows.append(f"| `{alias.flag}` | {alias.peers} | `{ours}` | {alias.caveat} |")
    return "\n".join(rows)


def instead_table() -> str:
    rows = ["| Flag | Instead |", "| --- | --- |"]
    for flags, advice in INSTEAD.items():
        row = f"| {', '.join(flags.split())} | {advice[0].upper()}{advice[1:]}. |"
        rows.append(re.sub(r"--[a-z-]+", r"`\g<0>`", row))
    return "\n".join(rows)


def generated() -> dict[Path, str]:
    """What each page should hold."""
    blocks = [
        (ROOT / "docs/settings.md", "settings", settings_table()),
        (ROOT / "docs/migrating.md", "aliases", aliases_table()),
        (ROOT / "docs/migrating.md", "instead", instead_table()),
    ]
    backends = Registry().attention
    for readme in sorted(ROOT.glob("plugins/attention_*/README.md")):
        backend = backends[readme.parent.name.removeprefix("attention_")]
        blocks.append((readme, "support", support_table(backend.capabilities)))
    pages: dict[Path, str] = {}
    for path, name, text in blocks:
        before, _, after = re.split(f"<!-- /?{name} -->", pages.get(path) or path.read_text(encoding="utf-8"))
        pages[path] = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    return pages


if __name__ == "__main__":
    for path, page in generated().items():
        path.write_text(page, encoding="utf-8")
