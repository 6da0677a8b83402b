"""Every op in NumPy, one module a family."""
