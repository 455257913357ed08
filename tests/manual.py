"""The examples in docs/, for tests that have a server or an engine to run them on."""

import re
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def examples(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def swapped(code, swaps):
    for old, new in swaps.items():
        code = code.replace(old, new)
    return code
