"""Strided, offset and broadcast views of an operand or an argument."""

VIEWS = {
    "contiguous": lambda make, rows, cols: make(rows, cols),
    "transposed": lambda make, rows, cols: make(cols, rows).T,
    "padded": lambda make, rows, cols: make(rows, cols + 24)[:, :cols],
    "odd_pitch": lambda make, rows, cols: make(rows, cols + 3)[:, :cols],
    "transposed_odd_pitch": lambda make, rows, cols: make(cols, rows + 3)[:, :rows].T,
    "misaligned": lambda make, rows, cols: make(rows * cols + 1)[1:].view(rows, cols),
    "every_other": lambda make, rows, cols: make(2 * rows, 2 * cols)[::2, ::2],
    "expanded_rows": lambda make, rows, cols: make(1, cols).expand(rows, cols),
    "expanded_cols": lambda make, rows, cols: make(rows, 1).expand(rows, cols),
    "windows": lambda make, rows, cols: make(8 * rows + cols).unfold(0, cols, 8)[:rows],
}
