"""A checkpoint with deltas applied."""
