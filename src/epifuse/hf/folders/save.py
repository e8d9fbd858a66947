"""Has `save_pretrained` write a model's QTensors as codes, in the layout that most tools read."""

import inspect
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module

from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.layouts.base import Layout, Unused
from epifuse.hf.folders.layouts.compressed import Compressed
from epifuse.hf.overrides import State, override
from epifuse.hf.weights import has_quantized_weights

_UNUSED = "_epifuse_unused"


def add_saving(module: Module) -> None:
    """Override `save_pretrained`, if `module` is a transformers model with quantized weights."""
    is_model = all(hasattr(type(module), name) for name in ("save_pretrained", "base_model_prefix"))
    if is_model and has_quantized_weights(module):
        override(module, "save_pretrained", _save, State())


def keep_unused(model: Module, layout: Layout, cache_scales: dict[str, Tensor]) -> None:
    """Keep with `model` what its folder has for other runtimes, so that saving does not lose it."""
    if isinstance(layout, Compressed):
        unused = vars(model)[_UNUSED] = layout.unused()
        unused.cache_scales |= cache_scales


def _save(model: Any, inner: Any, _: State, /, *args: Any, **kwargs: Any) -> Any:
    from epifuse.hf.folders.writing import folder_contents  # it imports transformers

    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        return inner(*args, **kwargs)
    call = inspect.signature(type(model).save_pretrained).bind(model, *args, **kwargs)
    arguments = call.arguments
    tensors = arguments.get("state_dict")
    tensors = dict(model.state_dict() if tensors is None else tensors)
    if any(isinstance(each, QTensor) for each in tensors.values()):
        unused = vars(model).get(_UNUSED) or Unused()
        has_original_names = arguments.get("save_original_format", True)
        written = folder_contents(model, tensors, unused, has_original_names)
        arguments |= {"state_dict": written.tensors, "save_original_format": False}
        model.config.quantization_config = written.config
    files = _entry_files(Path(arguments["save_directory"]), arguments.get("variant"))
    before = _write_times(files)
    try:
        outcome = inner(*call.args[1:], **call.kwargs)
    finally:
        vars(model.config).pop("quantization_config", None)
    # Transformers leaves an earlier save's single file, and would load it in place of new shards.
    after = _write_times(files)
    earlier = [file for file, time in after.items() if before.get(file) == time]
    is_writer = model.should_save_on_this_rank(arguments.get("is_main_process", True))
    if is_writer and len(earlier) < len(after):
        for file in earlier:
            file.unlink()
    return outcome


def _entry_files(folder: Path, variant: str | None) -> list[Path]:
    """Return the single file of weights and the index of shards. A save writes one of the two."""
    infix = f".{variant}" if variant else ""
    return [folder / f"model{infix}.safetensors", folder / f"model.safetensors.index{infix}.json"]


def _write_times(files: list[Path]) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in files if file.exists()}
