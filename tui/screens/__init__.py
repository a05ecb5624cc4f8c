"""One module for each view, and the dialogs."""
