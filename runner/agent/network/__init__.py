"""What a node knows of its network, and its two ends of a probe."""
