"""Helpers that format CUDA source, and the CUDA name of each dtype."""

import textwrap
from collections.abc import Iterable, Mapping

import torch

CUDA_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}


def braced(head: str, body: Iterable[str], tail: str = "") -> str:
    """Return `head { body }tail`, with the lines of `body` indented."""
    inner = textwrap.indent("\n".join(body), "  ")
    return f"{head} {{\n{inner}\n}}{tail}" if inner else f"{head} {{}}{tail}"


def paragraphs(*groups: Iterable[str]) -> list[str]:
    """Join groups of lines with a blank line between them, leaving out empty groups.

    The result is a list of one string, so that it can be a group or a body in turn.
    """
    return ["\n\n".join(text for group in groups if (text := "\n".join(group)))]


def template(name: str, *arguments: object) -> str:
    """Return `name<arguments>`, with booleans spelled as in C++."""
    words = (str(item).lower() if isinstance(item, bool) else str(item) for item in arguments)
    return f"{name}<{', '.join(words)}>"


def named(name: str, value: object) -> str:
    """Return a template argument with its name in a comment, such as `/*Stages=*/4`."""
    return f"/*{name}=*/{str(value).lower()}"


def unrolled(variable: str, count: str, body: Iterable[str], unroll: bool = True) -> list[str]:
    """Return the lines of a loop from 0 to `count`, with a pragma that forces or bars unrolling."""
    loop = braced(f"for (int {variable} = 0; {variable} < {count}; ++{variable})", body)
    return ["#pragma unroll" + ("" if unroll else " 1"), loop]


def commented(comment: str, code: str) -> str:
    """Return `code` below a one-line comment."""
    return f"// {comment}\n{code}"


def aliases(types: Mapping[str, str]) -> list[str]:
    """Return a `using` declaration for each name in `types`."""
    return [f"using {name} = {meaning};" for name, meaning in types.items()]
