"""GGUF, the one file that llama.cpp loads. Importing the `gguf` package is slow, so only an export does."""
