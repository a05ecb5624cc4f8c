"""What every program on a node needs, and what knows nothing of runs: codec, places, locks, processes and time."""
