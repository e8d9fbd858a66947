"""Lowering, which turns the recorded steps of an epilogue into the nodes of a `Program`.

The steps are replayed on meta tensors under a dispatch mode, so PyTorch itself reduces each call to
ATen operators. Each operator is either decomposed into simpler ones, or gives a `Value`: a lazy
description of a tensor. Nodes are built only at the end, for the Values that the epilogue returned.
All of this runs only when `epifuse.frontend` has no cached Program. Start with `aten`.

- `steps`: `Step` and `Script`, the hashable record of an epilogue that lowering takes as input.
- `aten`: `Lowering`, the dispatch mode that replays the steps.
- `decompositions`: ATen operators written in simpler ones. Add support for an operator here.
- `indexing`: decompositions of gather, scatter and indexing by a tensor.
- `losses`: decompositions of loss functions.
- `results`: turns the returned Values into a Program's `Result`s.
- `subclass_results`: flattens a QTensor result into plain tensors, and rebuilds it.
- `diagnosis`: decides whether a failed step is invalid, or only unsupported.
- `values`: `Value`, and the pointwise operations, views and reductions on Values.
"""
