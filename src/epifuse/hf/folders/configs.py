"""Reads a folder's config, and finds the model's class and the `quantization_config` in it."""

import contextlib
import copy
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_peft_available

from epifuse.hf.folders.files import Files

# The arguments of `from_pretrained` that say where its files are.
HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)
_DTYPE_OPTIONS: tuple[str, ...] = "dtype", "torch_dtype"
# The tools' own files of settings, which may have what the config lacks. An older folder has its
# settings only there, and no `quant_method`.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def base_model(name: str, hub: dict[str, Any]) -> str:
    """Return `name`, or the model that it names if it holds only a peft adapter."""
    path = _optional_file(name, "adapter_config.json", hub)
    if path is None or Path(name, "config.json").exists():
        return name
    if not is_peft_available():
        raise ImportError(f"{name} holds an adapter, which needs `pip install peft`.")
    return str(json.loads(Path(path).read_text("utf-8"))["base_model_name_or_path"])


def read_config(
    name: str, given: Any, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the config, with those of `options` that it has, and the other options."""
    options = dict(options)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    # The config would take these as its own, and transformers' loading must see them.
    kept = {key: options.pop(key) for key in _DTYPE_OPTIONS if key in options}
    if "trust_remote_code" in options:
        kept["trust_remote_code"] = options["trust_remote_code"]
    config, unused = transformers.AutoConfig.from_pretrained(
        given or name, return_unused_kwargs=True, **hub, **options
    )
    return config, {key: item for key, item in unused.items() if key in options} | kept


def take_quantization_config(name: str, config: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the `quantization_config` from `config`, and return it, if the folder has one.

    Transformers would otherwise hand the folder to the tool that wrote it.
    """
    found: Any = None
    for holder in (config.get_text_config(decoder=True), config):
        for key in ("compression_config", "quantization_config"):
            found = vars(holder).pop(key, None) or found
    settings: dict[str, Any] = dict(found.to_dict() if hasattr(found, "to_dict") else found or {})
    for file, method in _SETTINGS_FILES.items():
        may_have_file = not settings or settings.get("quant_method") == method
        if may_have_file and (path := _optional_file(name, file, hub)):
            if not settings and _has_dense_weights(name, hub):
                return None  # a dense model was saved over the folder, and left the file behind
            settings = (
                {"quant_method": method} | json.loads(Path(path).read_text("utf-8")) | settings
            )
            _name_weights_file(name, config, settings, hub)
    return settings or None


def _has_dense_weights(name: str, hub: dict[str, Any]) -> bool:
    """Whether the files that transformers would read have no layer of GPTQ's or AWQ's."""
    if path := _optional_file(name, "model.safetensors", hub):
        with contextlib.closing(Files([path])) as files:
            keys = [*files]
    elif path := _optional_file(name, "model.safetensors.index.json", hub):
        keys = [*json.loads(Path(path).read_text("utf-8"))["weight_map"]]
    else:
        return False
    return not any(key.endswith(".qweight") for key in keys)


def _name_weights_file(
    name: str, config: Any, settings: dict[str, Any], hub: dict[str, Any]
) -> None:
    """Tell transformers the name that AutoGPTQ gave to the file of weights."""
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    file = f"{settings.get('model_file_base_name') or usual}.safetensors"
    if file != "model.safetensors" and _optional_file(name, file, hub):
        config.transformers_weights = file


def _optional_file(name: str, file: str, hub: dict[str, Any]) -> str | None:
    return cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )


def model_class(name: str, config: Any, hub: dict[str, Any]) -> Any:
    """Return the class that the config names, or else the language model of its family."""
    architectures = config.architectures or []
    # Transformers runs a folder's own config class only once the user has trusted its code.
    if type(config).__module__.startswith("transformers_modules"):
        for auto_class, reference in getattr(config, "auto_map", {}).items():
            if auto_class.startswith("AutoModel") and reference.rpartition(".")[2] in architectures:
                remote: Any = get_class_from_dynamic_module(reference, name, **hub)
                remote.register_for_auto_class(auto_class)
                return add_generation_mixin_to_remote_model(remote)  # type: ignore[no-untyped-call]
    for architecture in architectures:
        if kind := getattr(transformers, architecture, None):
            return kind
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(
        f"Transformers has no class for the architectures {architectures} of {name}. Upgrade it, "
        "or pass trust_remote_code=True if the folder has its own code."
    )
