"""The public calls: argument checks, the eager fast path and `torch.compile`."""
