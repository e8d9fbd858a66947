"""Exceptions: `UnsupportedEpilogue` for users, and internal errors raised during lowering."""

from dataclasses import dataclass


class UnsupportedEpilogue(NotImplementedError):
    """The epilogue does something that cannot be compiled. Raised alike on every device."""


@dataclass
class StepError(Exception):
    """A step (one recorded PyTorch call) of an epilogue cannot be compiled.

    The frontend catches this error and raises `kind` instead, pointing at the user's line of code.
    `reason` is a clause of that message, and `step` is the step's index, or -1 until it is known.
    """

    reason: str
    kind: type[Exception]
    step: int = -1


def refuse(reason: str) -> StepError:
    """Return the error for a step that is valid PyTorch, but that epifuse does not support."""
    return StepError(reason, UnsupportedEpilogue)


class InvalidCall(StepError):
    """A step that PyTorch's real kernels reject, though its meta kernels may not."""


def invalid(complaint: object) -> InvalidCall:
    """Return the error for a step that PyTorch itself rejects, quoting PyTorch's `complaint`."""
    return InvalidCall(f"PyTorch says: {complaint}", ValueError)
