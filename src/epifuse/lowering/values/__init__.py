"""Lazy tensors (`Value`s) and the operations on them. Start with `value`.

A Program has no nodes for views, and a node covers a fixed list of columns. So a Value builds its
node only when asked for particular elements, and a view merely changes which elements are asked
for. Nothing here depends on the recorded steps or on the dispatch mode.

- `value`: `Value`, broadcasting, and the evaluation of a Value into nodes.
- `inputs`: accumulators, tensor arguments, positions, random numbers and table lookups.
- `pointwise`: elementwise operations, with PyTorch's type promotion.
- `pointwise_rules`: how each elementwise ATen operator maps to ops of the op table.
- `reductions`: reductions over columns and over leading axes.
- `views`: permutes, slices, reshapes and concatenations of Values.
- `view_ops`: ATen's view operators, each with its inverse.
- `mutation`: turns in-place writes, including writes through a view, into new Values.
"""
