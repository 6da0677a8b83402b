"""Tensors, the tape, and the differentiable functions."""
