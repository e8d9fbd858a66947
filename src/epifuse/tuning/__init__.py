"""The parts of `ef.tune`: tensors to try a kernel on, the check of its results, and the choice."""
