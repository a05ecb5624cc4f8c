"""What runs inside a rank, beside the script, to watch it or to speed it up."""
