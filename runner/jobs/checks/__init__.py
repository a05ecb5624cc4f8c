"""Asks the nodes what the doctor's rules need to know, and tests the links between them."""
