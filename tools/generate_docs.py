"""Rewrites the parts of the docs that come from the code, between `<!-- NAME -->` and `<!-- /NAME -->`."""

import re
from pathlib import Path

from mortice.cli.options import choices_of, default_of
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


def generated() -> dict[Path, str]:
    """What each page should hold."""
    blocks = [(ROOT / "docs/settings.md", "settings", settings_table())]
    backends = Registry().attention
    for readme in sorted(ROOT.glob("plugins/attention_*/README.md")):
        backend = backends[readme.parent.name.removeprefix("attention_")]
        blocks.append((readme, "support", support_table(backend.capabilities)))
    pages = {}
    for path, name, text in blocks:
        before, _, after = re.split(f"<!-- /?{name} -->", path.read_text(encoding="utf-8"))
        pages[path] = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    return pages


if __name__ == "__main__":
    for path, page in generated().items():
        path.write_text(page, encoding="utf-8")
