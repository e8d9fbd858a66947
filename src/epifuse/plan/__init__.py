"""The planner: chooses the kernels that run a call, and how to launch them. It needs no GPU.

A call goes through these steps:
- `rewrite.from_program` binds a `Program`, which has no leading sizes, to the call's shapes and
  strides. The result is a `Problem`.
- The rest of `rewrite` reduces the Problem to one that the GEMM kernel can run, and splits off the
  work that must come before that kernel.
- `search` fits the epilogue to each candidate tile, which gives a `GemmSpec`: all that decides a
  kernel's source. It pairs each spec with the `Grid`s that could launch it at this call's sizes,
  and picks the pair with the lowest estimated time.
- Epilogue work that the GEMM kernel cannot do becomes another Problem, which `standalone` divides
  between pointwise and reduction kernels.

`epifuse.codegen` then turns each spec into CUDA, and `epifuse.routes` launches the kernels. A spec
holds no leading sizes, so a new M or batch size usually needs only a new grid.

From the lowest layer up:
- `config`: the caller's overrides of the planner's choices.
- `problem`: the Problem, its views of tensors, and its workspaces.
- `tile`: tile shapes, pipeline stages, tile schedules and grids.
- `epilogue`: which epilogue work stays in the GEMM kernel, and the loops that do it.
- `standalone`: the kernels that have no GEMM.
- `gemm`: a GEMM kernel's spec, and its use of shared memory and registers.
- `rewrite`: building a Problem, and transforming it.
- `search`: the candidate kernels, the cost model, and the choice between them.
- `fusion`: back-to-back GEMMs, fused all-reduce, and writing results in place.
"""
