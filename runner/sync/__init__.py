"""The operator's half of sync and pull."""
