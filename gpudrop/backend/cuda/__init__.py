"""Every op as launches of the kernels in `kernels/` and of cuBLAS, one module a family as in `cpu`.

The other modules are the way to the card: `backend`, `device`, `gpu`, `transfers`, `cublas` and `compiler`, and
beneath them what is installed: `libraries`, `wheels` and `driver`.
"""
