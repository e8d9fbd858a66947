"""`ef.accelerate`, and the checks of its arguments."""

from typing import Literal, get_args

from torch.nn import Module

from epifuse.dispatch.args.precision import Precision, check_runs_fp8, checked_precision
from epifuse.hf.report import Report
from epifuse.plan.config import Config
from epifuse.routes.compile_ahead import Ahead

Weights = Literal["int4", "mxfp4", "fp8"]


def accelerate(
    model: Module,
    *,
    weights: Weights | None = None,
    precision: Precision | None = None,
    fuse_loss: bool = True,
    config: Config | None = None,
) -> Report:
    """Fuse the layers of a Hugging Face transformers model, in place.

    On a GPU, each kind of repeated block is compiled once by epifuse's `torch.compile` backend, at
    its first call. The modules keep their classes, and the state dict stays as it was. The work of
    an earlier call, on this model or on the model that it was copied from, is replaced.

    Args:
        model: A model of any family, with or without adapters, or a module that contains one.
        weights: The format to quantize the layers' weights to, for inference. The original weights
            move to host memory. None leaves the weights as they are.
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
    if weights not in (None, *(formats := get_args(Weights))):
        raise ValueError(f"weights={weights!r} must be None, or one of {', '.join(formats)}.")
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

    replace_changes(model, Request(weights, fuse_loss, config, precision))
    Ahead.runs_a_model = True  # a frozen model's calls would not show it
    return Report(model, entries_of)
