"""Replayable dropout: the policy, the cursor and the tickets."""
