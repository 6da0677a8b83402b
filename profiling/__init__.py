"""Benchmarks, and the one-command check of a real GPU. Nothing here ships in the package."""
