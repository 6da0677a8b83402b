"""Running chat templates. A process of its own imports this, so it takes nothing heavy."""
