"""What an accelerated model fuses, and how to undo that."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from torch.nn import Module

from epifuse.hf.originals import Originals
from epifuse.hf.overrides import undo_all

_NOT_A_MODEL = "ef.accelerate changes the model in place, so go on using the one that you gave it."


class Entry(NamedTuple):
    """What one module fuses, or why it does not."""

    name: str
    is_fused: bool
    text: str


class Report:
    """What an accelerated model fused in its last call. It follows the model as that runs.

    Printing a report gives a summary, in which layers that differ only in their index share a line,
    with `*` for the index. The report alone holds the originals of quantized weights, so dropping
    it frees them.
    """

    def __init__(
        self, model: Module, entries_of: Callable[[Module], Iterable[Entry]], originals: Originals
    ) -> None:
        self._model, self._entries_of, self._originals = model, entries_of, originals

    @property
    def swapped(self) -> dict[str, str]:
        """What each module fused, by the module's name in the model."""
        return {name: text for name, is_fused, text in self._entries_of(self._model) if is_fused}

    @property
    def left(self) -> dict[str, str]:
        """Why each other module that multiplies matrices fused nothing, by name."""
        entries = self._entries_of(self._model)
        return {name: text for name, is_fused, text in entries if not is_fused}

    def undo(self) -> None:
        """Restore every module's own code, and the weights that this report's call quantized."""
        from epifuse.hf.pickling import support_quantized  # importing Inductor takes seconds

        self._originals.restore()
        undo_all(self._model)
        # A folder's weights stay quantized. A model is supported after its layers.
        for module in reversed([*self._model.modules()]):
            support_quantized(module)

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
