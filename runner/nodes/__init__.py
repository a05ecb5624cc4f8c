"""Links to the nodes, their live state, and the project's files on them."""
