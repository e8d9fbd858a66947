"""Which views TMA can address, and the copies that stand in for those it cannot."""

from dataclasses import dataclass, replace

from epifuse.plan.problem import TMA_ALIGNMENT_BYTES, Layout, Problem, Varies, View

TMA_STRIDE_LIMIT_BYTES = 2**40
CACHE_LINE_BYTES = 128


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def load_obstacle(view: View) -> str | None:
    """Why TMA cannot read the view row by row, if it cannot."""
    size = view.dtype.itemsize
    row_stride, col_stride = view.strides[-2:]
    if view.cols == 0:
        return "it is empty"
    if view.cols > 1 and col_stride != 1:
        return f"its columns are {col_stride} elements apart, and TMA needs 1"
    if view.rows > 1 and row_stride < view.cols:
        return "its rows overlap"
    if not view.aligned:
        return f"its address is not a multiple of {TMA_ALIGNMENT_BYTES} bytes"
    for stride in view.strides[:-1]:
        if stride * size % TMA_ALIGNMENT_BYTES or stride * size >= TMA_STRIDE_LIMIT_BYTES:
            return (
                f"it has a stride of {stride * size:,} bytes, and TMA needs a multiple of "
                f"{TMA_ALIGNMENT_BYTES}. "
                f"Pad it to {round_up(stride, TMA_ALIGNMENT_BYTES // size):,} elements"
            )
    return None


def store_obstacle(view: View) -> str | None:
    obstacle = load_obstacle(view)
    # TMA writes whole 16-byte units, and what lies past the row's end may be someone else's.
    if obstacle is None and view.cols * view.dtype.itemsize % TMA_ALIGNMENT_BYTES:
        return f"its rows do not end on a multiple of {TMA_ALIGNMENT_BYTES} bytes"
    return obstacle


def is_k_major(operand: View) -> bool:
    """For an operand that TMA can address one way or the other."""
    return load_obstacle(operand) is None


@dataclass(frozen=True)
class Copy:
    """A view that is copied to a workspace before the kernel. Broadcast batches are copied once."""

    name: str
    reason: str
    slot: int
    source: Layout
    workspace: Layout


def make_addressable(problem: Problem) -> tuple[Problem, tuple[Copy, ...]]:
    """The workspaces take the slots after the results."""
    copies: list[Copy] = []

    def padded(view: View, reason: str) -> View:
        pairs = zip(problem.batch, view.batch_strides, strict=True)
        shape = (*(size if stride else 1 for size, stride in pairs), view.rows, view.cols)
        # With K = 0, one column of zeros gives the empty sum.
        cols = max(view.cols, 1)
        pitch = round_up(cols, CACHE_LINE_BYTES // view.dtype.itemsize if cols > 64 else 16)
        strides = Layout.contiguous(view.dtype, (*shape[:-1], pitch)).strides
        workspace = Layout(view.dtype, (*shape[:-1], cols), strides)
        copies.append(
            Copy(view.name, reason, view.slot, Layout(view.dtype, shape, view.strides), workspace)
        )
        strides = tuple(
            0 if size == 1 else step for size, step in zip(workspace.shape, strides, strict=True)
        )
        return replace(
            view,
            slot=problem.outputs[-1].slot + len(copies),
            cols=cols,
            strides=strides,
            aligned=True,
        )

    def operand(view: View) -> View:
        by_rows, by_columns = load_obstacle(view), load_obstacle(view.transposed())
        if by_rows is None or (by_columns is None and view.cols):
            return view
        if view.strides[-2] == 1 and view.cols > 1 and by_columns:
            return padded(view.transposed(), by_columns).transposed()
        return padded(view, by_rows)

    def argument(view: View) -> View:
        obstacle = view.varies is Varies.BY_ELEMENT and load_obstacle(view)
        return padded(view, obstacle) if obstacle else view

    a, b = operand(problem.a), operand(problem.b)
    inputs = {node: argument(view) for node, view in problem.inputs.items()}
    return replace(problem, a=a, b=b, inputs=inputs), tuple(copies)
