"""The node's half of sync and pull."""
