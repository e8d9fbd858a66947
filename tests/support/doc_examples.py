"""The Python examples in the manual's pages."""

import re
from pathlib import Path


def examples_on(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
