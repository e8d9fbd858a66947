"""The one exception that epifuse defines."""


class UnsupportedEpilogue(NotImplementedError):
    """The epilogue does something that cannot be compiled. Raised alike on every device."""
