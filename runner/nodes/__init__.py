"""Connections to the nodes, and each node's live state."""
