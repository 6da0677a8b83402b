"""What is stored: a run's folder with its journal and snapshots, any model that a name stands for, and exports."""
