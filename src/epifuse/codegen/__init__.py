"""From a kernel's spec to readable CUDA, which assembles the pieces in `kernels/`."""
