"""From files to batches: the readers, the tokenizers, the token store, the corpus and its order."""
