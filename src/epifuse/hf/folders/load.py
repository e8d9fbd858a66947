"""`ef.from_pretrained`, and the checks of its arguments."""

import os
from typing import Any

import torch

from epifuse.dispatch.args.precision import Precision
from epifuse.hf.accelerate import accelerate
from epifuse.hf.weights import Weights, check_choice
from epifuse.plan.config import Config

# The arguments of transformers' `from_pretrained` that would bring in another reader of weights.
_OTHER_READERS = "quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file", "state_dict"
_SHARDING = "tp_plan", "tp_size", "distributed_config", "device_mesh"


def from_pretrained(
    folder_or_name: str | os.PathLike[str],
    *,
    weights: Weights | None = None,
    group_size: int | None = None,
    precision: Precision | None = None,
    fuse_loss: bool = True,
    config: Any = None,
    **kwargs: Any,
) -> Any:
    """Load a transformers model, quantized or not, and accelerate it.

    The folder may be from GPTQ, AWQ, compressed-tensors or bitsandbytes (NF4), or in block fp8 or
    gpt-oss's MXFP4. None of those tools need be installed. Each quantized weight becomes a frozen
    `ef.QTensor` with the folder's own codes and scales, and `save_pretrained` writes it so again.

    Args:
        folder_or_name: A model's folder, or its name on the Hugging Face Hub. A peft adapter's
            folder gives its base model, with the adapter.
        weights: For an unquantized folder, the format to quantize to, as in `ef.accelerate`. Each
            weight is quantized as it is read, so the dense model need not fit in memory.
        group_size: How many weights share a scale, as in `ef.accelerate`.
        precision: "fp8" trains an unquantized model in fp8, as in `ef.accelerate`.
        fuse_loss: Whether a training step computes its loss without the logits.
        config: An `ef.Config` for the fused calls, or a transformers config to use in place of the
            folder's.
        **kwargs: The arguments of transformers' `from_pretrained`, such as `device_map`, `dtype`
            and `revision`. Without a `device_map`, the model is on the CPU.

    Returns:
        The model, of the class that its config names, in evaluation mode.

    Raises:
        ValueError: If the folder's scheme is not supported, or if a tensor is missing or
            contradicts the config. The message names it.
        FileNotFoundError: If the folder or a shard is missing.

    Examples:
        >>> model = ef.from_pretrained("Qwen/Qwen3-8B-AWQ", device_map="cuda")
    """
    if not isinstance(folder_or_name, str | os.PathLike):
        raise TypeError(f"folder_or_name={folder_or_name!r} must be a path, or a name on the Hub.")
    name = os.fspath(folder_or_name)
    is_path = isinstance(folder_or_name, os.PathLike) or os.path.isabs(name) or name[:1] == "."
    if is_path and not os.path.isdir(name):
        raise FileNotFoundError(f"There is no folder {name}.")
    check_choice(weights, group_size)
    for key in _OTHER_READERS:
        if kwargs.pop(key, None):
            raise ValueError(
                f"ef.from_pretrained takes no `{key}`. It reads the folder's own quantization, and "
                "`weights=` quantizes a folder that has none."
            )
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError("ef.from_pretrained needs `pip install transformers`.") from error
    fused_config, config = (config, None) if isinstance(config, Config) else (None, config)
    loaded = _loaded(name, weights, group_size, precision, config, kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    accelerate(model, precision=precision, fuse_loss=fuse_loss, config=fused_config)
    return loaded


def _loaded(
    name: str,
    weights: str | None,
    group_size: int | None,
    precision: str | None,
    given_config: Any,
    kwargs: dict[str, Any],
) -> Any:
    from epifuse.hf.folders import configs, hooks  # these import transformers, which takes seconds
    from epifuse.hf.folders.layouts.registry import layout_of
    from epifuse.hf.folders.placement import Choice

    hub = {key: kwargs.pop(key) for key in configs.HUB_OPTIONS if key in kwargs}
    base = configs.base_model(name, hub)
    config, options = configs.read_config(base, given_config, hub, kwargs)
    quantization = configs.take_quantization_config(base, config, hub)
    layout = layout_of(quantization) if quantization else None
    if layout and weights:
        raise ValueError(
            f"{name} is quantized already, by {layout.config['quant_method']}, so leave "
            f"weights={weights!r} out."
        )
    if layout or weights:
        _check_suits_quantized(precision, options)
    has_dtype = (options.get("dtype") or options.get("torch_dtype") or "auto") != "auto"
    if weights and not has_dtype and config.dtype not in (torch.float16, torch.bfloat16):
        options.pop("torch_dtype", None)
        options["dtype"] = torch.bfloat16
    if isinstance(options.get("device_map"), dict):  # loading may change it
        options["device_map"] = dict(options["device_map"])
    # A folder may have layers that predict further tokens, or the caller may want fewer layers.
    may_drop_layers = (
        any("nextn" in key or "mtp" in key for key in vars(config.get_text_config()))
        or any("layer" in key for key in kwargs)
        or given_config is not None
    )
    source = Choice(weights, group_size) if weights else layout
    kind = configs.model_class(base, config, hub)
    return hooks.load(kind, name, source, may_drop_layers, config=config, **hub, **options)


def _check_suits_quantized(precision: str | None, options: dict[str, Any]) -> None:
    if precision:
        raise ValueError(f"Quantized weights are frozen, and precision={precision!r} trains them.")
    for key in _SHARDING:
        if options.get(key) is not None:
            raise ValueError(f"A quantized model takes no `{key}`. Spread it with a `device_map`.")
