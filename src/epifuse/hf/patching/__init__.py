"""Change what a module of transformers runs, while reusing as much of its own code as possible.

- `swapping`: swaps a module's class for a fused subclass, and back.
- `rebinding`: copies a function with one of its globals replaced.
"""
