"""Every op as launches of the kernels in `kernels/` and of cuBLAS, one module a family."""
