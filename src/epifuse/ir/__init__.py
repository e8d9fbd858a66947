"""The intermediate representation (IR) of an epilogue. Start with `graph`.

Tracing and lowering turn the user's function into a `Program`. Autodiff, the planner and the code
generator all work from Programs. Nothing here needs a GPU.

- `graph`: `Program`, `Node` and `Result`, and the `Builder` that makes them.
- `column_map`: `Columns`, the strided layout that says which columns a node reads or fills.
- `op_table`: the elementwise ops, each with its PyTorch meaning, CUDA expression and cost.
- `bit_ops`: PyTorch implementations of the ops that have no ATen operator.
- `interpreter`: runs a Program with PyTorch, and so defines what every kernel must compute.
- `analysis`: which nodes may use fast approximations, and what nodes cost.
- `joint_graph`: an epilogue and its gradients in one Program.
- `passes`: transformations from one Program to another.
"""
