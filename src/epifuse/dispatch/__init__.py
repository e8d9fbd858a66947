"""From a public call to its kernel launches, forward and backward. Start with `eager`.

- `eager`: the entry points of calls that Dynamo is not tracing.
- `trace_chain`: traces the stages of a call that is grouped, chained, differentiated or in a graph.
- `chain_op`: the `epifuse::chain` operator, which holds traced stages in a graph.
- `graph_calls`: what Inductor's generated code calls in place of the operators.
- `moe_combine`: the differentiable weighted sum of rows behind `ef.moe.combine`.
- `args`: argument types, checks and shapes.
- `run`: runs a Program on real tensors.
- `autograd`: the autograd node and its backward pass.
- `interop`: Inductor, CUDA graphs, the FLOP counter and selective checkpointing.

The path of `ef.matmul(x, w.T, lambda acc, bias: F.gelu(acc + bias), bias)`:

- `eager.run_eagerly` calls the epilogue on proxies (`run.trace_call.record`). The resulting `Tape`
  lists the epilogue's operations, tensors and scalars.
- `run.call_cache` looks up the tape and the tensors' layouts. On a miss, `eager.prepare` lowers the
  tape to a `Program` and builds a `run.prepared_call.Call`, which chooses a route and plans its
  kernels.
- `Call.__call__` allocates the results and launches. Its first use compiles or loads the kernels.

If a tensor requires grad, a miss takes another path:

- `trace_chain.launcher_with_grad` also differentiates the epilogue, which gives a `TracedStage`.
- `autograd.function.FusedMatmul.forward` launches a Program that stores the result and whatever the
  backward pass needs, here the derivative of GELU.
- `FusedMatmul.backward` calls `autograd.stage.BackwardContext.backward`. That runs the epilogue's
  backward Program for the gradients of `acc` and `bias`. Two matmuls in `autograd.operand_grads`
  then turn the gradient of `acc` into those of `x` (dgrad) and `w` (wgrad).

Terms used throughout:

- A *stage* is one or more matmuls with one epilogue. A *chain* is a sequence of stages, in which
  each stage's first result is the next stage's A. A single matmul is a chain of one stage.
- The *operands* are the flat list `[a0, b0, a1, b1, ...]`, with two entries for each matmul.
- A *slot* is a position in a list of tensors or scalars.
- A *cotangent* is the incoming gradient of a result (PyTorch's `grad_output`).
"""
