"""Finds and runs the Python examples of the README and the manual."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PYTHON_BLOCK = re.compile(r"^( *)```(?:python|py)\b[^\n]*\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """One Python block of a page. `page` is a path from the repository's root."""

    page: str
    line: int
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def needs_torchrun(self):
        return "init_process_group" in self.code

    def write(self, folder, device):
        """Write the example as a script whose line numbers are those of its page.

        Examples take a GPU whenever there is one, so for "cpu" their test for one is replaced.
        """
        code = self.code
        if device == "cpu":
            code = code.replace("torch.cuda.is_available()", "False")
        script = folder / "example.py"
        script.write_text("\n" * self.line + code, "utf-8")
        return script

    def run(self, folder, device="cpu"):
        """Run the example in an empty namespace, and return the names that it defined."""
        script, names = self.write(folder, device), {"__name__": "__main__"}
        exec(compile(script.read_text("utf-8"), script, "exec"), names)
        return names


def examples_on(page):
    text = page.read_text("utf-8")
    name = page.relative_to(ROOT).as_posix()
    return [
        Example(name, text.count("\n", 0, block.start()) + 1, textwrap.dedent(block[2]))
        for block in PYTHON_BLOCK.finditer(text)
    ]


EXAMPLES = [example for page in PAGES for example in examples_on(page)]


def example_with(page, text):
    """The only example on `page`, a path within docs/, that contains `text`."""
    (example,) = (example for example in examples_on(ROOT / "docs" / page) if text in example.code)
    return example
