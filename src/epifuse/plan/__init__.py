"""From a problem's shapes and strides to the kernel that should run it. Needs no GPU."""
