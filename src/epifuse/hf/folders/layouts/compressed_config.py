"""The `config_groups` of compressed-tensors: which layers each covers, and what it says of them."""

from typing import Any, NamedTuple

from epifuse.formats.numerics.scale_blocks import WHOLE, Block
from epifuse.hf.activations import GROUP_SIZE, InputScheme
from epifuse.hf.folders.layouts.base import Place, check_setting, matches, refuse

# A group of the config, and the `weights` or `input_activations` in one.
Group = dict[str, Any]
Arguments = dict[str, Any]

# The tool has no groups with a shorter last one, so such a weight is written in smaller groups
# with repeated scales. This key of the config gives the group size that each of those layers had.
GROUP_SIZES = "epifuse_group_sizes"

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized", "mxfp8-quantized"),
)
_BITS = {"int": (4, 8), "float": (4, 6, 8)}


class Quantization(NamedTuple):
    """What a group says of its weights, or of its inputs."""

    type: str  # "int" or "float"
    bits: int
    strategy: str
    block: Block
    is_symmetric: bool

    @classmethod
    def of(cls, arguments: Arguments) -> "Quantization":
        size = arguments.get("group_size")
        implied = "tensor" if size is None else "channel" if size == WHOLE else "group"
        strategy, structure = arguments.get("strategy") or implied, arguments.get("block_structure")
        if isinstance(structure, str):
            structure = map(int, structure.split("x"))
        blocks: dict[str, Any] = {"tensor": None, "channel": (1, WHOLE), "token": (1, WHOLE)}
        block = (*structure,) if strategy == "block" and structure else (1, size)
        return cls(
            arguments.get("type", "int"),
            arguments.get("num_bits", 8),
            strategy,
            blocks.get(strategy, block),
            arguments.get("symmetric", True),
        )


def check_supported(config: dict[str, Any]) -> None:
    """Raise ValueError if the config asks for anything that cannot be read."""
    if config.get("transform_config"):
        refuse(config, "a `transform_config`", "Its rotations would have to run with the model.")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    check_setting(config, "sparsity_config.format", sparsity, ("dense",))
    check_setting(config, "moe_sparsity_config", config.get("moe_sparsity_config") or None, (None,))
    for group in (config.get("config_groups") or {}).values():
        if not isinstance(group, dict):
            refuse(config, f"the group {group!r}", "A group must give its `weights` and `targets`.")
        if not group.get("weights"):
            continue
        format = group.get("format") or config.get("format") or "naive-quantized"
        if format == "dense":
            refuse(config, "format='dense'", "Save the model with save_compressed=True.")
        check_setting(config, "format", format, _FORMATS)
        weights = Quantization.of(group["weights"])
        check_setting(config, "type", weights.type, [*_BITS])
        check_setting(config, "num_bits", weights.bits, _BITS[weights.type])
        strategies = "tensor", "channel", "group", "tensor_group", "block"
        check_setting(config, "strategy", weights.strategy, strategies)


class Targets:
    """Names of layers, regular expressions that start with "re:", and names of classes."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries
        self._patterns = sorted(entry for entry in entries if entry.startswith("re:"))

    def match(self, place: Place) -> Any:
        """Return the value of the most specific entry for the layer, or None."""
        classes = [kind.__name__ for kind in type(place.module).__mro__]
        if "Embedding" not in classes:  # the tool saw each expert's weight as a linear layer
            classes.append("Linear")
        patterns = (each for each in self._patterns if matches(each[3:], place.names))
        for candidates in (place.names, patterns, classes):
            for candidate in candidates:
                if candidate in self._entries:
                    return self._entries[candidate]
        return None


def input_scheme_of(group: Group) -> InputScheme | None:
    """Return how the group's inputs are quantized, or None if they run in 16 bits.

    Hopper's tensor cores multiply quantized inputs only by weights of the same 8-bit type.
    """
    arguments = group.get("input_activations")
    if not arguments:
        return None
    weights, inputs = Quantization.of(group["weights"]), Quantization.of(arguments)
    is_static = not arguments.get("dynamic")
    granularities: dict[Block, Any] = {
        None: "tensor",
        (1, WHOLE): "token",
        (1, GROUP_SIZE): "group",
    }
    if (
        (weights.bits, inputs.bits, weights.type) != (8, 8, inputs.type)
        or inputs.block not in ((None,) if is_static else granularities)
        or not (inputs.is_symmetric or (inputs.type == "int" and inputs.strategy != "group"))
    ):
        return None
    granularity = granularities[inputs.block]
    format: Any = "int8" if inputs.type == "int" else "e4m3"
    return InputScheme(format, granularity, is_static, inputs.is_symmetric)


def input_arguments(scheme: InputScheme) -> Arguments:
    """Return the `input_activations` that `input_scheme_of` reads as `scheme`."""
    return {
        "type": "int" if scheme.format == "int8" else "float",
        "num_bits": 8,
        "strategy": scheme.granularity,
        "group_size": GROUP_SIZE if scheme.granularity == "group" else None,
        "dynamic": not scheme.is_static,
        "symmetric": scheme.is_symmetric,
    }
