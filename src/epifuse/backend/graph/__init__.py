"""Facts about the nodes of PyTorch's graphs, and edits to those graphs.

- `sizes`: sizes that may be symbolic.
- `operations`: what a node of an ATen graph computes.
- `roles`: how a node's dimensions relate to a matmul's rows and columns.
- `ordering`: how far a node may move.
- `memory`: how much memory a graph holds at each node.
- `edits`: adds, moves and removes ATen nodes.
- `dynamo_nodes`: the same for Dynamo's graph, whose nodes are the user's own calls.
- `identities`: copies that PyTorch's compiler cannot see through.
"""
