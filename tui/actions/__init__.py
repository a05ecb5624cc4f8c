"""What the keys do beyond their own view: start and stop runs, add a node, open a shell or TensorBoard."""
