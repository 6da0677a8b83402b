"""A job on disk: its settings, its folder and journal, the training loop, and what is done with the result."""
