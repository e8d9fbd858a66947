"""The exception that users see, and those that carry a failure from lowering to the recorder."""

from dataclasses import dataclass


class UnsupportedEpilogue(NotImplementedError):
    """The epilogue does something that cannot be compiled. Raised alike on every device."""


@dataclass
class StepError(Exception):
    """A step cannot be compiled. The recorder turns this into an error at the user's line."""

    reason: str
    kind: type[Exception]
    step: int = -1


def refuse(reason: str) -> StepError:
    return StepError(reason, UnsupportedEpilogue)


class InvalidCall(StepError):
    """A step that PyTorch's real kernels reject, though its meta kernels may not."""


def invalid(complaint: object) -> InvalidCall:
    return InvalidCall(f"PyTorch says: {complaint}", ValueError)
