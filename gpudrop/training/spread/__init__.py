"""One decoder trained by several ranks, with the bits of one: lanes dealt out, or a run of blocks cut off."""
