"""The decoder with dropout at every site against transformers' own, whose dropouts are given the tickets' masks."""
