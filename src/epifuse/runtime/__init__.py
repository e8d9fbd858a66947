"""Compile, cache and launch kernels. Only launching needs a GPU."""
