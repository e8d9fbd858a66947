"""What `ef.accelerate` did to a model, and how to undo it."""

import re
from collections import Counter
from typing import Any, NoReturn

import torch

from epifuse.hf.patching.swapping import unswap_all

_NOT_A_MODEL = "ef.accelerate changes the model in place, so go on using the one that you gave it."


class Report:
    """It prints a summary, with the layers' numbers as `*`.

    Attributes:
        swapped: What each changed module now fuses, by its name in the model.
        left: Why each other module that multiplies matrices was not changed.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.swapped: dict[str, str] = {}
        self.left: dict[str, str] = {}

    def undo(self) -> None:
        """Give every module its own code back, and its own weights."""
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
            lines += [
                f"  {name or 'the model'}{f' ({count})' * (count > 1)}: {text}"
                for (name, text), count in alike.items()
            ]
        return "\n".join(lines)
