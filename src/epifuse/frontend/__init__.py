"""The front end, which turns the user's epilogue function into a `Program`.

A call goes through three phases. Only the last is slow, and it runs only on a cache miss.

- **Record.** The epilogue runs on *proxies*, which are tensors without data. A `Tape` notes each
  PyTorch call as a *step*, and collects the tensors and Python scalars that the steps use. This
  happens on every eager call, so the result always reflects the function's current closure. Only an
  epilogue whose steps cannot change is recorded just once.
- **Key.** The steps are hashable, and hold neither tensors nor most scalars' values. Caches are
  keyed by the steps, never by the function's identity. So a fresh lambda that does the same thing
  is a hit, and so is a new value of `alpha`.
- **Lower.** On a miss, `trace` has `epifuse.lowering` replay the steps and build a Program. Further
  replays, with other scalars and sizes, show which of them the Program depends on. Only those
  values are added to the key.

Start with `recorder`, and then read `trace`.

- `proxy`: `Proxy`, the tensor subclass that forwards every PyTorch call to a tape.
- `recorder`: `Tape`, which runs an epilogue and encodes its calls as steps.
- `self_contained`: recognizes an epilogue whose steps cannot change, and keeps the steps.
- `scalars`: rewrites calls, so that their Python scalars can be run-time values.
- `function_mode`: sees calls that involve no proxy, to record `arange` and refuse writes.
- `arange`: decides which uses of `torch.arange` are fused, and which run eagerly.
- `quantize`: `ef.quantize` inside an epilogue.
- `shape_queries`: answers `.shape`, `.dtype` and `.requires_grad` during recording.
- `symbolic_sizes`: sizes and scalars that are symbolic under `torch.compile`.
- `trace`: the cache of Programs, and the lowering that fills it.
- `scalar_probing`: finds the scalars that can change without a new Program.
- `one_row`: traces a grouped matmul that has a single row.
"""
