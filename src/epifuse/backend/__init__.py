"""The `torch.compile` backend, which fuses any graph's matmuls, and leaves the rest to Inductor.

*Glue* is the work between matmuls for which Inductor generates kernels. Start at `entry`, and then
read `fusion`. Only `explain` and `report` are imported with epifuse, since Inductor is slow to
import.

- `entry`, `passes`, `target`: the entry point, its passes in order, and the card to fuse for.
- `cross_entropy`, `logits`, `returned_logits`, `dynamo_nodes`: the rewrite of a linear layer and
  its loss.
- `complex_numbers`: the rewrite of complex products, as in RoPE, in real arithmetic.
- `saving`, `scales`, `joins`, `embeddings`, `activations`: rewrites before and after fusion.
- `fusion`: the loop over a graph's matmuls. For each it uses these modules, in this order:
    - `matmuls`, `forms`, `grouping`: what a matmul is, and which matmuls may share a kernel.
    - `regions`: all the nodes that an epilogue could compute.
    - `cut`: which of those to fuse, by the memory traffic on each side.
    - `epilogues`, `moments`: their Program.
    - `estimates`, `choice`: its time, and whether that beats Inductor's.
    - `rewrite`: the call in their place.
- `operations`, `roles`, `sizes`, `ordering`, `graph_edits`: facts about nodes, and edits to graphs.
- `explain`, `survey`, `report`: `ef.explain`.
"""
