"""Compiles, caches and launches kernels. Compiling and caching need no GPU.

- `nvrtc`: compiles CUDA text to a cubin.
- `compile_queue`: compiles kernels in background threads.
- `compile_threads`: how many of those threads there are.
- `disk_cache`: keeps cubins and tuned configs on disk.
- `driver`: CUDA contexts, loaded kernels and launch configurations.
- `arguments`: describes what a launch puts in each field of a kernel's parameters.
- `allocation`: allocates a call's results and workspaces.
- `launch`: a prepared launch, which each call patches with its addresses.
- `tensor_map`: encodes and patches TMA descriptors.
- `semaphores`: zeroed words of global memory, with which CTAs count their arrivals.
- `timing`: times several calls side by side on the GPU.
"""
