"""Reads the folders of AutoAWQ, and of the tools that write its GEMM layout."""

from typing import Any

from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.layouts.base import (
    Layer,
    Layout,
    Place,
    Stored,
    check_agrees,
    check_not_skipped,
    check_setting,
)


class Awq(Layout):
    """4-bit integers in groups, with zero points."""

    layer_tensors = "qweight", "qzeros", "scales"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        version = config.get("version") or config.get("format") or "gemm"
        check_setting(config, "version", str(version).lower(), ("gemm",))
        check_setting(config, "bits", config.get("bits", config.get("w_bit", 4)), (4,))
        if config.get("backend") == "llm-awq":  # it packs its codes in another order
            check_setting(config, "backend", config["backend"], ("autoawq",))

    def read(self, stored: Stored, place: Place) -> Layer:
        check_not_skipped(self.config, "modules_to_not_convert", place)
        tensors = (stored.read(suffix, place) for suffix in self.layer_tensors)
        weight = QTensor.from_awq(*tensors, dtype=place.dtype)
        size, columns = (
            self.config.get("group_size", self.config.get("q_group_size")),
            weight.size(-1),
        )
        is_one_group = weight.scale.size(-1) == 1 and size is not None and not 0 < size < columns
        if size is not None and not is_one_group:
            check_agrees("group_size", size, columns // weight.scale.size(-1))
        return Layer(weight)
