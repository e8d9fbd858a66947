"""Build the joint graph, by replaying an epilogue under autograd and lowering its backward pass.

Every gradient is therefore PyTorch's own, ties and `detach` included, and none is written by hand.
A backward operator that cannot be lowered is *deferred*: PyTorch runs it after the kernel, along
with everything that depends on it.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from epifuse.errors import StepError, refuse
from epifuse.ir.graph import Program, Result, TensorType, is_axis
from epifuse.ir.joint_graph import (
    DEFERRED,
    DEVICE,
    LIST,
    RESULT,
    TORCH,
    Deferred,
    JointGraph,
)
from epifuse.lowering.aten import Lowering, replay
from epifuse.lowering.results import result_of, returned, tensor_dims
from epifuse.lowering.steps import Script, Step, set_grad_mode
from epifuse.lowering.values import inputs
from epifuse.lowering.values.pointwise import converted
from epifuse.lowering.values.value import Value, inferred_roles
from epifuse.torch_compat import (
    OpOverload,
    force_view_replay,
    overload_name_of,
    schema_of,
    tree_leaves,
    tree_map_only,
)

# These operators cannot be deferred. Their meaning depends on strides, which the traced tensors
# need not share with the real tensors.
_STRIDED = ("as_strided", "as_strided_scatter")
_ENABLE_GRAD: Step = (set_grad_mode, ((bool, True), (bool, False)), ())


def differentiate(
    script: Script,
    probe_values: Mapping[int, float],
    results: tuple[int, ...],
    wanted: tuple[bool, ...],
) -> JointGraph:
    """Return the joint graph of the recorded epilogue `script`.

    `results` has the steps that the epilogue returns, and `wanted` says which tensors require grad.
    The accumulators always do. `probe_values` is passed on to `Lowering`.

    Some operators turn out not to be fusable only once their results are built, which is too late
    to defer them alone. A second attempt then defers everything that depends on a cotangent.
    """

    def attempt(defers_all: bool) -> JointGraph:
        lowering = _Differentiation(script, probe_values, (True,) * len(script.widths) + wanted)
        return replay(lowering, lambda replayed: replayed.joint_graph(results, defers_all))

    with contextlib.suppress(StepError):
        return attempt(defers_all=False)
    return attempt(defers_all=True)


def values_requiring_grad(script: Script, flags: tuple[bool, ...]) -> frozenset[int]:
    """Return the steps whose values require grad.

    `flags` says whether each accumulator, and then each tensor, requires grad.
    """

    def finish(lowering: Lowering) -> frozenset[int]:
        outcomes = enumerate(lowering.outcomes)
        return frozenset(step for step, value in outcomes if getattr(value, "requires_grad", False))

    # An `autograd.Function` turns grad mode off inside, but its results require grad all the same.
    steps = tuple(_ENABLE_GRAD if _enters_function(step) else step for step in script.steps)
    return replay(_Differentiation(script._replace(steps=steps), {}, flags), finish)


def _enters_function(step: Step) -> bool:
    """Whether `step` turns grad mode off on entering an `autograd.Function`."""
    return step[0] is set_grad_mode and step[1][1] == (bool, True)


class _Differentiation(Lowering):
    """A Lowering that lets autograd record the replay, and then lowers the backward pass too."""

    def __init__(
        self, script: Script, probe_values: Mapping[int, float], flags: tuple[bool, ...]
    ) -> None:
        """`flags` says whether each accumulator, and then each tensor, requires grad."""
        super().__init__(script, probe_values)
        self._flags = flags
        self._leaves: list[Tensor] = []
        self._in_backward = self._nested = self._counted_rows = self._fixes_rows = False
        self._results: list[Result] = []
        self._calls: list[Deferred] = []
        # The tensors that PyTorch will compute, by id, each with its Reference.
        self._deferred: dict[int, tuple[Tensor, Any]] = {}

    def run(self) -> None:
        # Autograd saves immutable Values instead of tensors, so an epilogue may overwrite a tensor
        # that the backward pass needs.
        hooks = torch.autograd.graph.saved_tensors_hooks(self.value, self._track)
        with hooks, force_view_replay(True):
            super().run()

    def _enter(self, tensor: Tensor) -> Tensor:
        self._leaves.append(tensor.requires_grad_(self._flags[len(self._leaves)]))
        with self, torch.enable_grad():
            return tensor.clone()  # a leaf could not be changed in place

    def _call(self, step: Step, slots: Iterator[int]) -> Any:
        if _enters_function(step):
            raise refuse(
                "it is inside an `autograd.Function`, whose backward cannot be traced. Write the "
                "gradient with `detach`, as in `x + (x.round() - x).detach()`"
            )
        is_mean = step[0] in (torch.mean, Tensor.mean)
        return super()._call((self._mean, *step[1:]) if is_mean else step, slots)

    def _mean(self, *args: Any, **kwargs: Any) -> Tensor:
        """Compute a mean as a sum divided by a run-time count.

        PyTorch's gradient of `mean` has the count as a constant, so each M would need a new kernel.
        """
        x, total = args[0] if args else kwargs["input"], torch.sum(*args, **kwargs)
        terms, sums = (self.count(tensor, range(tensor.dim())) for tensor in (x, total))
        return total / (terms // sums if total.numel() else 1)

    def count(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        self._counted_rows |= any(is_axis(self.value(x).roles[dim]) for dim in dims)
        return super().count(x, dims)

    def joint_graph(self, results: tuple[int, ...], defers_all: bool) -> JointGraph:
        """Run the backward pass from the steps in `results`, and return the joint graph."""
        script = self.script
        self._results = [returned(self, step) for step in results]
        cotangent_dims = [result.dims for result in self._results]
        outputs, cotangents = [], []
        for source, step in enumerate(results, len(script.tensors) + 1):
            if self.outcomes[step].requires_grad:
                outputs.append(self.outcomes[step])
                cotangents.append(self._cotangent(source, self.value(outputs[-1]), defers_all))
        reaches = tuple(self._leaves_reached(self.outcomes[step]) for step in results)
        gradients = tuple(map(self._encoded, self._gradients(outputs, cotangents)))
        program = Program((), (), script.widths).with_results(self.builder, self._results)
        dims = (*tensor_dims(program, script), (inputs.SEED_WORDS,), *cotangent_dims)
        wanted = self._flags[len(script.widths) :]
        return JointGraph(
            *(replace(program, tensors=dims), reaches, gradients, wanted),
            (*self._calls,),
            self._fixes_rows,
        )

    def _leaves_reached(self, result: Tensor) -> tuple[int, ...]:
        """Return the indices of the leaves that autograd reaches from `result`."""
        visited, pending = set(), [result.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in visited:
                visited.add(node)
                pending += (earlier for earlier, _ in node.next_functions)
        reached = {id(node.variable) for node in visited if hasattr(node, "variable")}
        return tuple(place for place, leaf in enumerate(self._leaves) if id(leaf) in reached)

    def _cotangent(self, source: int, result: Value, deferred: bool) -> Tensor:
        """Return the cotangent of `result`, which is read from the fp32 tensor `source`."""
        stored = TensorType(result.shape, torch.float32)
        value = inputs.tensor(self.builder, source, stored, torch.float32)
        value.roles = inferred_roles(result, self.script.rows)
        tensor = self._track(converted(self.builder, value, result.dtype))
        if deferred:
            self._deferred[id(tensor)] = tensor, self._encoded(tensor)
        return tensor

    def _gradients(self, outputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        """Return the gradient of each leaf, or None. The backward operators are lowered as they
        run.
        """
        inputs = [leaf for leaf in self._leaves if leaf.requires_grad]
        self._in_backward = True
        try:
            # Anomaly detection holds for every thread, and would look for NaN in meta tensors.
            with torch.autograd.set_detect_anomaly(False), self:
                gradients = iter(
                    torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
                )
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise refuse(
                f"PyTorch cannot find its gradient ({error}). Detach that value, or make the call "
                "under torch.no_grad()"
            ) from error
        return [next(gradients) if leaf.requires_grad else None for leaf in self._leaves]

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Lower one ATen call, or defer it if it is a backward call that cannot be lowered."""
        if self._nested:
            return super().__torch_dispatch__(func, types, args, kwargs)
        if any(id(item) in self._deferred for item in tree_leaves((args, kwargs))):
            return self._defer(func, args, kwargs or {})
        self._nested, self._counted_rows = True, False
        try:
            outcome = super().__torch_dispatch__(func, types, args, kwargs)
        except StepError:
            if not self._in_backward:
                raise
            return self._defer(func, args, kwargs or {})
        finally:
            self._nested = False
        # An operator such as `var` counted the rows. PyTorch's gradient takes that count from the
        # shape, as a constant.
        if self._counted_rows:
            self._fixes_rows |= any(getattr(tensor, "requires_grad", False) for tensor in args)
        if func.is_view or schema_of(func).is_mutable:
            return outcome
        # Autograd gives each result a history, so no result may be a tensor that already has a
        # history.
        return tree_map_only(Tensor, lambda tensor: self._track(self.value(tensor)), outcome)

    def _defer(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a call for PyTorch to run after the kernel, and mark its results as deferred."""
        name = func.overloadpacket.__name__
        writes_traced = schema_of(func).is_mutable and id(args[0]) not in self._deferred
        if writes_traced or name in _STRIDED or func.namespace != "aten":
            raise refuse(f"its gradient needs {func}, which epifuse cannot fuse")
        keywords = tuple((key, self._encoded(item)) for key, item in kwargs.items())
        self._calls.append(
            Deferred(name, overload_name_of(func), tuple(map(self._encoded, args)), keywords)
        )
        outcome = func(*args, **kwargs)
        for index, tensor in enumerate(outcome if isinstance(outcome, tuple | list) else [outcome]):
            if tensor is not None:
                self._deferred[id(tensor)] = tensor, (DEFERRED, len(self._calls) - 1, index)
        return outcome

    def _encoded(self, item: Any) -> Any:
        """Encode an argument as in `Deferred`. A lowered tensor becomes a result of the Program."""
        if id(item) in self._deferred:
            return self._deferred[id(item)][1]
        if isinstance(item, Tensor):
            self._results.append(result_of(self.value(item), self.script)._replace(contiguous=True))
            return (RESULT, len(self._results) - 1)
        if isinstance(item, tuple | list):
            return (LIST, *map(self._encoded, item))
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
            return (TORCH, str(item).removeprefix("torch."))
        return (DEVICE,) if isinstance(item, torch.device) else item
