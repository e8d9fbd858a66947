"""One stage of a chain under autograd: what its forward pass saves, and its backward pass."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from epifuse.autodiff.fp16_range import is_moderate, scaled_tensor
from epifuse.autodiff.partition import Partitioned, partition_joint_graph
from epifuse.autodiff.specialize import Cotangents, can_fuse_upstream, specialize_backward
from epifuse.dispatch.args.operands import sizes_under, working_dtype
from epifuse.dispatch.autograd.fp8_gradients import (
    CopiesBySource,
    stored_copies,
    with_gradient_copies,
)
from epifuse.dispatch.autograd.operand_grads import DgradTerms, GradLayout, ScaledGradient, Term
from epifuse.dispatch.autograd.stage_launches import (
    ConvStageBackward,
    GroupedStageBackward,
    StageBackward,
)
from epifuse.dispatch.run.fp8_stages import Fp8Forward, Fp8Matrix, wanted_copies
from epifuse.dispatch.run.quantized_copies import CopyParts
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage
from epifuse.formats.numerics.dtypes import without_fp64
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.ir.graph import UPSTREAM_MATMUL
from epifuse.ir.joint_graph import RESULT, JointGraph
from epifuse.ir.passes.quantized_copies import BY_ROWS, TRANSPOSED
from epifuse.plan.config import Config

# The operands, the joint graph's tensors and the saved intermediates, with None for each that the
# backward pass does not read. A grouped stage then has its index tensors, in reverse order. An fp8
# stage saves no A, and ends with the codes and scales of A's transposed copy, if it has a wgrad.
SavedTensors = list[Any]


class NeedsGrad(NamedTuple):
    """Which of a stage's inputs need a gradient."""

    lefts: tuple[bool, ...]  # the A of each matmul
    rights: tuple[bool, ...]  # the B of each matmul
    tensors: tuple[bool, ...]  # the epilogue's tensors

    @classmethod
    def of(cls, stage: TracedStage, lefts: Sequence[bool], flags: StageArgs) -> "NeedsGrad":
        return cls(tuple(lefts[at] for at in stage.a_indices), (*flags.rights,), (*flags.tensors,))

    def any(self) -> bool:
        return True in self.lefts + self.rights + self.tensors

    def are_traced(self, stage: TracedStage) -> bool:
        """Whether the stage was traced with every gradient that is needed now."""
        if stage.joint_graph is None:
            return not self.any()
        pairs = zip(self.tensors, stage.joint_graph.wanted, strict=False)
        return all(traced or not need for need, traced in pairs)

    def gradients(self, joint_graph: JointGraph) -> tuple[bool, ...]:
        """The flags in the order of `JointGraph.gradients`: the accumulators, then the tensors."""
        accumulators = (a or b for a, b in zip(self.lefts, self.rights, strict=True))
        return (*accumulators, *self.tensors[: len(joint_graph.wanted)])


class _SavePlan(NamedTuple):
    """How a stage's joint graph is partitioned, and what its forward pass saves."""

    passes: Partitioned
    is_saved: tuple[bool, ...]  # for each operand, and then each tensor of the backward Program
    can_fuse_upstream: bool  # the backward Program can be the epilogue of the upstream matmul
    recomputes: bool  # the backward Program computes some forward matmul again


@functools.lru_cache(maxsize=1024)
def _save_plan(stage: TracedStage, needs: NeedsGrad, rank: int, dtype: torch.dtype) -> _SavePlan:
    """Partition the joint graph for the gradients in `needs`."""
    joint_graph = stage.joint_graph
    if joint_graph is None or not needs.are_traced(stage):
        raise NotImplementedError(
            "A tensor requires grad that did not when this graph was traced, so the graph has no "
            "gradient for it. Export the model again, with grad enabled for that tensor."
        )
    needed = needs.gradients(joint_graph)
    passes = partition_joint_graph(
        joint_graph, stage.program, needed, rank, None if stage.recomputes else dtype
    )
    backward, first = passes.backward, joint_graph.first_cotangent
    recomputed, tensors = (
        {node.source for _, node in backward.find(op)} for op in ("acc", "input")
    )
    # An operand is saved to recompute its matmul, or for the gradient of the other operand.
    saves_a = (False,) * len(needs.rights) if stage.precision else needs.rights
    operands = (
        source in recomputed or is_saved[source]
        for source in range(len(stage.a_indices))
        for is_saved in (saves_a, needs.lefts)
    )
    is_saved = (*operands, *(source in tensors for source in range(len(backward.tensors))))
    return _SavePlan(passes, is_saved, can_fuse_upstream(backward, first, rank), bool(recomputed))


_OfAccumulators = list[ScaledGradient | None]


class StageGradients(NamedTuple):
    """The gradients from one stage's backward pass. Those of A and B are not launched yet."""

    lefts: list[DgradTerms]  # for each distinct A
    # Launches the wgrads, and frees the saved tensors.
    rights: Callable[[], list[torch.Tensor | None]]
    tensors: list[torch.Tensor | None]  # the gradients of the epilogue's tensors


@dataclass
class BackwardContext:
    """What a stage's backward pass needs, apart from the tensors.

    Autograd must hold the tensors, so that hooks and checkpoints see them.
    """

    stage: TracedStage
    save_plan: _SavePlan
    rows: tuple[Any, ...]  # the accumulators' leading sizes
    grad_layouts: list[GradLayout]  # of the operands
    first_result: GradLayout
    dtype: torch.dtype  # of the accumulators' gradients
    tensor_dtypes: list[torch.dtype]
    device: torch.device

    def backward(
        self,
        saved: SavedTensors,
        cotangents: list[torch.Tensor | None],
        upstream: DgradTerms,
        needs: NeedsGrad,
        buffers: Sequence[torch.Tensor | None],
        scalars: Sequence[Any],
        config: Config,
    ) -> StageGradients:
        """Run the epilogue's backward Program, and set up the dgrad and wgrad matmuls.

        `upstream` is the next stage's pending dgrad, whose sum is this stage's first cotangent. Its
        terms are consumed.
        """
        count = len(self.stage.a_indices)
        if self.stage.precision:
            *saved[:], codes, scales = saved
            if codes is not None:
                saved[: 2 * count : 2] = [CopyParts(codes, scales).as_b(TRANSPOSED)] * count
            del codes, scales
        indices = self.stage.indices(saved.pop() for _ in itertools.count())
        context = self.stage, self.rows, self.first_result, self.dtype, self.device, config
        launches = GroupedStageBackward(*context, indices) if indices else StageBackward(*context)
        if self.stage.conv_params:
            launches = ConvStageBackward(*context, self.stage.conv_params, upstream.conv_params)
        for_dgrads, for_wgrads, of_tensors = self._through_epilogue(
            launches, saved, cotangents, upstream, needs, scalars
        )
        upstream.terms.clear()
        del saved[2 * count :]
        lefts = [launches.empty_dgrad() for _ in set(self.stage.a_indices)]
        for source, gradient in enumerate(for_dgrads):
            if gradient is not None and needs.lefts[source]:
                b, grad_layout = saved[2 * source + 1], self.grad_layouts[2 * source]
                term = Term(launches.left_factors(gradient.values, b, grad_layout), gradient.scale)
                lefts[self.stage.a_indices[source]].terms.append(term)

        def rights() -> list[torch.Tensor | None]:
            b_gradients: list[torch.Tensor | None] = [None] * count
            for source, (gradient, buffer) in enumerate(zip(for_wgrads, buffers, strict=False)):
                if gradient is not None and needs.rights[source]:
                    grad_layout = (
                        self.grad_layouts[2 * source + 1]
                        if buffer is None
                        else GradLayout.of(buffer)
                    )
                    total = launches.right_gradient(
                        saved[2 * source], gradient, grad_layout, buffer
                    )
                    b_gradients[source] = total if buffer is None else None
            saved.clear()
            return b_gradients

        return StageGradients(lefts, rights, of_tensors)

    def _through_epilogue(
        self,
        launches: StageBackward,
        saved: SavedTensors,
        cotangents: list[torch.Tensor | None],
        upstream: DgradTerms,
        needs: NeedsGrad,
        scalars: Sequence[Any],
    ) -> tuple[_OfAccumulators, _OfAccumulators, list[torch.Tensor | None]]:
        """Return the gradients of the accumulators, twice, and those of the epilogue's tensors.

        The first list is for the dgrads, and the second for the wgrads. They differ only in fp8. If
        possible, the backward Program runs as the epilogue of the last `upstream` matmul.
        """
        joint_graph, passes, count = self.stage.joint_graph, self.save_plan.passes, len(needs.lefts)
        assert joint_graph
        arrived = [cotangent is not None for cotangent in cotangents]
        arrived[0] |= bool(upstream.terms)
        needed = joint_graph.among_reached(needs.gradients(joint_graph), arrived)
        scaled = self._scaled_accumulators(needed, arrived, scalars, launches.config)
        targets = [self.dtype] * count + self.tensor_dtypes
        if self.stage.precision:  # bf16 needs no scale, and is precise enough on the way to fp8
            targets = [
                torch.bfloat16 if at in scaled else dtype for at, dtype in enumerate(targets)
            ]
            scaled = []
        fused_term = None
        # Finding a scale takes two passes over the gradient, between which a fused upstream
        # matmul's result would have to wait in fp32.
        if (
            upstream.terms
            and not scaled
            and self.save_plan.can_fuse_upstream
            and launches.can_fuse(upstream, self.save_plan.recomputes)
        ):
            fused_term = upstream.terms.pop()
        if upstream.terms:
            grad_layout = (
                self.first_result._replace(dtype=torch.float32) if fused_term else self.first_result
            )
            cotangents[0] = upstream.total(grad_layout, launches.config)

        cotangent_spec = Cotangents(
            joint_graph.first_cotangent,
            tuple(None if cotangent is None else cotangent.dtype for cotangent in cotangents),
            int(self.first_result.shape[-1]) if fused_term else None,
            upstream_is_scaled=bool(fused_term and fused_term.scales),
        )
        dtypes = _result_dtypes(joint_graph, passes, needed, tuple(targets))
        may_alias = not joint_graph.defers(needed)
        # The kernel scales the gradients that it finishes. These are their indices in its results.
        scaled_results = {
            source: passes.outputs.index(reference[1])
            for source in scaled
            if (reference := joint_graph.gradients[source]) and reference[0] == RESULT
        }
        grouped = launches.grouped(passes.outputs)
        specialized = specialize_backward(
            passes.backward, cotangent_spec, dtypes, may_alias, grouped, (*scaled_results.values(),)
        )
        wanted = {
            source: wanted_copies(needs.lefts[source], needs.rights[source])
            for source in range(count)
            if self.stage.precision and needed[source]
        }
        fused: CopiesBySource = {}
        if wanted:
            specialized, fused = with_gradient_copies(
                specialized, joint_graph, passes.outputs, wanted, self.rows[0]
            )

        inputs = saved[2 * count :] + (fused_term.scales if fused_term else [])
        inputs[cotangent_spec.first : cotangent_spec.first + len(cotangents)] = cotangents
        operands: list[Any] = []
        for source in specialized.matmul_sources:
            operands += (
                fused_term.factors
                if fused_term and source == UPSTREAM_MATMUL
                else saved[2 * source : 2 * source + 2]
            )
        stored = launches.run(
            specialized, operands, [inputs[source] for source in specialized.tensors], scalars
        )
        scales = dict(zip(scaled_results, stored[len(passes.outputs) :], strict=False))
        results = dict(zip(passes.outputs, stored, strict=False))
        gradients = joint_graph.finished(results, needed, self.device)
        for source in scaled:
            if source not in scales and (unscaled := gradients[source]) is not None:
                gradients[source], scales[source] = scaled_tensor(unscaled)
        gradients = launches.finished(gradients, targets)
        if self.stage.precision:
            matrices = stored_copies(fused, stored[len(passes.outputs) :])
            gather = launches.quantizer_gather(specialized)
            for source, copies in wanted.items():
                if source not in fused and (values := gradients[source]) is not None:
                    matrices[source] = Fp8Matrix.quantizing(values, copies, launches.config, gather)
            return *_as_factors(matrices, count), gradients[count:]
        of_accumulators = [
            None if values is None else ScaledGradient(values, scales.get(source))
            for source, values in enumerate(gradients[:count])
        ]
        return of_accumulators, of_accumulators, gradients[count:]

    def _scaled_accumulators(
        self,
        needed: Sequence[bool],
        arrived: Sequence[bool],
        scalars: Sequence[Any],
        config: Config,
    ) -> list[int]:
        """The indices of the accumulators whose gradients could leave fp16's range without a scale.

        A scale depends on every row, so a batch-invariant gradient never has one.
        """
        if self.dtype is not torch.float16 or config.batch_invariant:
            return []
        cotangent_dtypes = itertools.compress(self.stage.program.result_dtypes, arrived)
        has_wide_cotangent = any(dtype is not torch.float16 for dtype in cotangent_dtypes)
        return [
            source
            for source, slots in enumerate(self.save_plan.passes.gradient_scalars)
            if needed[source]
            and (
                has_wide_cotangent
                or slots is None
                or not all(is_moderate(scalars[slot]) for slot in slots)
            )
        ]


def _as_factors(
    matrices: dict[int, Fp8Matrix], count: int
) -> tuple[_OfAccumulators, _OfAccumulators]:
    """Return the quantized gradients of `count` accumulators, for the dgrads and the wgrads."""
    for_dgrads: _OfAccumulators = [None] * count
    for_wgrads: _OfAccumulators = [None] * count
    for source, (by_rows, transposed) in matrices.items():
        if by_rows:
            for_dgrads[source] = ScaledGradient(by_rows.as_a(BY_ROWS), scale=None)
        if transposed:
            for_wgrads[source] = ScaledGradient(transposed.as_b(TRANSPOSED), scale=None)
    return for_dgrads, for_wgrads


@functools.lru_cache(maxsize=1024)
def _result_dtypes(
    joint_graph: JointGraph,
    passes: Partitioned,
    needed: tuple[bool, ...],
    targets: tuple[torch.dtype, ...],
) -> tuple[torch.dtype | None, ...]:
    """The dtype of each result of the backward Program, or None if the result is not needed.

    A finished gradient takes the dtype in `targets`. A value that PyTorch goes on to use keeps the
    dtype that it was computed in.
    """
    results = joint_graph.program.results
    dtypes = {index: results[index].dtype for index in joint_graph.results_for(needed)}
    for reference, need, dtype in zip(joint_graph.gradients, needed, targets, strict=False):
        if reference and need and reference[0] == RESULT:
            dtypes[reference[1]] = dtype
    return tuple(map(dtypes.get, passes.outputs))


def forward_and_save(
    stage: TracedStage,
    lefts: Sequence[torch.Tensor],
    stage_args: StageArgs,
    scalars: Sequence[Any],
    needs: NeedsGrad,
    config: Config,
    fp8: Fp8Forward | None,
) -> tuple[list[torch.Tensor], BackwardContext, SavedTensors]:
    """Run one stage's forward pass. Return its results, its context and the tensors to save."""
    operands = stage.operands(lefts, stage_args.rights)
    dtype, indices = working_dtype(operands), stage_args.indices
    if indices:
        rows = (indices.row_count(operands[0]),)
    else:
        rows = (operands[0].shape[0],) if fp8 else sizes_under(stage.conv_params)(operands)[0]
    grad_layouts = [*map(GradLayout.of, operands)]
    if stage.conv_params:  # an image's gradient is channels-last
        grad_layouts[0] = grad_layouts[0]._replace(by_columns=False)
    # bf16 needs no scales, and has twice the bits of the fp8 gradient that the saved values give.
    save_plan = _save_plan(stage, needs, len(rows), torch.bfloat16 if fp8 else dtype)
    run = fp8.run if fp8 else type(stage).run
    results = run(stage, save_plan.passes.forward, lefts, stage_args, scalars, config)
    count = len(stage.program.results)
    results, intermediates = results[:count], results[count:]

    absent = [None] * (
        len(save_plan.passes.backward.tensors) - len(stage_args.tensors) - len(intermediates)
    )
    candidates = zip(
        [*operands, *stage_args.tensors, *absent, *intermediates], save_plan.is_saved, strict=True
    )
    context = BackwardContext(
        *(stage, save_plan, rows, grad_layouts),
        GradLayout(tuple(results[0].shape), by_columns=False, dtype=results[0].dtype),
        results[0].dtype if fp8 and results[0].dtype in VALUE_DTYPES else dtype,
        [without_fp64(tensor.dtype) for tensor in stage_args.tensors],
        operands[0].device,
    )
    saved = [tensor if is_saved else None for tensor, is_saved in candidates]
    saved += indices.present()[::-1] if indices else []
    if fp8:
        saved += fp8.transposed_a or (None, None)
    return results, context, saved
