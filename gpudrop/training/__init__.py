"""Optimizers, schedules, the trainer and its snapshots."""
