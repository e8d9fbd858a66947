"""Finds the parameters that are to be QTensors, reads them, and puts them in the model."""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key

from epifuse.formats.qtensor import QTensor
from epifuse.hf.activations import buffer_names, set_input_scheme
from epifuse.hf.folders.checks import check_shapes
from epifuse.hf.folders.experts import check_complete, joinable, stacking_converters
from epifuse.hf.folders.files import Files
from epifuse.hf.folders.layouts.base import Layer, Layout, Place, Stored
from epifuse.hf.folders.layouts.native import Native
from epifuse.hf.folders.names import Names, Target, leaf, owner
from epifuse.hf.weights import (
    experts_weight_names,
    has_inputs_first,
    quantizable_layers,
    quantize_weight,
    weight_names,
)
from epifuse.torch_compat import parameters_of

# The calibrated scales of a quantized KV cache or attention. Both run in the model's own dtype.
_CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$|[kv]_proj\.output_scale$")


class Choice(NamedTuple):
    """The `weights` and the `group_size` that a dense folder is quantized to as it loads."""

    weights: str
    group_size: int | None


@dataclass
class _Job:
    """The checkpoint's weights that make one parameter, or the few that a converter cuts out."""

    target: Target
    is_transformers_converter: bool  # such a converter gives the parameter's own order of axes
    # By the converter's source pattern, each weight's quantized tensors or its dense key.
    sources: dict[str, list[Stored | str]] = field(default_factory=lambda: defaultdict(list))

    def all_sources(self) -> list[Stored | str]:
        return [source for sources in self.sources.values() for source in sources]

    def file_keys(self) -> list[str]:
        keys = (
            [each] if isinstance(each, str) else each.file_keys() for each in self.all_sources()
        )
        return [key for some in keys for key in some]

    def names(self) -> list[str]:
        """Return the names of the parameters that it makes."""
        name, converter, _ = self.target
        patterns = converter.target_patterns if converter else [name]
        return [name.replace(patterns[0], pattern) for pattern in patterns]


class Placement:
    """The plan for one model's quantized weights, made before any is read."""

    def __init__(
        self, model: Any, files: Files, conversions: list[Any], source: Layout | Choice
    ) -> None:
        self._model, self._files, self._source = model, files, source
        self._names = Names(model, conversions)
        self.cache_scales: list[str] = []
        found = source.find(files) if isinstance(source, Layout) else []
        self._jobs = self._planned(found, Names(model, stacking_converters(model)))
        taken = {key for job in self._jobs for key in job.file_keys()}
        for key in [key for key in files if key not in taken and not self._names.target(key)]:
            if _CACHE_SCALE.search(key):
                self.cache_scales.append(key)
            elif key.endswith(".bias") and f"{owner(key)}.qweight" in taken:
                self._check_zero_bias(key)
            else:
                continue
            taken.add(key)
        # These are left to transformers.
        self.other_keys = [key for key in files if key not in taken]
        self._check_dense()
        self.element_sizes = {
            name: self._element_size(job) for job in self._jobs for name in job.names()
        }

    def _planned(self, found: list[Stored], stacked: Names) -> list[_Job]:
        quantized_keys = {key for stored in found for key in stored.file_keys()}
        sources: dict[str, Stored | str] = {k: k for k in self._files if k not in quantized_keys}
        sources |= {stored.name: stored for stored in found}
        jobs: dict[str, _Job] = {}
        for key in sorted(sources, key=dot_natural_key):
            source, target = sources[key], self._names.target(key)
            if isinstance(source, Stored) and isinstance(self._source, Native):
                target = Target(key) if key in self._names.tensors else None  # it is not renamed
            is_converted = bool(target and target.converter)
            if isinstance(source, Stored) and not target:
                target = stacked.target(self._names.renamed(key))
            if target:
                job = jobs.setdefault(target.name, _Job(target, is_converted))
                job.sources[target.pattern].append(source)
        if isinstance(self._source, Choice):
            layers = quantizable_layers(self._model).items()
            chosen = {f"{path}.{name}" for path, layer in layers for name in weight_names(layer)}
            chosen -= {*self._model.all_tied_weights_keys.values()}
            return [job for job in jobs.values() if chosen.issuperset(job.names())]
        return [
            job
            for job in jobs.values()
            if any(isinstance(source, Stored) for source in job.all_sources())
        ]

    def _check_zero_bias(self, key: str) -> None:
        """AutoGPTQ writes a bias of zeros for a layer that has none."""
        if self._files.read(key).any():
            raise ValueError(f"The folder has the bias `{key}`, but the config's model has none.")

    def _check_dense(self) -> None:
        """Refuse codes that transformers would load as values, and values that should be codes."""
        quantized = {self._submodel(job.target.name) for job in self._jobs}
        for key in self.other_keys:
            target = self._names.target(key)
            if not target or not self._names.tensors[target.name].is_floating_point():
                continue
            if self._names.tensors[target.name].dim() < 2:
                continue
            with _naming(key):
                if not self._files.is_dense(key):
                    raise ValueError(
                        f"It is {self._files.dtype_name(key)}, and has no scale. A tensor such as "
                        f"`{key}_scale`, `{key}_scale_inv` or `{key}.absmax` is missing, or the "
                        "`quantization_config` is."
                    )
                place = self._place(key, target.name)
                is_linear = type(place.module) is torch.nn.Linear and not target.converter
                # A config may not mention a vision tower, if its tool saw only the language model.
                is_covered = self._submodel(target.name) in quantized
                if isinstance(self._source, Layout) and is_linear and is_covered:
                    self._source.check_dense(place)

    def _submodel(self, name: str) -> str:
        """Return the name of the innermost transformers model that holds the tensor `name`."""
        path = owner(name)
        while path and not isinstance(self._model.get_submodule(path), PreTrainedModel):
            path = owner(path)
        return path

    def _element_size(self, job: _Job) -> float:
        """Return the bytes that each element will take, from which a `device_map` is computed."""
        if isinstance(self._source, Choice):
            sample = torch.ones(1, 1024, dtype=torch.bfloat16)
            return quantize_weight(sample, *self._source).nbytes / sample.numel()
        count = sum(self._names.tensors[name].numel() for name in job.names())
        return float(sum(map(self._files.nbytes, job.file_keys())) / count)

    def load(
        self, dtype_of: Callable[[str], torch.dtype], device_of: Callable[[str], torch.device]
    ) -> Iterator[str]:
        """Put each weight in the model, and yield the names of its parameters and buffers."""
        # Joining experts needs room for a second copy, of which there is most at the start.
        sizes = {id(job): self._names.tensors[job.target.name].numel() for job in self._jobs}
        for job in sorted(self._jobs, key=lambda job: -sizes[id(job)]):
            layers = self._read(job, dtype_of(job.target.name), device_of(job.target.name))
            for name, layer in layers.items():
                check_shapes([(name, layer.weight.shape, self._names.tensors[name].shape)])
                with _naming(name):
                    self._put(name, layer, device_of(name))
                yield name
                yield from (f"{owner(name)}.{buffer}" for buffer in buffer_names(leaf(name)))

    def _place(self, key: str, name: str) -> Place:
        keys = key, self._names.renamed(key)
        names = (*(each.removesuffix(".weight") for each in keys), owner(name))
        return Place(self._model.get_submodule(owner(name)), tuple(dict.fromkeys(names)))

    def _read(self, job: _Job, dtype: torch.dtype, device: torch.device) -> dict[str, Layer]:
        name, converter, _ = job.target
        module = self._model.get_submodule(owner(name))
        if converter and experts_weight_names(module):
            keys = {pattern: [*map(_key, sources)] for pattern, sources in job.sources.items()}
            with _naming(name):
                check_complete(keys, converter.source_patterns, len(self._names.tensors[name]))
        if isinstance(self._source, Choice):
            return self._quantized(job, self._source, dtype, device)
        layers = []
        for source in job.all_sources():
            with _naming(_key(source)):
                if isinstance(source, str):
                    raise ValueError(f"It has no scale, but the rest of `{name}` is quantized.")
                place = self._place(source.name, name)._replace(dtype=dtype, device=device)
                layers.append(self._source.read(source, place))
        with _naming(name):
            inputs = _joined_inputs(layers, len(job.sources))
            is_oriented = layers[0].is_oriented or job.is_transformers_converter
            weights = joinable([layer.weight for layer in layers], len(job.sources))
            layers.clear()
            results = {}
            for each, weight in self._converted(job, weights).items():
                if not isinstance(weight, QTensor):
                    raise ValueError(f"Transformers' {converter.operations} would dequantize it.")
                inputs_first = self._has_inputs_first(each)
                weight = weight.mT if inputs_first and not is_oriented else weight
                results[each] = Layer(_packed_along_inputs(weight, inputs_first), *inputs)
            return results

    def _quantized(
        self, job: _Job, choice: Choice, dtype: torch.dtype, device: torch.device
    ) -> dict[str, Layer]:
        tensors = []
        for key in job.file_keys():
            with _naming(key):
                if not self._files.is_dense(key):
                    raise ValueError("It holds codes, but the folder has no `quantization_config`.")
                tensors.append(self._files.read(key).to(device, dtype))
        layers = {}
        with _naming(job.target.name):
            for name, values in self._converted(job, tensors).items():
                inputs_first = self._has_inputs_first(name)
                layers[name] = Layer(quantize_weight(values, *choice, inputs_first=inputs_first))
        return layers

    def _has_inputs_first(self, name: str) -> bool:
        return has_inputs_first(self._model.get_submodule(owner(name)), leaf(name))

    def _converted(self, job: _Job, tensors: list[Any]) -> dict[str, Tensor]:
        """Run the job's converter on `tensors`, and empty that list so that it can free them."""
        name, converter, _ = job.target
        if converter is None:
            return {name: tensors.pop()}
        converter = copy.deepcopy(converter)
        tensors.reverse()
        for pattern, sources in job.sources.items():
            for source in sources:
                converter.add_tensor(name, _key(source), pattern, tensors.pop())
        results = converter.convert(name, model=self._model, config=self._model.config)
        return {key: item[0] if isinstance(item, list) else item for key, item in results.items()}

    def _put(self, name: str, layer: Layer, device: torch.device) -> None:
        module: Module = self._model.get_submodule(owner(name))
        parameter = Parameter(layer.weight.to(device), requires_grad=False)
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
        parameters_of(module)[leaf(name)] = parameter
        if layer.inputs is not None:
            scale, zero = layer.input_scale, layer.input_zero
            set_input_scheme(module, layer.inputs, leaf(name), scale=scale, zero=zero)
            for buffer in module.buffers(recurse=False):
                buffer._is_hf_initialized = True  # type: ignore[attr-defined]
        # A head that was quantized on its own no longer shares the embedding's values.
        if self._model.all_tied_weights_keys.pop(name, None):
            for config in (self._model.config, self._model.config.get_text_config()):
                config.tie_word_embeddings = False


def _key(source: Stored | str) -> str:
    return source if isinstance(source, str) else source.name


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    """Add the name of the tensor to any error about it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = f"Its description has no {error}." if isinstance(error, KeyError) else error
        raise ValueError(f"Cannot load `{key}`. {reason}") from error


def _joined_inputs(layers: list[Layer], projections: int) -> tuple[Any, ...]:
    """Return the `inputs`, `input_scale` and `input_zero` of a parameter made of `layers`.

    The `projections`, such as gate and up, share their input, which gets the largest scale.
    """
    first = layers[0]
    if any(layer.inputs != first.inputs for layer in layers):
        raise ValueError("Its parts quantize their inputs in different ways.")
    if first.input_scale is None:
        return first.inputs, None, None

    def by_projection(tensors: list[Any]) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in tensors]).view(projections, -1)

    scale, largest = by_projection([layer.input_scale for layer in layers]).max(0)
    if not ((scale > 0) & scale.isfinite()).all():
        raise ValueError(f"Its input's scale is {scale.tolist()}, and must be positive and finite.")
    if len(scale) not in (1, len(layers) // projections, len(first.weight)):
        raise ValueError(f"Its input has {len(scale)} scales, and must have one.")
    if first.input_zero is None:
        return first.inputs, scale, None
    zeros = by_projection([layer.input_zero for layer in layers])
    return first.inputs, scale, zeros.gather(0, largest[None])[0]


def _packed_along_inputs(weight: Any, inputs_first: bool) -> Any:
    """Lay out fp8 codes that a folder stores transposed as the tensor cores read them."""
    if weight.format != "e4m3" or weight.axis == (-2 if inputs_first else -1):
        return weight
    by_output = weight.mT if inputs_first else weight
    codes, scale = by_output.codes.view(torch.uint8).contiguous(), by_output.scale.contiguous()
    packed = QTensor.from_parts(codes, "e4m3", by_output.block, scale=scale, dtype=weight.dtype)
    return packed.mT if inputs_first else packed
