"""The trainer: objectives, the passes and the update of one step, and snapshots of its state."""
