"""What `ef.accelerate` did to a model, and how to undo it."""

import re
from collections import Counter
from typing import Any, NoReturn

import torch

from epifuse.hf.patching.swapping import unswap_all

_NOT_A_MODEL = "ef.accelerate changes the model in place, so go on using the one that you gave it."


class Report:
    """What `ef.accelerate` did to a model.

    Printing a report gives a summary, in which layers that differ only in their index share a line,
    with `*` for the index.

    Attributes:
        swapped: What each changed module now fuses, by the module's name in the model.
        left: Why each other module that multiplies matrices was not changed, by name.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.swapped: dict[str, str] = {}
        self.left: dict[str, str] = {}

    def undo(self) -> None:
        """Restore every module's original class, and any weights that were quantized."""
        unswap_all(self._model)
        self.swapped.clear()

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"A report cannot be called. {_NOT_A_MODEL}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A report has no `{name}`. {_NOT_A_MODEL}")

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Swapped", self.swapped), ("Left", self.left)):
            alike = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in entries.items())
            lines.append(f"{title}:" if alike else f"{title} nothing.")
            for (name, text), count in alike.items():
                repeats = f" ({count})" if count > 1 else ""
                lines.append(f"  {name or 'the model'}{repeats}: {text}")
        return "\n".join(lines)
