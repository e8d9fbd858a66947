"""The arguments of a call: their types, checks and shapes. Nothing here launches a kernel of ours.

- `stage`: `ef.Stage`, `ef.Grad` and `ef.per_group`.
- `conv_stage`: `ef.ConvStage`, and its conversion to the stage of an implicit GEMM.
- `checks`: validation of tensors, options, `out` and `out_dtype`.
- `operands`: the list of A and B operands, with its rules for dtypes and sizes.
- `subclass_operands`: takes QTensors and K-blocked weights apart into plain tensors, and back.
- `group_indices`: the offsets, gather and scatter tensors of a grouped matmul.
- `shapes`: the shapes and strides of a call's results.
- `aliasing`: checks that `out` does not overlap the other tensors.
- `precision`: the argument that asks for training in fp8.
- `config_json`: a Config as a string, for the arguments of an operator.
"""
