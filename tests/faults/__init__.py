"""Plants faults in the real kernels, one at a time, to see whether the tests notice. See docs/internals/kernels.md."""
