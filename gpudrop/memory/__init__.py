"""Knowing a run's memory before it starts: the planner, the resource profiles, and fitting a budget."""
