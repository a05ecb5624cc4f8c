"""The detached process that owns a run on one node."""
