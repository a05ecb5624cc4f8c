"""Programs that test a node's torch and its network, and print what they find."""
