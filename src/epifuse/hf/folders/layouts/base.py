"""What the layouts share: how they find a weight's tensors, and what they read and write."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from epifuse.formats.qtensor import QTensor
from epifuse.hf.activations import InputScheme
from epifuse.hf.folders.files import Files


class Layer(NamedTuple):
    """A quantized weight, with the quantization of its input."""

    weight: QTensor  # its matrices are (outputs, inputs), unless it `is_oriented`
    inputs: InputScheme | None = None
    input_scale: Tensor | None = None
    input_zero: Tensor | None = None
    is_oriented: bool = False  # its axes are in the order that the dense tensor's would be


class Place(NamedTuple):
    """Where in the model a checkpoint's weight goes."""

    module: Module
    # The layer's name in the folder, and then any other that transformers gives it on loading.
    names: tuple[str, ...]
    dtype: torch.dtype = torch.bfloat16
    device: torch.device = torch.device("cpu")


@dataclass
class Stored:
    """The tensors of one quantized weight in a folder. Each key is `stem` and a suffix."""

    files: Files
    name: str  # the key that the weight would have if it were dense
    stem: str
    suffixes: list[str] = field(default_factory=list)

    def file_keys(self) -> list[str]:
        return [self.stem + suffix for suffix in self.suffixes]

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.suffixes

    def read(self, suffix: str, place: Place) -> Tensor:
        if suffix not in self:
            raise ValueError(f"The tensor `{self.stem}{suffix}` is missing.")
        return self.files.read(self.stem + suffix).to(place.device)

    def optional(self, suffix: str, place: Place) -> Tensor | None:
        return self.read(suffix, place) if suffix in self else None


class Layout:
    """Reads the weights of one `quant_method`. The constructor refuses what it cannot read."""

    # The names of a linear layer's tensors, which stand where its `weight` would.
    layer_tensors: ClassVar[tuple[str, ...]] = ()
    # What is appended to the name of any other parameter, such as a stack of experts' weights.
    parameter_suffixes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    def find(self, files: Files) -> list[Stored]:
        """Return the quantized weights of a folder, without reading them."""
        found: dict[str, Stored] = {}
        for key in files:
            for name, stem, suffix in self._splits(key):
                found.setdefault(name, Stored(files, name, stem)).suffixes.append(suffix)
                break
        return [each for each in found.values() if each.file_keys() != [each.name]]

    def _splits(self, key: str) -> Iterator[tuple[str, str, str]]:
        """Yield each way to read `key`, as the name of a weight, a stem and a suffix."""
        for suffix in self.layer_tensors:
            if key.endswith(f".{suffix}"):
                stem = key.removesuffix(suffix)
                yield f"{stem}weight", stem, suffix
        for suffix in self.parameter_suffixes:
            if key.endswith(suffix):
                name = key.removesuffix(suffix)
                yield name, name, suffix

    def read(self, stored: Stored, place: Place) -> Layer:
        """Read one weight, and raise ValueError if it contradicts the config."""
        raise NotImplementedError

    def check_dense(self, place: Place) -> None:
        """Raise ValueError if the config says that this dense layer is quantized."""

    def unused(self) -> "Unused":
        """Return what the folder has for other runtimes, once every weight has been read."""
        return Unused()


class UnusedByLayer(NamedTuple):
    """The settings and the scales of one layer's activations, where those run in 16 bits."""

    format: str  # of the weight that they were calibrated with
    activations: dict[str, Any]  # the `input_activations` or `output_activations` of its group
    tensors: dict[str, Tensor]  # by suffix


@dataclass
class Unused:
    """The parts of a compressed-tensors folder that epifuse does not run, but saves again."""

    cache_scales: dict[str, Tensor] = field(default_factory=dict)
    layers: dict[str, UnusedByLayer] = field(default_factory=dict)  # by their names in the folder
    groups: list[dict[str, Any]] = field(default_factory=list)  # they quantize no weight
    kv_cache_scheme: dict[str, Any] | None = None


class Written(NamedTuple):
    """The `quantization_config` of a folder, and the tensors of its quantized weights."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


class Inexpressible(Exception):
    """A layout cannot hold a model, so that another must."""


def host_copy(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` that a file can hold: contiguous, and sharing no memory."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def refuse(config: dict[str, Any], what: str, advice: str) -> NoReturn:
    """Raise the error for a config that asks for `what`, which cannot be read."""
    raise ValueError(f"{config['quant_method']} with {what} is not supported. {advice}")


def check_setting(config: dict[str, Any], key: str, value: Any, allowed: Sequence[Any]) -> None:
    """Raise ValueError unless `value`, which the config gives for `key`, is `allowed`."""
    if value not in allowed:
        refuse(config, f"{key}={value!r}", f"It must be {' or '.join(map(repr, allowed))}.")


def check_agrees(key: str, configured: Any, actual: Any) -> None:
    """Raise ValueError unless the tensors have the `key` that the config gives."""
    if configured != actual:
        raise ValueError(f"The config has {key}={configured!r}, but the tensors have {actual!r}.")


def check_not_skipped(config: dict[str, Any], key: str, place: Place) -> None:
    """Raise ValueError if the config's list `key` leaves this quantized layer unquantized."""
    for entry in config.get(key) or ():
        if _covers(entry, place.names):
            raise ValueError(f"It is quantized, but the config's `{key}` lists {entry!r}.")


def _covers(entry: str, names: Iterable[str]) -> bool:
    """Whether `entry` is the end of a name, or its start, in which `*` is one component."""
    if "*" not in entry:
        return any(
            name.endswith(f".{entry}") or f"{name}.".startswith(f"{entry}.") for name in names
        )
    pattern = re.escape(entry).replace(r"\*", r"[^.]*") + r"(\.|$)"
    return any(re.match(pattern, name) for name in names)


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether a config's regular expression matches the start of any of `names`."""
    try:
        return any(re.match(pattern, name) for name in names)
    except re.error as error:
        raise ValueError(f"The config's pattern {pattern!r} is invalid: {error}.") from error
