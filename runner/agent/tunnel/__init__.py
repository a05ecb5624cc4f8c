"""Carries a run's connections between nodes through SSH. `tunnel.Tunnel` is the way in."""
