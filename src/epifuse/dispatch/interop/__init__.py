"""Make epifuse's operators work with the PyTorch features that inspect or capture them.

- `inductor`: has Inductor's code call epifuse without the dispatcher, and allocate its results.
- `cuda_graph_scalars`: keeps scalars changeable between the replays of a CUDA graph.
- `dispatch_modes`: describes the operators to the FLOP counter and to selective checkpointing.
- `after_import`: defers a registration until a slow module is imported.
"""
