"""Signed messages between nodes, for the keepers, the queues and the copying of `shared` paths."""
