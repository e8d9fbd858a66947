"""Weights in layouts of their own, as tensor subclasses over plain tensors."""
