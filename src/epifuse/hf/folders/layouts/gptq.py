"""Reads the folders of GPTQModel and AutoGPTQ."""

from typing import Any

from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.layouts.base import (
    Layer,
    Layout,
    Place,
    Stored,
    check_agrees,
    check_setting,
    matches,
)


class Gptq(Layout):
    """4-bit or 8-bit integers in groups, with or without zero points and act-order."""

    layer_tensors = "qweight", "qzeros", "scales", "g_idx"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        default = "marlin" if config.get("is_marlin_format") else "gptq"
        self._format = str(config.get("checkpoint_format") or config.get("format") or default)
        check_setting(config, "checkpoint_format", self._format.lower(), ("gptq", "gptq_v2"))
        check_setting(config, "pack_dtype", config.get("pack_dtype") or "int32", ("int32",))
        check_setting(config, "bits", config.get("bits"), (4, 8))
        for key in ("adapter", "rotation"):  # each adds work at run time
            check_setting(config, key, config.get(key) or None, (None,))

    def read(self, stored: Stored, place: Place) -> Layer:
        settings = self._settings(place)
        check_setting(self.config, "bits", settings["bits"], (4, 8))
        g_idx = (stored.read if settings.get("desc_act") else stored.optional)("g_idx", place)
        weight = QTensor.from_gptq(
            stored.read("qweight", place),
            stored.read("qzeros", place),
            stored.read("scales", place),
            g_idx,
            group_size=settings.get("group_size"),
            checkpoint_format=self._format.lower(),
            dtype=place.dtype,
        )
        check_agrees("bits", settings["bits"], 8 if weight.format == "int8" else 4)
        if settings.get("sym") and weight.zero is not None:
            raise ValueError(
                f"The config has sym=True, but with checkpoint_format={self._format!r} the zero "
                "points in `qzeros` are not the middle of the range."
            )
        return Layer(weight)

    def _settings(self, place: Place) -> dict[str, Any]:
        """Return the config with the first of its `dynamic` overrides that matches the layer."""
        for rule, overrides in (self.config.get("dynamic") or {}).items():
            if matches(rule[2:] if rule.startswith(("+:", "-:")) else rule, place.names):
                if rule.startswith("-:"):
                    raise ValueError(f"It is quantized, but the config's `dynamic` has {rule!r}.")
                return {**self.config, **overrides}
        return self.config
