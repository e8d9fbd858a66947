"""The steps of a plan: what each reads and writes, their order, and the function that runs them.

A step is a generated kernel, a padded copy or a fill with zeros. Steps name tensors by their slots,
which count the call's tensors and then its workspaces.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from epifuse.codegen.kernel_source import KernelSource
from epifuse.plan.problem.layout import View, round_up
from epifuse.plan.problem.workspace import Copy, Workspaces
from epifuse.routes.bind.report import Kernel, Runner
from epifuse.runtime.allocation import allocator
from epifuse.runtime.arguments import Argument, Map, Slot

# The runners that read nothing of a tensor but its address. A runner that wraps one is not among
# them.
ADDRESS_ONLY_RUNNERS: WeakSet[Runner] = WeakSet()
# Workspaces that share an allocation are aligned as PyTorch's allocator would align each of them.
_WORKSPACE_ALIGNMENT_BYTES = 512


class LaunchSpec(NamedTuple):
    """One launch of a kernel, before the tensors' addresses are known."""

    source: KernelSource
    clusters: int
    arguments: Mapping[str, Argument]
    cluster_ctas: int = 0  # 0 for a launch without clusters, where `clusters` counts CTAs
    is_exclusive: bool = False  # each CTA gets an SM of its own, though two would fit


@dataclass(frozen=True, eq=False)
class KernelStep:
    """A generated kernel, which is launched once for each batch index that the host loops over."""

    summary: str
    launches: Sequence[LaunchSpec]
    writes: frozenset[int]

    @property
    def source(self) -> KernelSource:
        return self.launches[0].source

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.source.name, self.summary, self.source.text)

    @cached_property
    def reads(self) -> frozenset[int]:
        """Every other slot whose address the kernel is given, so that no read can be forgotten."""
        arguments = self.launches[0].arguments.values()
        values = (
            argument.slot if isinstance(argument, Map) else argument for argument in arguments
        )
        positions = {value.position for value in values if isinstance(value, Slot)}
        # A negative position is one of the epilogue's scalars.
        return frozenset(position for position in positions if position >= 0) - self.writes


@dataclass(frozen=True, eq=False)
class CopyStep:
    """PyTorch's copy of a view that TMA cannot address into the padded workspace in `slot`."""

    slot: int
    copy: Copy

    @property
    def kernel(self) -> Kernel:
        return Kernel("copy", f"{self.copy.source.name}, to a padded workspace")

    @property
    def reads(self) -> frozenset[int]:
        return frozenset([self.copy.source.slot])

    @property
    def writes(self) -> frozenset[int]:
        return frozenset([self.slot])

    def run(self, tensors: Sequence[torch.Tensor]) -> None:
        view, shape = self.copy.source, self.copy.shape
        workspace, tensor = tensors[self.slot], tensors[view.slot]
        if 0 in shape:
            workspace.zero_()
            return
        source = tensor.as_strided(shape, view.strides, tensor.storage_offset() + view.offset)
        workspace.as_strided(shape, workspace.stride()).copy_(source)


@dataclass(frozen=True, eq=False)
class FillStep:
    """PyTorch's fill with zeros of a result that the kernels do not write all of."""

    slot: int
    name: str
    reads: frozenset[int] = frozenset()

    @property
    def kernel(self) -> Kernel:
        return Kernel("fill", f"{self.name}, with zeros for what no row writes")

    @property
    def writes(self) -> frozenset[int]:
        return frozenset([self.slot])

    def run(self, tensors: Sequence[torch.Tensor]) -> None:
        tensors[self.slot].zero_()


Step = KernelStep | CopyStep | FillStep


def slots_of(views: Iterable[View]) -> frozenset[int]:
    """The slots of the views that are in memory."""
    return frozenset(view.slot for view in views if view.slot >= 0)


def plan_steps(
    kernels: Iterable[KernelStep], workspaces: Workspaces, views: Iterable[View]
) -> list[Step]:
    """The kernels, with the copies that `workspaces` needs and the fills that `views` need."""
    slots = enumerate(workspaces.taken, workspaces.first_slot)
    copies = [CopyStep(slot, workspace.copy) for slot, workspace in slots if workspace.copy]
    cleared_names = {view.slot: view.name for view in views if view.cleared}
    fills = [FillStep(slot, name) for slot, name in cleared_names.items()]
    return in_dependency_order([*copies, *fills, *kernels])


def in_dependency_order(steps: Sequence[Step]) -> list[Step]:
    """The steps in the given order, except that each one is preceded by all that it depends on.

    A step depends on the writers of the slots that it reads, and on the fills of those it writes.
    """
    ordered: dict[Step, None] = {}

    def place(step: Step) -> None:
        if step in ordered:
            return
        for other in steps:
            needed = step.reads | step.writes if isinstance(other, FillStep) else step.reads
            if other is not step and other.writes & needed:
                place(other)
        ordered[step] = None

    for step in steps:
        place(step)
    return list(ordered)


def sources_of(steps: Iterable[Step]) -> list[KernelSource]:
    return [step.source for step in steps if isinstance(step, KernelStep)]


def runner(
    steps: Sequence[Step], workspaces: Workspaces, views: Sequence[View], device: torch.device
) -> Runner:
    """Load the kernels, and return a function that allocates the workspaces and runs the steps."""
    from epifuse.runtime.launch import Launch  # cuda-bindings is absent where CUDA is

    # A launch takes the tensors' addresses, and a step that PyTorch runs takes the tensors.
    actions: list[tuple[Callable[[Any], None], bool]] = []
    for step in steps:
        if isinstance(step, KernelStep):
            actions += [
                (
                    Launch(source, device.index, clusters, cluster_ctas, arguments, exclusive).run,
                    False,
                )
                for source, clusters, arguments, cluster_ctas, exclusive in step.launches
            ]
        else:
            actions.append((step.run, True))
    scalar_slots = tuple({view.slot for view in views if view.by_value})
    layouts = [workspace.layout for workspace in workspaces.taken]
    only_launches = all(isinstance(step, KernelStep) for step in steps)
    later_offsets: list[int] = []
    if only_launches and len(layouts) > 1:  # kernels need only addresses, so one allocation serves
        sizes = (round_up(layout.span_bytes, _WORKSPACE_ALIGNMENT_BYTES) for layout in layouts)
        *later_offsets, total_bytes = itertools.accumulate(sizes)
        allocators = [allocator((total_bytes,), (1,), torch.uint8, device)]
    else:
        allocators = [allocator(each.shape, each.strides, each.dtype, device) for each in layouts]
    address_of = torch.Tensor.data_ptr

    def run(tensors: list[torch.Tensor], scalars: Sequence[Any]) -> None:
        for allocate in allocators:
            tensors.append(allocate())
        values: list[Any] = [*map(address_of, tensors)]
        if later_offsets:
            values += map(values[-1].__add__, later_offsets)
        for slot in scalar_slots:
            values[slot] = tensors[slot].item()
        if scalars:
            values += reversed(scalars)
        for action, takes_tensors in actions:
            action(tensors if takes_tensors else values)

    if only_launches and not scalar_slots:
        ADDRESS_ONLY_RUNNERS.add(run)
    return run
