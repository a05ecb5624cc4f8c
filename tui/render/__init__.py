"""Pure functions from the cluster's state to styled lines. Nothing here knows Textual."""
