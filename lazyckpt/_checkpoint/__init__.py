"""`Checkpoint` and `open`."""
