"""Compiles CUDA text to a cubin, through NVRTC and the disk cache. Needs no GPU and no toolkit."""

import functools
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from epifuse.arch import Gpu
from epifuse.codegen.kernel_source import KernelSource
from epifuse.runtime import disk_cache

_KERNELS = Path(__file__).parents[1] / "kernels"


class Binary(NamedTuple):
    """A compiled kernel."""

    cubin: bytes  # or PTX, for a GPU that is newer than NVRTC
    log: str  # with ptxas's report of registers and spills


def build(source: KernelSource) -> Binary:
    """Compile a kernel, or read it from the disk cache."""
    options = [
        f"--gpu-architecture={_target(source.arch)}",
        "--std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        f"--fmad={str(source.allows_fmad).lower()}",
    ]
    key_parts = [source.text, *options, nvrtc_version(), *itertools.chain(*_headers().items())]
    log, _, cubin = disk_cache.fetch(key_parts, lambda: _compile(source, options)).partition(b"\0")
    return Binary(cubin, log.decode())


def build_all(
    sources: Iterable[KernelSource],
    with_progress: Callable[[Iterable[Binary], int], Iterable[Binary]] = lambda binaries, _: (
        binaries
    ),
) -> list[Binary]:
    """Compile each distinct kernel. Threads work in parallel, because NVRTC releases the GIL.

    `with_progress` wraps the iterator of binaries, and also gets their count.
    """
    distinct = {source.text: source for source in sources}
    with ThreadPoolExecutor() as pool:
        return list(with_progress(pool.map(build, distinct.values()), len(distinct)))


@functools.cache
def nvrtc_version() -> str:
    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


@functools.cache
def supported_capabilities() -> tuple[int, ...]:
    """The compute capabilities that NVRTC can compile for, such as 90 for sm_90."""
    return tuple(_checked(nvrtc.nvrtcGetSupportedArchs()))


def _target(arch: str) -> str:
    """The GPU's own architecture, or else an older virtual one, whose PTX the driver compiles."""
    capability, supported = Gpu.named(arch).capability, supported_capabilities()
    # Only the first architecture of a generation keeps its name in every later release of CUDA.
    older = [known for known in supported if known < capability and known % 10 == 0]
    return arch if capability in supported or not older else f"compute_{max(older)}"


@functools.cache
def _headers() -> dict[str, str]:
    """The text of each CUDA header, by the name that includes it, such as "common/base.cuh"."""
    paths = sorted(_KERNELS.glob("*/*.cuh"))
    return {path.relative_to(_KERNELS).as_posix(): path.read_text("utf-8") for path in paths}


def _compile(source: KernelSource, options: list[str]) -> bytes:
    """Run NVRTC, and return the cache entry: the log, a zero byte, then the cubin."""
    names = [name.encode() for name in _headers()]
    texts = [text.encode() for text in _headers().values()]
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            source.text.encode(), f"{source.name}.cu".encode(), len(names), texts, names
        )
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), [option.encode() for option in options]
        )
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        log = log.replace(b"\0", b"")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(
                f"NVRTC {nvrtc_version()} cannot build {source.name} for {source.arch}:\n"
                f"{log.decode()}"
            )
        get_size, get_image = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
        if _target(source.arch) != source.arch:
            get_size, get_image = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
        cubin = bytearray(_checked(get_size(program)))
        _checked(get_image(program, cubin))
        return bytes(log + b"\0" + cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status.name}.")
    return values[0] if values else None
