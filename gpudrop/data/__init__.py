"""From files to batches: the text reader, the tokenizer, the corpus and its order."""
