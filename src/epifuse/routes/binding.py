"""Connect a call's tensors and numbers to the fields of a generated kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from epifuse.codegen.source import number_name
from epifuse.plan.problem import Problem, View
from epifuse.runtime.arguments import Argument, Slot


def number_arguments(problem: Problem, tensor_count: int) -> dict[str, Argument]:
    """The numbers follow all the tensors, workspaces included."""
    slots = (node.source for _, node in problem.program.find("number"))
    return {number_name(slot): Slot(tensor_count + slot) for slot in slots}


def view_arguments(name: str, view: View, offset_bytes: int = 0) -> dict[str, Argument]:
    return {name: Slot(view.slot, offset_bytes), f"{name}_strides": view.strides}


def value_reader(problem: Problem) -> Callable[[list[torch.Tensor], Sequence[Any]], list[Any]]:
    """Returns a function that lists what the slots hold: addresses, CPU scalars and numbers."""
    scalars = {view.slot for view in problem.inputs.values() if view.by_value}

    def read(tensors: list[torch.Tensor], numbers: Sequence[Any]) -> list[Any]:
        values: list[Any] = [*map(torch.Tensor.data_ptr, tensors)]
        for slot in scalars:
            values[slot] = tensors[slot].item()
        values += numbers
        return values

    return read
