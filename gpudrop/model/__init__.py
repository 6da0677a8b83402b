"""The decoder: its shape, weights, forward, replay, sampling and files."""
