"""Tokenizers, and how each kind of file becomes token ids and targets."""
