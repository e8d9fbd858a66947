"""The `torch.compile` backend, which fuses any graph's matmuls, and leaves the rest to Inductor.

*Glue* is the work between matmuls for which Inductor generates kernels. Start at `entry`, and then
read `fusion`. Only `explain` and `report` are imported with epifuse, since Inductor is slow to
import.

- `entry`, `passes`: the entry point, and its passes in order.
- `precision`: checks that a graph can run in fp8.
- `explain`, `survey`, `report`: `ef.explain`.
- `tally`: what a compiled graph has fused, for the report of `ef.accelerate`.
- `rewrites`: the passes before and after fusion.
- `fusion`: the pass that fuses each matmul.
- `forms`: the operators that count as matmuls.
- `graph`, `target`: facts about nodes, edits to graphs, and the card to fuse for.
"""
