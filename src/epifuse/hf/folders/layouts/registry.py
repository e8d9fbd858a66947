"""Picks the layout that a `quantization_config` names."""

from typing import Any

from epifuse.hf.folders.layouts.awq import Awq
from epifuse.hf.folders.layouts.base import Layout
from epifuse.hf.folders.layouts.bitsandbytes import Bitsandbytes
from epifuse.hf.folders.layouts.compressed import Compressed
from epifuse.hf.folders.layouts.fp8 import Fp8
from epifuse.hf.folders.layouts.gptq import Gptq
from epifuse.hf.folders.layouts.mxfp4 import Mxfp4
from epifuse.hf.folders.layouts.native import METHOD, Native

_LAYOUTS: dict[str, type[Layout]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": Compressed,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "bitsandbytes": Bitsandbytes,
    METHOD: Native,
}


def layout_of(config: dict[str, Any]) -> Layout:
    """Return the layout for a `quantization_config`, or raise ValueError if there is none."""
    is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
    given = config.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else None)
    method = str(getattr(given, "value", given)).lower()
    if method not in _LAYOUTS:
        raise ValueError(
            f"quant_method={given!r} is not supported. It must be one of {', '.join(_LAYOUTS)}."
        )
    return _LAYOUTS[method](config | {"quant_method": method})
