"""`ef.accelerate`, and the checks of its arguments."""

from torch.nn import Module

from epifuse.dispatch.args.precision import Precision, check_runs_fp8, checked_precision
from epifuse.hf.originals import Originals
from epifuse.hf.report import Report
from epifuse.hf.weights import Weights, check_choice
from epifuse.plan.config import Config
from epifuse.routes.compile_ahead import Ahead


def accelerate(
    model: Module,
    *,
    weights: Weights | None = None,
    group_size: int | None = None,
    precision: Precision | None = None,
    fuse_loss: bool = True,
    config: Config | None = None,
) -> Report:
    """Fuse the layers of a Hugging Face transformers model, in place.

    On a GPU, each kind of repeated block is compiled once by epifuse's `torch.compile` backend, at
    its first call. The modules keep their classes, and the state dict keeps its keys. A weight that
    is an `ef.QTensor` runs on its codes. The work of an earlier call, on this model or on the model
    that it was copied from, is replaced, but its quantized weights stay quantized.

    Args:
        model: A model of any family, with or without adapters, or a module that contains one.
        weights: The format to quantize the weights of the linear layers and experts to, for
            inference or QLoRA. They become frozen `ef.QTensor`s, in the state dict too. Only the
            report keeps the originals, in host memory. None leaves the weights as they are.
        group_size: How many consecutive weights of an output channel share a scale, or -1 for all.
            The default is 128 for "int4", 64 for "nf4", and -1 for "int8" and "fp8".
        precision: "fp8" trains in fp8: the blocks' linear layers and experts run their forward
            and backward matmuls on block-scaled e4m3 copies. The parameters and their gradients
            keep their dtypes. The model must be in 16 bits, or run under autocast. The head,
            routers, small layers and `generate` stay in 16 bits.
        fuse_loss: Whether a language model that is training, and is given `labels`, computes its
            loss without the logits. Its `logits` are then computed only if they are read.
        config: An `ef.Config` for the fused calls of the blocks and of the loss.

    Returns:
        A report of what the model's last call has fused and left. Print it, or call its `undo()`.

    Raises:
        ValueError: If `weights` is given, but no weight of the model can be quantized, or if
            `precision` is given too.
        RuntimeError: If `precision` is given, and the model is on a GPU other than Hopper.

    Examples:
        >>> report = ef.accelerate(AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16"))
    """
    if not isinstance(model, Module):
        raise TypeError(f"`model` is a {type(model).__name__}, and must be a torch.nn.Module.")
    check_choice(weights, group_size)
    if not isinstance(fuse_loss, bool):
        raise TypeError(f"fuse_loss={fuse_loss!r} must be True or False.")
    if not isinstance(config, Config | None):
        raise TypeError(f"config={config!r} must be an ef.Config, or None.")
    config = config or Config()
    if precision := checked_precision(precision):
        if weights:
            raise ValueError(
                f"weights={weights!r} freezes the weights for inference, and precision='fp8' "
                "trains them. Pass only one of the two."
            )
        for device in {parameter.device for parameter in model.parameters()}:
            check_runs_fp8(device, config)
    from epifuse.hf.changes import Request, replace_changes  # importing Inductor takes seconds
    from epifuse.hf.outcomes import entries_of

    originals = Originals(weights, group_size)
    try:
        originals.quantize(model)
        replace_changes(model, Request(fuse_loss, config, precision))
    except BaseException:
        originals.restore(may_have_changed=False)
        raise
    Ahead.runs_a_model = True  # a frozen model's calls would not show it
    return Report(model, entries_of, originals)
