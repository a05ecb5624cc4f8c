"""Gets a node ready: the user's key, and the environment that `rankdeck setup` builds."""
