"""Tests the links between nodes, from the nodes themselves, and chooses the addresses to train on."""
