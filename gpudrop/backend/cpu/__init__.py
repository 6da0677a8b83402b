"""Every op in NumPy, one module a family, around `backend.py` and its `threads.py`."""
