"""What an operator asks about the runs on this node."""
